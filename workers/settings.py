"""The service's settings. Each is a `KILN_*` variable, and the defaults need nothing set up."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from sqlalchemy import URL

from compiler.target import usable_memory
from workers.errors import InvalidSettings

_CENTURY_DAYS = 36500

# The default limits leave this much memory to the service's own processes.
_OWN_BYTES = 512 << 20
# By default, compiles run side by side only if each can have this much. A job had better wait than fail.
_AMPLE_BYTES = 4 << 30


def _words(given: Any) -> Any:
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _host(text: str) -> str:
    if not re.fullmatch(r"((\*\.)?[a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", text.lower()):
        raise ValueError("write HOST, HOST:PORT or *.DOMAIN, with no scheme or path")
    return text.lower()


Seconds = Annotated[float, Field(le=_CENTURY_DAYS * 86400)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KILN_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    data: Annotated[Path, AfterValidator(Path.absolute)] = Path("kiln-data")
    database_url: str = Field(default_factory=lambda fields: _sqlite_url(fields["data"] / "jobs.db"))
    broker_url: str = Field(default_factory=lambda fields: "sqla+" + _sqlite_url(fields["data"] / "queue.db"))
    files_url: str = Field(default_factory=lambda fields: (fields["data"] / "files").resolve().as_uri())

    concurrency: int = Field(default=2, ge=1)
    lease_seconds: Seconds = Field(default=30, ge=1)
    max_attempts: int = Field(default=3, ge=1)
    wait_seconds: Seconds | None = Field(default=None, ge=0)
    pass_env: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_words)] = ()
    pass_network: bool = False

    cache_bytes: ByteSize | None = None  # The compiler reads this variable itself, and it is only checked here.
    time_limit_seconds: Seconds = Field(default=1800, gt=0)
    memory_limit_bytes: ByteSize = Field(default=ByteSize(16 << 30), gt=0)
    max_upload_bytes: ByteSize = Field(default=ByteSize(16 << 30), gt=0)
    max_queued_jobs: int = Field(default=1000, ge=1)
    max_stored_bytes: ByteSize = Field(default=ByteSize(1 << 40), gt=0)

    retention_days: float | None = Field(default=None, gt=0, le=_CENTURY_DAYS)
    keep_files_seconds: Seconds = Field(default=3600, ge=1)

    webhook_hosts: Annotated[tuple[Annotated[str, AfterValidator(_host)], ...], NoDecode, BeforeValidator(_words)] = ()


def load_settings(data: Path | None = None) -> Settings:
    """Reads the environment. `data` overrides `KILN_DATA`."""
    try:
        settings = Settings() if data is None else Settings(data=data)
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "default_factory_not_called"]
        lines = (f"KILN_{str(fault['loc'][0]).upper()} is {fault['input']!r}: {fault['msg']}." for fault in faults)
        raise InvalidSettings("\n".join(lines)) from None
    return _fit_to_memory(settings, usable_memory())


def _fit_to_memory(settings: Settings, memory_bytes: int) -> Settings:
    """Lowers the limits that the operator has left alone, until all compiles together fit in the memory."""
    room = max(memory_bytes - _OWN_BYTES, memory_bytes // 2)
    concurrency, limit = settings.concurrency, int(settings.memory_limit_bytes)
    has_limit = "memory_limit_bytes" in settings.model_fields_set
    if "concurrency" not in settings.model_fields_set:
        concurrency = max(1, min(concurrency, room // (limit if has_limit else _AMPLE_BYTES)))
    if not has_limit:
        limit = min(limit, room // concurrency)
    return settings.model_copy(update={"concurrency": concurrency, "memory_limit_bytes": ByteSize(limit)})


def _sqlite_url(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()
