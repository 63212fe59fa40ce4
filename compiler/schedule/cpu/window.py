"""The schedule of a sliding window whose vectors run along the channels: a pool, or a depthwise convolution.

A few neighbouring windows are summed at once, with a row of their taps unrolled. What they share is then loaded once:

    x0 x1 x2 x3 x4 x5           four windows of three taps read six elements, and three weights
    w0 w1 w2
       w0 w1 w2  ...
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from compiler.ir import sizes
from compiler.ir.expr import TRUE, Apply, Check, Expr, Load, NonNegative, non_negative
from compiler.ir.guards import all_of
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.reductions import Accumulators
from compiler.ir.sizes import Axis, Shape, Size, Var
from compiler.ir.traverse import Rewriter, cost, find, replace, substitute, walk
from compiler.lower.algorithms.transforms import Entry
from compiler.lower.op_patterns import factors
from compiler.schedule.common.builder import is_constant
from compiler.schedule.common.config import Config, Offers
from compiler.schedule.common.summation import LONGEST_CHAIN, PRODUCT_RUN, accumulate
from compiler.schedule.common.vectorize import vectorize
from compiler.schedule.cpu.builder import CpuBuilder, lanes_for
from compiler.schedule.cpu.sweep import finish, in_vectors, tasks
from compiler.spec import Precision
from compiler.target import Target

_MOST_SUMS = 8  # This many independent sums keep two units busy. The elements that they share take as many registers.
_SHORT_WINDOWS = 4  # Short windows wait for memory, and more of them at once only spread the reads further.
_FEWEST_TAPS_TO_SPLIT = 4  # The C compiler moves a shorter window's few tests out of the loop by itself.
_UNLIKELY = 3  # The factor on the cost of a config that is offered only for tuning.
_MOST_TAPS = 9


@dataclass(frozen=True)
class Windows(Config[CpuBuilder]):
    """`count` neighbouring windows are summed at once, in vectors of `lanes` channels."""

    count: int
    lanes: int

    def emit(self, s: CpuBuilder, stage: LoopFunction) -> None:
        """A task takes whole lines. It goes through the channels first, and so through memory in order."""
        assert stage.compute
        compute = s.pack_for_vectors(stage.compute, along_reduction=False)
        *outer, along, channel = compute.axes
        work = cost(compute.value) * sizes.typical(along.extent * channel.extent)
        with tasks(s, outer, work) as (axes, values), s.over(axes, "i") as loops:
            at: dict[Var, Size] = {axis: sizes.substitute(values.get(axis, axis), loops) for axis in outer}

            def channels(some: Compute, n: Axis) -> None:
                def write(first: Size, lane: Axis) -> None:
                    _windows(s, some.over((), {channel: first + lane.index}), n, lane)

                in_vectors(s, channel.extent, self.lanes, write)

            def windows(start: Size, together: Axis) -> None:
                n = Axis("window", together.extent)
                edge = compute.over((channel,), {**at, along: start + n})
                is_inside, inside = _away_from_the_sides(edge, n)
                s.choose((is_inside, partial(channels, inside, n)), (TRUE, partial(channels, edge, n)))

            in_vectors(s, along.extent, self.count, windows)

    def describe(self, stage: LoopFunction) -> str:
        return f"{self.count} windows at a time, in vectors of {self.lanes} along the innermost axis of the result."


def offers(stage: LoopFunction, target: Target, precision: Precision) -> Offers[Windows]:
    """Two registers of channels are better than one that fills no cache line."""
    if stage.compute and _slides(stage.compute, target):
        *_, along, channel = stage.compute.axes
        lanes = lanes_for(target, channel.extent)
        widths = [lanes, 2 * lanes] if channel.extent % (2 * lanes) == 0 else [lanes]
        best = widths[-1] if lanes * stage.compute.output.dtype.bytes < target.cache_line_bytes else lanes
        taps, length = sizes.largest(stage.compute.summed[-1].extent), max(sizes.typical(along.extent), 1)
        for width in widths:
            registers = width // lanes
            for count in range(1, min(_MOST_SUMS // registers, sizes.largest(along.extent)) + 1):
                # A row of taps takes two multiply-adds or one guarded load a cycle, and each sum waits four cycles.
                cycles = max(count * taps * registers / 2, 4 * taps) + (count + 2 * taps) * registers / 2
                steps = -(-length // count) if isinstance(along.extent, int) else length / count + 1 / 2
                is_unlikely = width != best or (count > max(taps + 1, _SHORT_WINDOWS) and count != along.extent)
                yield cycles * steps / registers * (_UNLIKELY if is_unlikely else 1), Windows(count, width)


def _away_from_the_sides(compute: Compute, n: Axis) -> tuple[Expr, Compute]:
    """Returns when no tap of the windows `n` lies beside the image, and their sums without the tests for that."""
    tap, tests = compute.summed[-1], dict[Expr, Expr]()
    for test in find(compute.value, NonNegative) if sizes.largest(tap.extent) >= _FEWEST_TAPS_TO_SPLIT else ():
        slopes = [sizes.stride(test.size, axis) for axis in (n, tap)]
        is_linear = all(isinstance(slope, int) for slope in slopes) and not test.children
        if is_linear and test.variables & {*compute.all_axes} == {tap}:
            worst: dict[Var, Size] = {
                x: x.extent - 1 if sizes.largest(by or 0) < 0 else 0 for x, by in zip((n, tap), slopes)
            }
            tests[test] = non_negative(sizes.substitute(test.size, worst))
    return all_of(tests.values()), compute.rewritten(Rewriter(lambda node: TRUE if node in tests else node))


def _slides(compute: Compute, target: Target) -> bool:
    """Whether the windows of neighbours along the last axis but one overlap, and vectors suit the last axis."""
    is_plain = not any(isinstance(x, Check | Entry) for x in walk(compute.value))
    if compute.reduction is None or len(compute.axes) < 2 or not is_plain:
        return False
    *_, along, channel = compute.axes
    tap, loads = compute.summed[-1], [x for x in find(compute.reduction, Load) if not is_constant(x)]
    if tap.extent not in range(2, _MOST_TAPS + 1) or lanes_for(target, channel.extent) == 1 or not loads:
        return False
    steps = [[sizes.stride(load.offset, axis) for axis in (along, tap, channel)] for load in loads]
    return all(each[2] == 1 for each in steps) and any(
        each[0] in [each[1] * n for n in range(1, sizes.largest(tap.extent))] for each in steps if each[1] is not None
    )


def _windows(s: CpuBuilder, compute: Compute, n: Axis, lane: Axis) -> None:
    total, count = compute.reduction, sizes.largest(n.extent)
    assert total is not None
    *outer, tap = total.axes
    taps = sizes.largest(tap.extent)

    @cache
    def held(value: Expr) -> Expr:
        if isinstance(value, Apply):
            return Apply(value.op, tuple(map(held, value.args)))
        return s.local("element", vectorize(value, lane))

    def terms(at: Shape) -> Iterator[tuple[int, Accumulators]]:
        for k in range(taps):
            for number in range(count):
                point: dict[Var, Size] = {**dict(zip(outer, at)), tap: k, n: number}
                yield number, tuple(held(substitute(term, point)) for term in total.terms)

    # A sum of products may be as long as a register tile's.
    longest = PRODUCT_RUN if factors(compute) else LONGEST_CHAIN
    sums = accumulate(s, total, total.shape[:-1], terms, terms_per_step=taps, longest_chain=longest)
    arrays = [s.allocate("totals", term.dtype, [count, lane.extent]) for term in total.terms]
    for number, registers in enumerate(sums):
        for array, register in zip(arrays, registers):
            s.store(array[number, 0], register)
    result = total.result(tuple(array[n, lane] for array in arrays))
    finish(s, Compute(compute.target, (n,), replace(compute.value, total, result)), lane)
