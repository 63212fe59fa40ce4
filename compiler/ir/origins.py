"""Provenance: which nodes of the submitted model a call or a step computes."""

from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Origin:
    """A node of the submitted model. `path` names the subgraph that it is in, if any."""

    index: int
    name: str
    op: str
    scope: str = ""
    outputs: tuple[str, ...] = ()
    path: str | None = None
    inputs: tuple[str, ...] = ()

    def encloses(self, other: "Origin") -> bool:
        """Whether `other` is in a subgraph of this node, at any depth."""
        return (other.path or "").startswith(f"{self.path + '/' if self.path else ''}{self.index}/")

    def __str__(self) -> str:
        where = f" in {self.path}" if self.path else ""
        return f"{self.op} {self.name!r}{where}" if self.name else f"{self.op} (node {self.index}{where})"


@dataclass(frozen=True, eq=False)
class Traced:
    """A step that remembers its nodes, for the report and for the messages of a run that fails."""

    origins: tuple[Origin, ...] = field(default=(), kw_only=True)
