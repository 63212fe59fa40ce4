"""From the value at one lane to the vector of all lanes."""

from collections.abc import Mapping

from compiler.ir import sizes
from compiler.ir.expr import Apply, Bfloat, Cast, Check, Expr, Guard, Load, NonNegative, Select, guard, non_negative
from compiler.ir.sizes import Axis, Dim, Size
from compiler.ir.traverse import replace_all, substitute, walk
from compiler.ir.vector import PerLane, Splat, VectorLoad


def vectorize(value: Expr, lane: Axis, held: Mapping[Expr, Expr] = {}) -> Expr:
    """What has no vector form, such as a strided load, is filled in lane by lane, and the rest is still vectors.

    `held` gives the registers that hold the vectors of some of its parts."""
    width = sizes.largest(lane.extent)
    done = dict(held)

    def varies(node: Expr) -> bool:
        return lane in node.variables or bool(held and not held.keys().isdisjoint(walk(node)))

    def wide(node: Expr) -> Expr:
        if node not in done:
            done[node] = widened(node) if varies(node) else Splat(node, width)
        return done[node]

    def widened(node: Expr) -> Expr:
        match node:
            case Load() if sizes.stride(node.offset, lane) == 1:
                return VectorLoad(first_lane(node, lane), width)
            case Apply(op, args):
                return Apply(op, tuple(map(wide, args)))
            case Cast(inner, dtype) | Bfloat(inner, dtype):
                return type(node)(wide(inner), dtype)
            case Select(condition, then, otherwise):
                return Select(wide(condition), wide(then), wide(otherwise))
            case Guard(condition, then, otherwise) if not varies(condition):
                return Guard(condition, wide(then), wide(otherwise))
            case Guard(NonNegative(size), then, otherwise) if not held and _ends_at_a_dim(size, lane):
                # Only the vector that holds the end is filled in lane by lane.
                first, last = (non_negative(sizes.substitute(size, {lane: at})) for at in (0, width - 1))
                return guard(last, wide(then), guard(first, PerLane(lane, node), wide(otherwise)))
            case Check(condition, inner, message) if not varies(condition):
                return Check(condition, wide(inner), message)
        return PerLane(lane, replace_all(node, held))

    return replace_all(value, held) if width == 1 else wide(value)


def _ends_at_a_dim(size: Size, lane: Axis) -> bool:
    """Whether `size >= 0` says that the lane lies before an end which varies from run to run."""
    return sizes.stride(size, lane) == -1 and any(isinstance(var, Dim) for var in sizes.variables(size))


def first_lane(load: Load, lane: Axis) -> Load:
    first = substitute(load, {lane: 0})
    assert isinstance(first, Load)
    return first
