"""A node as the importer sees it, with the values of its inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import Node
from compiler.ir.expr import Buffer
from compiler.ir.graph import Origin
from compiler.ir.tensor import Malformed, Unsupported

Value = Buffer | tuple[Buffer, ...] | None
"""A tensor, a sequence of them, or nothing. Only tensors exist at run time."""


class Skipped(Exception):
    """The node depends on one that was refused."""


@dataclass(frozen=True)
class Site:
    """`names` are for the node's results, and `bounds` are the spec's limits for the sizes of each."""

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

    def subgraph(self, name: str) -> onnx.GraphProto:
        if (body := dict(subgraphs(self.node)).get(name)) is None:
            raise Malformed(f"it needs a graph as its attribute {name!r}")
        return body

    def __str__(self) -> str:
        return str(self.origins[0]) if self.origins else f"{self.node.op_type} in a function"


def lowest(bounds: Iterable[int | None]) -> int | None:
    return min((bound for bound in bounds if bound is not None), default=None)


def tensor(value: Value, what: str) -> Buffer:
    if value is None:
        raise Malformed(f"{what} is missing")
    if not isinstance(value, Buffer):
        raise Unsupported(f"{what} is a sequence, where only a tensor is taken")
    return value


def flattened(values: Iterable[Value]) -> list[Buffer]:
    return [x for value in values for x in ([value] if isinstance(value, Buffer) else value or ())]


def regrouped(tensors: Iterable[Buffer], like: Iterable[Value]) -> list[Value]:
    """Undoes `flattened`."""
    rest = iter(tensors)
    return [next(rest) if isinstance(value, Buffer) else value and tuple(next(rest) for _ in value) for value in like]


def names_for(values: Iterable[Value], names: Iterable[str]) -> list[str]:
    """A name for each of the flattened values."""
    return [
        name if isinstance(value, Buffer) else f"{name}~item{n}"
        for value, name in zip(values, names)
        for n, _ in enumerate(flattened([value]))
    ]
