"""tuning.json: the choices that timing has found, and the evidence for them. A spec's `tuning` takes it as it is."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

_Text = Annotated[str, Field(max_length=10_000)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TunedChoice(_Part):
    """A compile reads only `option`. The rest is for people."""

    option: _Text = Field(description="What to take in place of the default.")
    kind: Literal["plan", "algorithm", "schedule"] | None = None
    nodes: _Text = Field("", description="The nodes that it was timed on.")
    speedup: float | None = Field(None, description="The time of their kernels before, over that with this option.")


class StaleChoice(_Part):
    key: _Text
    reason: _Text


class Search(_Part):
    """What one search did. `speedup` is that of the whole model, and is 1 if nothing was kept."""

    threads: int
    seconds: float
    libraries: int = Field(description="How many were built and timed.")
    options: int = Field(description="How many were tried. One library tries one for each of several choices.")
    untried: int = Field(description="How many were left when the time ran out.")
    speedup: float
    rejected: list[_Text] = Field([], description="Why some libraries were not timed.")


class Tuning(_Part):
    format: Literal[1]
    choices: dict[_Text, TunedChoice] = Field(description="By a digest of the kernel's structure and the target.")
    stale: list[StaleChoice] = Field(default=[], description="The given choices that this compile could not take.")
    search: Search | None = Field(None, description="It is null if this compile timed nothing.")


def options_of(choices: Mapping[str, TunedChoice]) -> dict[str, str]:
    """The option to take for each key, which is all that a compile reads of the choices."""
    return {key: entry.option for key, entry in choices.items()}
