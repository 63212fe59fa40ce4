"""Provenance: which nodes of the submitted model a call or a step computes."""

from dataclasses import dataclass, field

Place = tuple[str | None, int]
"""The path of a node's subgraph, and its index there."""


def inner_path(node: Place, attribute: str) -> str:
    """A subgraph is named by its node's index and its attribute, as in `3/body/0/then_branch`."""
    path, index = node
    return f"{path}/{index}/{attribute}" if path else f"{index}/{attribute}"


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

    @property
    def place(self) -> Place:
        return self.path, self.index

    def encloses(self, other: "Origin") -> bool:
        """Whether `other` is in a subgraph of this node, at any depth."""
        return (other.path or "").startswith(inner_path(self.place, ""))

    def __str__(self) -> str:
        where = f" in {self.path}" if self.path else ""
        return f"{self.op} {self.name!r}{where}" if self.name else f"{self.op} (node {self.index}{where})"


@dataclass(frozen=True, eq=False)
class Traced:
    """A step that remembers its nodes, for the report and for the messages of a run that fails."""

    origins: tuple[Origin, ...] = field(default=(), kw_only=True)
