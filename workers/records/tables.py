"""The tables. Users keep these databases, so every change here needs a revision in `migrations/versions`."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, Enum, ForeignKey, Index, Integer, MetaData, String, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship
from sqlalchemy.types import TypeDecorator

from workers.status import Status, WebhookStatus


class Role(StrEnum):
    MODEL = "model"
    DATA = "data"
    SAMPLES = "samples"
    ARTIFACT = "artifact"
    PART = "part"


@dataclass(frozen=True)
class Blob:
    sha256: str
    size: int


def now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """A time in UTC. The conversion is needed because SQLite drops the zone, and PostgreSQL uses the session's."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _text_of(kind: type[StrEnum]) -> Enum:
    """Returns a column type that stores the enum as plain text, so that a new member needs no migration."""
    return Enum(kind, native_enum=False, length=16, values_callable=lambda members: [m.value for m in members])


class Base(DeclarativeBase):
    # SQLite alters a table by rebuilding it, and can then only drop a constraint that has a name.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        str: Text,
        datetime: UtcDateTime,
        dict[str, Any]: JSON(none_as_null=True),
        Status: _text_of(Status),
        Role: _text_of(Role),
        WebhookStatus: _text_of(WebhookStatus),
    }


class Tenant(Base):
    """The row is also the tenant's lock: see `Database.locking`."""

    __tablename__ = "tenants"

    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    stored_bytes: Mapped[int] = mapped_column(BigInteger, default=0)
    served_at: Mapped[datetime | None]
    webhook_secret: Mapped[str | None]
    # Earlier webhook secrets, oldest first, each with the Unix time until which it still signs.
    replaced_secrets: Mapped[dict[str, Any] | None]


class Token(Base):
    __tablename__ = "tokens"
    __table_args__ = (Index(None, "sha256", unique=True),)

    id: Mapped[str] = mapped_column(String(16), primary_key=True)
    sha256: Mapped[str] = mapped_column(String(64))
    tenant: Mapped[str] = mapped_column(String(64))
    name: Mapped[str]
    is_operator: Mapped[bool]
    created_at: Mapped[datetime] = mapped_column(default=now)
    revoked_at: Mapped[datetime | None]


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "tenant", "created_at", "id"),  # listing
        Index(None, "tenant", "status", "created_at", "id"),  # listing by status
        Index(None, "status", "created_at"),  # claiming and sweeping
        Index(None, "tenant", "request", "status", "build"),  # the cache, and equal jobs in flight
        Index(None, "tenant", "idempotency_key", unique=True),
        Index(None, "finished_at"),  # retention
    )

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    tenant: Mapped[str] = mapped_column(String(64))
    status: Mapped[Status]
    stage: Mapped[str | None]
    progress: Mapped[float] = mapped_column(default=0.0)
    attempts: Mapped[int] = mapped_column(default=0)
    lease_expires_at: Mapped[datetime | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    spec: Mapped[dict[str, Any]]
    error: Mapped[dict[str, Any] | None]
    verification: Mapped[dict[str, Any] | None]
    request: Mapped[str] = mapped_column(String(64))  # This is the digest of the spec and the files.
    build: Mapped[str | None] = mapped_column(String(64))  # This is the digest of the compiler that took the job.
    cached: Mapped[bool] = mapped_column(default=False)
    needs: Mapped[str] = mapped_column(default="{}")  # See `workers.needs`.
    idempotency_key: Mapped[str | None]

    files: Mapped[list["JobFile"]] = relationship(lazy="selectin")
    labels: Mapped[list["Label"]] = relationship(lazy="selectin", order_by="Label.key")
    webhook: Mapped["Webhook | None"] = relationship(lazy="selectin")

    def files_of(self, role: Role) -> dict[str, "JobFile"]:
        return {file.name: file for file in sorted(self.files, key=lambda file: file.name) if file.role is role}

    @property
    def inputs(self) -> list["JobFile"]:
        return [file for file in self.files if file.role not in (Role.ARTIFACT, Role.PART)]

    @property
    def parts(self) -> dict[str, list[Blob]]:
        """The artifacts that are stored in parts, each with its parts in order."""
        found: dict[str, dict[int, Blob]] = {}
        for name, file in self.files_of(Role.PART).items():
            artifact, _, number = name.rpartition("/")
            found.setdefault(artifact, {})[int(number)] = file.blob
        return {artifact: [parts[n] for n in range(len(parts))] for artifact, parts in found.items()}


def _job_id(*, primary_key: bool) -> Mapped[str]:
    return mapped_column(ForeignKey(Job.id, ondelete="CASCADE"), primary_key=primary_key)


class JobFile(Base):
    """A stored file that a job reads or made. These rows are the only references to stored files.

    An artifact may be stored in parts instead. Its own row then refers to no stored file, and each part has a row with
    the name `ARTIFACT/N`.
    """

    __tablename__ = "job_files"

    job_id: Mapped[str] = _job_id(primary_key=True)
    role: Mapped[Role] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(String(64), index=True)
    size: Mapped[int] = mapped_column(BigInteger)

    @property
    def blob(self) -> Blob:
        return Blob(self.sha256, self.size)


class Label(Base):
    """A job's label. It repeats the job's tenant and time, so that its indexes are in the order of a listing."""

    __tablename__ = "job_labels"
    __table_args__ = (
        Index(None, "tenant", "key", "created_at", "job_id"),
        Index(None, "tenant", "key", "value", "created_at", "job_id"),
    )

    job_id: Mapped[str] = _job_id(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]
    tenant: Mapped[str] = mapped_column(String(64))
    created_at: Mapped[datetime]


class LogLine(Base):
    __tablename__ = "job_logs"
    __table_args__ = (Index(None, "job_id", "id"),)

    # SQLite numbers rows by itself only in a column of type INTEGER.
    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    job_id: Mapped[str] = _job_id(primary_key=False)
    attempt: Mapped[int]
    at: Mapped[datetime] = mapped_column(default=now)
    level: Mapped[str] = mapped_column(String(16))
    message: Mapped[str]


class Webhook(Base):
    __tablename__ = "job_webhooks"

    job_id: Mapped[str] = _job_id(primary_key=True)
    url: Mapped[str]
    prefix: Mapped[str] = mapped_column(server_default="")  # The job's path begins with this.
    status: Mapped[WebhookStatus] = mapped_column(default=WebhookStatus.PENDING)
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime | None] = mapped_column(index=True)  # This is set only while a delivery is owed.


class StoredFile(Base):
    """A file that may be in the store. `ledger.py` explains its life."""

    __tablename__ = "files"

    tenant: Mapped[str] = mapped_column(String(64), primary_key=True)
    sha256: Mapped[str] = mapped_column(String(64), primary_key=True)
    size: Mapped[int] = mapped_column(BigInteger)
    key: Mapped[str]
    is_written: Mapped[bool]
    is_awaited: Mapped[bool]
    due_at: Mapped[datetime | None] = mapped_column(index=True)

    @property
    def blob(self) -> Blob:
        return Blob(self.sha256, self.size)


class Removal(Base):
    """A key that no file will have again, and whose bytes may still be in the store."""

    __tablename__ = "removals"

    key: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(String(64))
    size: Mapped[int] = mapped_column(BigInteger)


class Retention(Base):
    """How long some worker is set to keep jobs or files. See `retention.py`."""

    __tablename__ = "retentions"

    subject: Mapped[str] = mapped_column(primary_key=True)
    seconds: Mapped[float] = mapped_column(primary_key=True)
    counts_until: Mapped[datetime]


class Presence(Base):
    """A worker's latest announcement of what it offers."""

    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    build: Mapped[str] = mapped_column(String(64))
    extensions: Mapped[dict[str, Any]]
    hardware: Mapped[dict[str, Any]]
    sandbox_shortfall: Mapped[str | None]
    alive_until: Mapped[datetime]


class Tally(Base):
    """A counter for the metrics. It is kept here so that every process reports the same, and it outlives the jobs."""

    __tablename__ = "tallies"

    tenant: Mapped[str] = mapped_column(String(64), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    labels: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float]
