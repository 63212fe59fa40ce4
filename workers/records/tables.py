"""The tables. Users keep these databases, so every change here needs a revision in `migrations/versions`."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, Enum, ForeignKey, Index, Integer, MetaData, String, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship
from sqlalchemy.types import TypeDecorator

from workers.status import Status


class Role(StrEnum):
    MODEL = "model"
    DATA = "data"
    SAMPLES = "samples"
    ARTIFACT = "artifact"


def now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite forgets the time zone, and PostgreSQL answers in the session's."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _text_of(kind: type[StrEnum]) -> Enum:
    """Plain text in the database, so that a new member needs no migration."""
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
    }


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "tenant", "created_at", "id"),  # listing
        Index(None, "tenant", "status", "created_at", "id"),  # listing by status
        Index(None, "status", "created_at"),  # claiming and sweeping
    )

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    tenant: Mapped[str] = mapped_column(String(64))
    status: Mapped[Status]
    stage: Mapped[str | None]
    progress: Mapped[float] = mapped_column(default=0.0)
    attempts: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    lease_expires_at: Mapped[datetime | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    spec: Mapped[dict[str, Any]]
    error: Mapped[dict[str, Any] | None]
    verification: Mapped[dict[str, Any] | None]

    files: Mapped[list["JobFile"]] = relationship(lazy="selectin")
    labels: Mapped[list["Label"]] = relationship(lazy="selectin", order_by="Label.key")

    def files_of(self, role: Role) -> dict[str, "JobFile"]:
        return {file.name: file for file in sorted(self.files, key=lambda file: file.name) if file.role is role}


def _job_id(*, primary_key: bool) -> Mapped[str]:
    return mapped_column(ForeignKey(Job.id, ondelete="CASCADE"), primary_key=primary_key)


class JobFile(Base):
    """A stored file that a job reads or made. These rows are the only references to stored files."""

    __tablename__ = "job_files"

    job_id: Mapped[str] = _job_id(primary_key=True)
    role: Mapped[Role] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(String(64), index=True)
    size: Mapped[int] = mapped_column(BigInteger)


class Label(Base):
    __tablename__ = "job_labels"
    __table_args__ = (Index(None, "key", "value"),)

    job_id: Mapped[str] = _job_id(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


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
