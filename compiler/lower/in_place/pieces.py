"""Cuts an axis of a stage where the outcome of a guard changes, as between the operands of a Concat.

    y[i] = guard(i < n, a[i], b[i - n])      has the pieces      y[j] = a[j]      and      y[n + j] = b[j]

Within a piece the guard is decided by the bounds of the new axis, so it disappears when that axis is substituted.
"""

from itertools import pairwise

from compiler.ir import sizes
from compiler.ir.expr import Guard, Load, Lookup, NonNegative
from compiler.ir.loops import Compute
from compiler.ir.sizes import Axis, Dim, Size
from compiler.ir.traverse import find


def chooses_pieces(compute: Compute) -> bool:
    """Whether the stage chooses between values by a guard, as a Concat or a pad does."""
    return isinstance(compute.value, Guard) and compute.reduction is None


def whole_copy(piece: Compute) -> Load | None:
    """The piece's value, if that is only a load from a buffer that has as many elements as the piece."""
    load = piece.value
    return load if isinstance(load, Load) and load.buffer.size == sizes.product(piece.shape) else None


def cuts_along(compute: Compute, axis: Axis) -> list[Size]:
    """Returns the ends of the pieces in rising order, from 0 to the axis's extent.

    A cut depends only on the run's sizes. One that cannot be proved to lie between its neighbours is left out."""
    found = set[Size]()
    for test in (test for guard in find(compute.value, Guard) for test in find(guard.condition, NonNegative)):
        slope, rest = sizes.stride(test.size, axis), sizes.substitute(test.size, {axis: 0})
        if slope in (1, -1) and follows_from_sizes(rest):
            found.add(-rest if slope == 1 else rest + 1)
    cuts: list[Size] = [0]
    if follows_from_sizes(axis.extent):
        for cut in sorted(found - {0, axis.extent}, key=lambda cut: (sizes.largest(cut), str(cut))):
            if sizes.never_negative(cut - cuts[-1]) and sizes.never_negative(axis.extent - cut):
                cuts.append(cut)
    return [*cuts, axis.extent]


def pieces_between(compute: Compute, axis: Axis, cuts: list[Size]) -> list[Compute]:
    """Returns the part of the work that lies between each two neighbouring cuts of the axis."""
    pieces = []
    for start, end in pairwise(cuts):
        piece = Axis("piece", end - start)
        pieces.append(compute.over((piece if x is axis else x for x in compute.axes), {axis: start + piece}))
    return pieces


def with_unit_stride(piece: Compute) -> Compute:
    """A piece that is one element wide has lost that axis. It gets it back, since vectors are stored along the last."""
    is_in_order = not piece.axes or sizes.stride(piece.target.offset, piece.axes[-1]) == 1
    return piece if is_in_order else Compute(piece.target, (*piece.axes, Axis("column", 1)), piece.value)


def follows_from_sizes(size: Size) -> bool:
    """Whether the size follows from the run's sizes alone, and from no loop or data."""
    has_data = any(isinstance(atom, Lookup) for atom in sizes.atoms(size))
    return not has_data and all(isinstance(var, Dim) for var in sizes.variables(size))
