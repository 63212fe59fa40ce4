"""From the value at one lane to the vector of all lanes."""

from compiler.ir import sizes
from compiler.ir.expr import Apply, Cast, Check, Expr, Guard, Load, Select
from compiler.ir.sizes import Axis
from compiler.ir.traverse import substitute
from compiler.ir.vector import PerLane, Splat, VectorLoad


def vectorize(value: Expr, lane: Axis) -> Expr:
    """What has no vector form, such as a strided load, is filled in lane by lane, and the rest is still vectors."""
    width = sizes.largest(lane.extent)
    done: dict[Expr, Expr] = {}

    def wide(node: Expr) -> Expr:
        if node not in done:
            done[node] = widened(node) if lane in node.variables else Splat(node, width)
        return done[node]

    def widened(node: Expr) -> Expr:
        match node:
            case Load() if sizes.stride(node.offset, lane) == 1:
                return VectorLoad(first_lane(node, lane), width)
            case Apply(op, args):
                return Apply(op, tuple(map(wide, args)))
            case Cast(inner, dtype):
                return Cast(wide(inner), dtype)
            case Select(condition, then, otherwise):
                return Select(wide(condition), wide(then), wide(otherwise))
            case Guard(condition, then, otherwise) if lane not in condition.variables:
                return Guard(condition, wide(then), wide(otherwise))
            case Check(condition, inner, message) if lane not in condition.variables:
                return Check(condition, wide(inner), message)
        return PerLane(lane, node)

    return value if width == 1 else wide(value)


def first_lane(load: Load, lane: Axis) -> Load:
    first = substitute(load, {lane: 0})
    assert isinstance(first, Load)
    return first
