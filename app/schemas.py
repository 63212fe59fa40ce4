"""The models of the HTTP API's answers. The ones that the client reads are defined in the client."""

from typing import Any

from pydantic import BaseModel, Field

from compiler.spec import Hardware
from compiler.target import PRESETS
from tensorkiln_client.models import Artifact as Artifact
from tensorkiln_client.models import Job as Job
from tensorkiln_client.models import JobPage as JobPage
from tensorkiln_client.models import Problem as Problem
from tensorkiln_client.models import Uploads as Uploads
from tensorkiln_client.models import Webhook as Webhook

MAX_LABELS = 32


class InlineArtifact(Artifact):
    content_base64: str | None = Field(
        None, exclude_if=lambda content: content is None, description="With `inline=true`, if the file fits."
    )


class File(BaseModel):
    sha256: str
    size: int


class WebhookSecret(BaseModel):
    secret: str


class Result(BaseModel):
    manifest: dict[str, Any] | None = Field(description="Null for a job with `plan_only`.")
    placement: dict[str, Any]
    artifacts: list[InlineArtifact]


class Preset(BaseModel):
    name: str
    target: dict[str, Any] = Field(description="The same target, spelled out.")
    keys: list[str] = Field(description="What selects its schedules and intrinsics, most specific first.")


class Targets(BaseModel):
    targets: list[Preset]

    @classmethod
    def presets(cls) -> "Targets":
        return cls(
            targets=[Preset(name=name, target=it.describe(), keys=list(it.keys)) for name, it in PRESETS.items()]
        )


class Worker(BaseModel):
    name: str
    hardware: Hardware


class ServedPreset(Preset):
    runs_on: list[str] = Field(description="The workers whose own CPU runs it, so that they can measure and tune it.")


class ServedTargets(BaseModel):
    targets: list[ServedPreset]
    workers: list[Worker] = Field(description="Those that take jobs now.")


class Health(BaseModel):
    status: str = "ok"
    warnings: list[str] = Field(
        default_factory=list,
        exclude_if=lambda warnings: not warnings,
        description="From /readyz only, and only if there are any: why a worker cannot confine its compiles.",
    )
