"""Pad. A negative amount crops, and does so before anything is added."""

from collections.abc import Sequence

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr, below, const, guard, non_negative, same
from compiler.ir.guards import inside
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, require
from compiler.ops.common import axes_of, listed, one_of, scalar_or, show
from compiler.ops.registry import operator


@operator("Pad", moves_data=True)
def pad(
    data: Buffer,
    constant_value: Buffer | None = None,
    *,
    pads: Sequence[Size],
    axes: Sequence[Size] | None = None,
    mode: str = "constant",
    value: float = 0.0,
) -> Buffer:
    """The attribute `value` became the input `constant_value`."""
    one_of("mode", mode, ["constant", "edge", "reflect", "wrap"])
    pads = listed(pads)
    along = range(data.rank) if axes is None or (axes == () and pads) else axes_of(axes, data.rank)
    require(len(pads) == 2 * len(along), f"pads {show(pads)} needs two entries for each of {len(along)} axes")
    given = dict(zip(along, zip(pads, pads[len(along) :])))
    spans = [(extent, *given.get(axis, (0, 0))) for axis, extent in enumerate(data.shape)]

    def filled(i: Shape) -> Expr:
        at = [position - before for position, (_, before, _) in zip(i, spans)]
        return guard(inside(at, data.shape), data[at], scalar_or(constant_value, const(value, data.dtype)))

    def repeated(i: Shape) -> Expr:
        return data[[_source(mode, position, *span) for position, span in zip(i, spans)]]

    return compute(list(map(sizes.total, spans)), filled if mode == "constant" else repeated)


def _source(mode: str, position: Size, extent: Size, before: Size, after: Size) -> Size:
    """Returns the position along one axis of the operand that a position of the result is copied from."""
    cropped = sizes.greatest(-before, 0)
    kept = extent - cropped - sizes.greatest(-after, 0)
    offset, added = position - sizes.greatest(before, 0), sizes.greatest(sizes.greatest(before, after), 0)
    if added == 0:
        return cropped + offset
    if mode == "reflect":
        message = f"a reflection must be shorter than the {kept} elements that it mirrors, but has {added}"
        require(same(added, 0) | below(added, kept), message)
        offset = sizes.greatest(offset, -offset)
        return cropped + sizes.least(offset, 2 * (kept - 1) - offset)
    require(same(added, 0) | non_negative(kept - 1), f"mode {mode!r} needs an element to repeat, but there are {kept}")
    return cropped + (sizes.clamp(offset, 0, kept - 1) if mode == "edge" else offset % sizes.greatest(kept, 1))
