"""Writes the body of a `BlockProgram`: tiles, products of tiles, and stores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from compiler.codegen.triton import why_unprintable
from compiler.ir.expr import TRUE, Check, Expr, Guard, Load, Scope, below, cast, check, guard
from compiler.ir.guards import all_of
from compiler.ir.loops import BlockProgram, Compute, If, LoopFunction, Stmt, Store, Threads, expressions
from compiler.ir.offsets import point
from compiler.ir.sizes import Axes, Axis, Size, Var, extents, largest, product
from compiler.ir.traverse import Rewriter, find, substitute, walk
from compiler.schedule.common.config import Declined
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.intrinsics import get, tensorize
from compiler.schedule.intrinsics.block_dots import LEAST_EXTENT, BlockDot


class Span:
    """The part of some `axes`, taken together as one, that a tile covers. It has as many positions as the axis `lanes`,
    from `start` on, and the last of them may lie beyond the end."""

    def __init__(self, axes: Axes, lanes: Axis, start: Size = 0) -> None:
        self.lanes = lanes
        self.at = point(axes, start + lanes.index)
        self.is_inside = below(start + lanes.index, product(extents(axes)))


class Tiles:
    def __init__(self, s: GpuBuilder) -> None:
        self.s = s

    def new(self, name: str, lanes: Sequence[Axis], value: Expr) -> Load:
        """A tile that holds the value at each point of the `lanes`. The result is the tile's element there."""
        element = self.s.allocate(name, value.dtype, extents(lanes))[lanes]
        self.s.add(Compute(element, tuple(lanes), value))
        return element

    def set(self, element: Load, value: Expr) -> None:
        self.s.add(Compute(element, _lanes_of(element), value))

    def add_product(self, sums: Load, a: Load, b: Load, intrinsic: str) -> None:
        s, dot = self.s, get(intrinsic)
        assert isinstance(dot, BlockDot)
        (rows, depth), (_, columns) = a.buffer.type.max_shape, b.buffer.type.max_shape
        with s.capture() as nest, s.loop("k", depth) as k, s.loop("i", rows) as i, s.loop("j", columns) as j:
            c = sums.buffer[i, j]
            s.store(c, c + cast(a.buffer[i, k], c.dtype) * cast(b.buffer[k, j], c.dtype))
        s.add(*tensorize(tuple(nest), dot.sized(rows, columns, depth)))
        s.intrinsics[intrinsic] = None

    def store(self, target: Load, value: Expr, fixed: Mapping[Var, Size], *spans: Span) -> None:
        """Stores the value wherever all of the spans lie inside their axes."""
        place = substitute(target, _indices(fixed, spans))
        assert isinstance(place, Load)
        stmt: Stmt = Store(place, on_tile(value, fixed, *spans))
        if (is_inside := all_of(span.is_inside for span in spans)) is not TRUE:
            stmt = If(is_inside, (stmt,))
        for span in reversed(spans):
            stmt = Threads(span.lanes, (stmt,))
        self.s.add(stmt)


@contextmanager
def block_program(s: GpuBuilder, warps: int, stages: int = 1) -> Iterator[Tiles]:
    with s.capture() as body:
        yield Tiles(s)
    s.add(BlockProgram(warps, stages, tuple(body), s.target.overlaps_launches))


def padded(value: Expr, fixed: Mapping[Var, Size], *spans: Span) -> Expr:
    """The value at the points of a tile, and zero beyond the ends. `fixed` has the indices along all other axes."""
    return guard(all_of(span.is_inside for span in spans), substitute(value, _indices(fixed, spans)), 0)


def on_tile(value: Expr, fixed: Mapping[Var, Size], *spans: Span) -> Expr:
    """As `padded`, but the value beyond the ends may be anything. Each load is guarded only along the spans that it
    depends on, so that a bias stays one row of a tile."""
    return _Guarding(substitute(value, _indices(fixed, spans)), spans).result


class _Guarding(Rewriter):
    def __init__(self, value: Expr, spans: Sequence[Span]) -> None:
        super().__init__()
        self._spans = spans
        self._conditions = [(set(walk(each)), each.condition.variables) for each in find(value, Guard)]
        self.result = self.expr(value)

    def expr(self, node: Expr) -> Expr:
        new = super().expr(node)
        if not (isinstance(node, Check) or (isinstance(node, Load) and node.buffer.scope != Scope.LOCAL)):
            return new
        used = node.variables.union(*(variables for inside, variables in self._conditions if node in inside))
        is_inside = all_of(span.is_inside for span in self._spans if span.lanes in used)
        if isinstance(new, Check):
            return check(new.condition | ~is_inside, new.value, new.message)
        return guard(is_inside, new, 0)


def require_printable(stage: LoopFunction) -> None:
    if why := why_unprintable(*expressions(stage.body)):
        raise Declined(f"our Triton kernels have no {why}")


def covering(size: Size, least: int = LEAST_EXTENT) -> int:
    """The extent of the smallest tile that holds the size, whatever that is in a run."""
    return max(1 << max(largest(size) - 1, 0).bit_length(), least)


def _indices(fixed: Mapping[Var, Size], spans: Sequence[Span]) -> dict[Var, Size]:
    return {**fixed, **{axis: at for span in spans for axis, at in span.at.items()}}


def _lanes_of(element: Load) -> Axes:
    return tuple(index for index in element.indices if isinstance(index, Axis))
