"""What the service says of a job. Its routes write these models too. Fields that a newer service adds are ignored."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (Status.QUEUED, Status.RUNNING)


class WebhookStatus(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class Problem(BaseModel):
    """An RFC 9457 problem. Members beyond these depend on the `code`."""

    model_config = ConfigDict(extra="allow")

    type: str
    title: str
    code: str = Field(description="Stable, and meant for programs.")
    detail: str = Field(description="What was wrong, and what to do about it.")


class Artifact(BaseModel):
    name: str
    size: int
    sha256: str
    url: str = Field(description="A path on this service.")


class Uploads(BaseModel):
    """The SHA-256 of each file that a job was given. Another job can name them while this one is kept."""

    model: str
    data: dict[str, str]
    samples: str | None


class Webhook(BaseModel):
    url: str
    status: WebhookStatus
    attempts: int


class Job(BaseModel):
    id: str
    status: Status
    waiting_for: str | None = Field(description="For people: what keeps a queued job from starting, besides its turn.")
    stage: str | None = Field(description="What the compiler is doing, or did last. For people: names may change.")
    progress: float = Field(description="From 0 to 1.")
    cached: bool = Field(description="Whether the result is that of another job, which asked for the same.")
    attempts: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    labels: dict[str, str]
    uploads: Uploads
    spec: dict[str, Any] = Field(description="The compile spec, with its defaults filled in and its target resolved.")
    webhook: Webhook | None
    error: Problem | None
    verification: dict[str, Any] | None = Field(description="The bundle's verification.json.")
    artifacts: list[Artifact]


class JobPage(BaseModel):
    jobs: list[Job]
    next_cursor: str | None
