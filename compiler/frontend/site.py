"""A node as the importer sees it, with the values of its inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx

from compiler.frontend.control.pieces import Pieces, Tail
from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import Node
from compiler.ir.expr import Buffer
from compiler.ir.origins import Origin
from compiler.ir.tensor import Malformed, Unsupported

Items = tuple[Buffer, ...] | Pieces
"""A sequence of fixed or of open length."""

Value = Buffer | Items | Tail | None
"""A tensor, a sequence, or nothing. Only tensors exist at run time."""


class Skipped(Exception):
    """The node depends on one that was refused."""


@dataclass(frozen=True)
class Site:
    """A node that is being imported. Each result has one of `names`, and one of the spec's `bounds` or None."""

    node: Node
    arguments: Sequence[Value]
    names: Sequence[str]
    origins: tuple[Origin, ...]
    bounds: Sequence[int | None]

    @property
    def inputs(self) -> list[Buffer | None]:
        return [None if value is None else tensor(value, "an input") for value in self.arguments]

    @property
    def bound(self) -> int | None:
        return lowest(self.bounds)

    def argument(self, position: int) -> Value:
        return self.arguments[position] if position < len(self.arguments) else None

    def with_outputs(self, positions: Sequence[int]) -> "Site":
        """This site with the outputs at `positions`, in that order. An unnamed output gets a name."""
        names = [self.names[n] if n < len(self.names) else f"{self.names[0]}~unused{n}" for n in positions]
        return replace(self, names=names, bounds=[self.bounds[n] if n < len(self.bounds) else None for n in positions])

    def subgraph(self, name: str) -> onnx.GraphProto:
        if (body := dict(subgraphs(self.node)).get(name)) is None:
            raise Malformed(f"it needs a graph as its attribute {name!r}")
        return body

    def __str__(self) -> str:
        return str(self.origins[0]) if self.origins else f"{self.node.op_type} in a function"


def lowest(bounds: Iterable[int | None]) -> int | None:
    return min((bound for bound in bounds if bound is not None), default=None)


def tensor(value: Value, what: str) -> Buffer:
    """Returns `value` if it is a tensor, and otherwise raises an error that calls it `what`."""
    if value is None:
        raise Malformed(f"{what} is missing")
    if not isinstance(value, Buffer):
        raise Unsupported(f"{what} is a sequence, where only a tensor is taken")
    return value


def described(value: Value) -> str:
    return str(value.type) if isinstance(value, Buffer) else "nothing" if value is None else "a sequence"


def flattened(values: Iterable[Value]) -> list[Buffer]:
    return [x for value in values for x in _tensors(value)]


def _tensors(value: Value) -> tuple[Buffer, ...]:
    if isinstance(value, Tail):
        return _tensors(value.added)
    if isinstance(value, Pieces):
        return value.tensors
    return (value,) if isinstance(value, Buffer) else value or ()


def regrouped(tensors: Iterable[Buffer], like: Iterable[Value]) -> list[Value]:
    """Undoes `flattened`, by grouping the tensors into values of the same structure as `like`."""
    rest = iter(tensors)

    def sequence(items: Items) -> Items:
        return items.with_tensors(rest) if isinstance(items, Pieces) else tuple(next(rest) for _ in items)

    def value(old: Value) -> Value:
        if isinstance(old, Tail):
            return Tail(old.label, sequence(old.added))
        return None if old is None else next(rest) if isinstance(old, Buffer) else sequence(old)

    return list(map(value, like))


def names_for(values: Iterable[Value], names: Iterable[str]) -> list[str]:
    """A name for each of the flattened values."""
    return [
        name if isinstance(value, Buffer) else f"{name}~item{n}"
        for value, name in zip(values, names)
        for n, _ in enumerate(_tensors(value))
    ]
