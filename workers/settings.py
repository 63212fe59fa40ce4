"""The service's settings. Each is a `KILN_*` variable, and the defaults need nothing set up."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict
from sqlalchemy import URL

from workers.errors import InvalidSettings


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KILN_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    data: Annotated[Path, AfterValidator(Path.absolute)] = Path("kiln-data")
    database_url: str = Field(default_factory=lambda fields: _sqlite_url(fields["data"] / "jobs.db"))
    broker_url: str = Field(default_factory=lambda fields: "sqla+" + _sqlite_url(fields["data"] / "queue.db"))
    files_url: str = Field(default_factory=lambda fields: (fields["data"] / "files").resolve().as_uri())

    concurrency: int = Field(default=2, ge=1)
    lease_seconds: float = Field(default=30, ge=1)
    max_attempts: int = Field(default=3, ge=1)
    time_limit_seconds: float = Field(default=1800, gt=0)
    memory_limit_bytes: ByteSize = Field(default=ByteSize(16 << 30), gt=0)
    max_upload_bytes: ByteSize = Field(default=ByteSize(16 << 30), gt=0)


def load_settings(data: Path | None = None) -> Settings:
    """Reads the environment. `data` overrides `KILN_DATA`."""
    try:
        return Settings() if data is None else Settings(data=data)
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "default_factory_not_called"]
        lines = (f"KILN_{str(fault['loc'][0]).upper()} is {fault['input']!r}: {fault['msg']}." for fault in faults)
        raise InvalidSettings("\n".join(lines)) from None


def _sqlite_url(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()
