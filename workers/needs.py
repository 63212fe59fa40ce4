"""What a job needs of a worker, and what a worker offers."""

import json
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from compiler.spec import Extensions, Spec

_BACKEND, _DEVICE = "backend", "kind of device"


@dataclass(frozen=True, order=True)
class Need:
    kind: str
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"


class Needs(frozenset[Need]):
    """The backends and kinds of device that a job needs. Its row holds their `text`, which is equal for equal needs."""

    @classmethod
    def of(cls, spec: Spec) -> Self:
        """Returns the needs of a spec. A plan builds no code for its devices, and so needs none of them."""
        kinds = () if spec.plan_only else [str(device["kind"]) for device in spec.devices.values()]
        backends = [Need(_BACKEND, name) for name in spec.backends if name != "native"]
        return cls([*backends, *(Need(_DEVICE, kind) for kind in kinds)])

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(Need(*pair) for pair in json.loads(text))

    @property
    def text(self) -> str:
        return json.dumps([(need.kind, need.name) for need in sorted(self)])


class Offer(BaseModel):
    build: str
    """A digest of all that shapes a result, apart from the request."""
    extensions: Extensions
    sandbox_shortfall: str | None = None
    """Why the worker cannot confine its compiles, if it cannot."""

    def lacks(self, needs: Needs) -> Needs:
        backends = {Need(_BACKEND, it.name) for it in self.extensions.backends if it.available}
        return Needs(needs - backends - {Need(_DEVICE, it.name) for it in self.extensions.devices if it.available})
