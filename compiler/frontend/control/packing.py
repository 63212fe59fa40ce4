"""Packs tensors and sequences into one sequence of open length.

Items of one shape become a `Stack`. Items that may differ become `Ragged` along one axis, and each run checks that they
agree on the others.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import reduce
from typing import TYPE_CHECKING

from compiler.frontend.control.pieces import Pieces, Ragged, Stack, Tail
from compiler.frontend.site import Items, flattened, regrouped
from compiler.ir import sizes
from compiler.ir.expr import Buffer, index, same
from compiler.ir.origins import Origin
from compiler.ir.sizes import Size, Var
from compiler.ir.tensor import Malformed, Unsupported, compute, require
from compiler.ops.common import piecewise, replaced
from compiler.ops.shaping import unsqueeze

if TYPE_CHECKING:
    from compiler.frontend.importer import Importer

Part = Buffer | Pieces
"""One item of a sequence, or several."""


def parts_of(items: Items) -> tuple[Part, ...]:
    return items if isinstance(items, tuple) else (items,)


def extended(scope: Importer, first: Items | Tail, more: Items, name: str, origins: tuple[Origin, ...]) -> Items | Tail:
    """Returns the sequence of the items of `first`, followed by those of `more`."""

    def followed(items: Items) -> Items:
        if isinstance(items, tuple) and isinstance(more, tuple):
            return items + more
        parts = parts_of(items) + parts_of(more)
        if len(parts) == 1:
            return items or more
        return packed(scope, parts, ragged_axis(scope, parts), name, origins)

    return Tail(first.label, followed(first.added)) if isinstance(first, Tail) else followed(first)


def ragged_axis(scope: Importer, parts: Sequence[Part], changing: Set[Var] = frozenset()) -> int | None:
    """Returns the axis on which the items may differ, if any. The `changing` dimensions vary from item to item.

    Sizes that are written differently are often equal in a run, so several axes may seem to differ. The best guess
    among those is an axis along which the model concatenates a sequence."""
    shapes = [x.shape if isinstance(x, Buffer) else x.item_shape for x in parts]
    if len({x.dtype if isinstance(x, Buffer) else x.whole.dtype for x in parts}) > 1:
        raise Malformed("the tensors of a sequence must have one type")
    if len(set(map(len, shapes))) > 1:
        raise Unsupported("a sequence whose length only a run knows must hold tensors of one rank")
    columns = [set(column) for column in zip(*shapes)]

    def may_differ(column: set[Size | None]) -> bool:
        return len(column) > 1 or any(size is None or sizes.variables(size) & changing for size in column)

    if not (candidates := [axis for axis, column in enumerate(columns) if may_differ(column)]):
        return None
    concatenated = {axis % len(columns) for axis in _concatenation_axes(scope)}
    return min(
        candidates, key=lambda axis: (axis not in concatenated, any(isinstance(x, sizes.Term) for x in columns[axis]))
    )


def _concatenation_axes(scope: Importer) -> list[int]:
    nodes = (node for graph in scope.enclosing for node in graph if node.op_type == "ConcatFromSequence")
    options = ({each.name: each.i for each in node.attribute} for node in nodes)
    return [each.get("axis", 0) for each in options if not each.get("new_axis")]


def packed(
    scope: Importer, parts: Sequence[Part], axis: int | None, name: str, origins: tuple[Origin, ...] = ()
) -> Pieces:
    """Returns the parts as one sequence. It is ragged along `axis`, or else stacked along a new first axis."""

    def whole(*tensors: Buffer) -> Buffer:
        if axis is None:
            rows = (
                unsqueeze(x, axes=[0]) if isinstance(x, Buffer) else x.concatenated(0, True) for x in given(tensors)
            )
            return _end_to_end(list(rows), 0)
        return _end_to_end([x if isinstance(x, Buffer) else x.concatenated(axis, False) for x in given(tensors)], axis)

    def item_sizes(*tensors: Buffer) -> Buffer:
        assert axis is not None
        return _end_to_end([_extents(x, axis) for x in given(tensors)], 0)

    def given(tensors: Sequence[Buffer]) -> list[Part]:
        return [x for x in regrouped(tensors, parts) if isinstance(x, Part)]

    (data,) = scope.graph.define("PackSequence", whole, flattened(parts), f"{name}~items", origins)
    if axis is None:
        return Stack(data, 0)
    return Ragged(
        data, axis, *scope.graph.define("PackSequence", item_sizes, flattened(parts), f"{name}~sizes", origins)
    )


def _extents(part: Part, axis: int) -> Buffer:
    return compute([1], lambda _: index(part.shape[axis])) if isinstance(part, Buffer) else part.extents(axis)


def _end_to_end(tensors: Sequence[Buffer], axis: int) -> Buffer:
    """Concatenates the tensors. An empty one may be 0 on its other axes too, as it is after a loop of no trips."""
    if len(tensors) == 1:
        return tensors[0]
    lengths = [x.shape[axis] for x in tensors]
    never_empty = [x for x, length in zip(tensors, lengths) if sizes.bounds(length)[0] > 0]
    shape = [reduce(sizes.greatest, column) for column in zip(*(x.shape for x in never_empty[:1] or tensors))]
    for x in tensors:
        for other in replaced(range(x.rank), axis):
            fits = same(x.shape[other], shape[other]) | same(x.shape[axis], 0)
            require(fits, "the items of a sequence whose length only a run knows may differ on one axis only")
    return compute(
        replaced(shape, axis, sizes.total(lengths)),
        lambda i: piecewise(i[axis], lengths, lambda n, at: tensors[n][replaced(i, axis, at)]),
    )
