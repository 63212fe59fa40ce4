"""Triton's schedule of attention. A block takes some rows through all the keys, and never stores a score.

    for each step of the keys:
        scores = epilogue(queries * keys)                             <- tensorized
        highest = max(highest, max(scores));  decay = exp(the old highest - highest)
        powers = exp(scores - highest);       total = total * decay + sum(powers)
        sums = sums * decay + powers * values                         <- tensorized

`lower.fusion.attention` says how the model's own shift and scale are applied at the end.
"""

import math
from dataclasses import dataclass
from itertools import product

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Const, Expr, Load, apply, below, cast, const, equal, maximum, select
from compiler.ir.loops import LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axes, Axis, Size, Var, ceil_divide, extents, typical
from compiler.ir.traverse import Rewriter, replace, replace_all
from compiler.lower.fusion.attention import HIGHEST, PRODUCT, TOTAL, Attention, attention_of
from compiler.schedule.common.config import Config, Declined, Offers
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.triton.operands import as_operand, choose_dot, dot_named, unwidened
from compiler.schedule.gpu.triton.program import (
    Span,
    Tiles,
    block_program,
    covering,
    on_tile,
    padded,
    require_printable,
)
from compiler.spec import Precision
from compiler.target import GpuTarget

_BLOCKS = [(16, 2), (16, 4), (32, 4), (64, 4), (128, 8)]  # These are the rows of a block, and its warps.
_MOST_FEATURES = 256
_MOST_REGISTERS = 112  # A thread's share of the scores and the sums. Powers, operands and masks take as many again.
_MOST_REGISTERS_IN_FLOAT32 = 32
_STEP_CYCLES = 400  # A step waits this long for its two products and its reductions, however small it is.
_CYCLES_PER_SCORE = 1 / 12  # A multiprocessor computes 16 exponentials in a cycle.


@dataclass(frozen=True)
class TritonAttention(Config[GpuBuilder]):
    """A block of `warps` has so many `rows`, and takes so many `keys` in a step. The two `dots` give the scores and
    the sums."""

    dots: tuple[str, str]
    rows: int
    keys: int
    warps: int
    stages: int

    def emit(self, s: GpuBuilder, stage: LoopFunction) -> None:
        a = attention_of(stage)
        assert a
        formats = {dot_named(name).format for name in self.dots}
        s.rounds_to = stage.rounds_to or ("tf32" if "tf32" in formats else None)
        grid = [*extents(a.batch), ceil_divide(_size(a.rows), self.rows)]
        with s.tasks("at", grid) as (*indices, block), block_program(s, self.warps, self.stages) as t:
            _Writer(t, a, self, dict(zip(a.batch, indices)), block).write()

    def describe(self, stage: LoopFunction) -> str:
        return (
            f"Attention in Triton, with an online softmax and no stored scores. A block of {self.warps} warps takes "
            f"{self.rows} rows through {self.keys} keys at a time."
        )


def offers(stage: LoopFunction, target: GpuTarget, precision: Precision) -> Offers[TritonAttention]:
    if not (a := attention_of(stage)):
        return
    require_printable(stage)
    features, columns = covering(_size(a.features)), covering(a.last.n)
    if max(features, columns) > _MOST_FEATURES:
        raise Declined(f"a head has more than {_MOST_FEATURES} features")
    query, key, value = (unwidened(x).dtype for x in (a.query, a.key, a.value))
    shares = value if value in (a.shares, precision) else DType.FLOAT32
    names = choose_dot(target, precision, query, key), choose_dot(target, precision, shares, value)
    first, second = map(dot_named, names)
    is_plain = not (first.uses_tensor_cores and second.uses_tensor_cores)
    batches, m, length = (max(typical(x), 1) for x in (_size(a.batch), _size(a.rows), a.keys.extent))
    for (rows, warps), keys, stages in product(_BLOCKS, (16, 32, 64, 128), (2, 3)):
        step_bytes = keys * (features * first.operand.bytes + columns * second.operand.bytes)
        shared = stages * step_bytes + rows * (features * first.operand.bytes + max(keys, columns) * 4) + 1024
        registers = rows * (keys + columns) // (warps * target.warp)
        is_least = (rows, keys) == (16, 16)
        is_needed = rows <= covering(_size(a.rows)) and keys <= covering(a.keys.extent)
        fits = shared <= target.attrs.shared_bytes and warps * target.warp <= target.attrs.max_threads
        if (
            fits
            and is_needed
            and (is_least or registers <= (_MOST_REGISTERS_IN_FLOAT32 if is_plain else _MOST_REGISTERS))
        ):
            speed = 1 if is_plain else target.tensor_speed(rows)
            products = (features * first.cycles + columns * second.cycles) / speed
            step = max(rows * keys * (products + _CYCLES_PER_SCORE), step_bytes / target.l2_bytes_per_cycle)
            each = -(-batches * -(-m // rows) // target.attrs.multiprocessors)
            cycles = -(-length // keys) * (each * step + _STEP_CYCLES)
            is_outdated = not is_plain and speed < target.tensor_speed(covering(m))
            yield cycles * (1 + is_outdated), TritonAttention(names, rows, keys, warps, stages)


class _Writer:
    def __init__(self, t: Tiles, a: Attention, config: TritonAttention, batch: dict[Var, Size], block: Size) -> None:
        self.t, self.a, self.config, self.batch = t, a, config, batch
        self.i, self.j = Axis("m", config.rows), Axis("n", config.keys)
        self.rows = Span(a.rows, self.i, block * config.rows)
        self.features = Span(a.features, Axis("d", covering(_size(a.features))))
        self.columns = Span(a.last.columns, Axis("e", covering(a.last.n)))

    def write(self) -> None:
        t, a, i, j, config = self.t, self.a, self.i, self.j, self.config
        second = dot_named(config.dots[1])
        queries = self._operand("queries", a.query, config.dots[0], self.rows, self.features)
        highest, total = t.new("highest", [i], _float(-math.inf)), t.new("total", [i], _float(0))
        sums = t.new("sums", [i, self.columns.lanes], _float(0))
        with t.s.loop("step", ceil_divide(a.keys.extent, config.keys)) as step:
            keys = Span((a.keys,), j, step * config.keys)
            products = t.new("products", [i, j], _float(0))
            t.add_product(
                products, queries, self._operand("keys", a.key, config.dots[0], self.features, keys), config.dots[0]
            )
            score = on_tile(_without_divisions(replace(a.score, PRODUCT, products)), self.batch, self.rows, keys)
            scores = t.new("scores", [i, j], select(keys.is_inside, score, -math.inf))
            higher = t.new("higher", [i], maximum(highest, Reduce("max", (j,), scores)))
            shift = t.new("shift", [i], select(equal(higher, -math.inf), 0, higher))  # So far all may be masked.
            powers = t.new("powers", [i, j], apply("exp_flushed", scores - shift))
            decay = t.new("decay", [i], apply("exp_flushed", highest - shift))
            t.set(total, total * decay + Reduce("add", (j,), powers))
            t.set(highest, higher)
            shares = t.new("shares", [i, j], cast(as_operand(powers, second), second.operand))
            values = self._operand("values", a.value, config.dots[1], keys, self.columns)
            if second.uses_tensor_cores:
                t.set(sums, sums * decay)
                t.add_product(sums, shares, values, config.dots[1])
            else:  # Each step's sum starts from zero, so that the error does not grow with the number of keys.
                part = t.new("part", [i, self.columns.lanes], _float(0))
                t.add_product(part, shares, values, config.dots[1])
                t.set(sums, apply("fma", sums, decay, part))
        self._finish(highest, total, sums)

    def _operand(self, name: str, factor: Expr, dot: str, *spans: Span) -> Load:
        value = as_operand(padded(factor, self.batch, *spans), dot_named(dot))
        return self.t.new(name, [span.lanes for span in spans], value)

    def _finish(self, highest: Load, total: Load, sums: Load) -> None:
        t, a = self.t, self.a
        weight = replace_all(a.weight(apply("exp", HIGHEST - a.shift)), {HIGHEST: highest, TOTAL: total})
        weights = t.new("weights", [self.i], select(below(0, a.keys.extent), on_tile(weight, self.batch, self.rows), 0))
        value = replace(a.last.compute.value, a.last.reduction, a.finished(sums, weights))
        t.store(a.last.compute.target, value, self.batch, self.rows, self.columns)


def _without_divisions(score: Expr) -> Expr:
    """An exact division takes as long as the rest of a score's work, and an exponential does not need its last bit."""

    def multiplied(node: Expr) -> Expr:
        match node:
            case Apply("div", (value, Const(divisor, DType.FLOAT32))) if 2.0**-32 < abs(divisor) < 2.0**32:
                return value * (1 / divisor)
        return node

    return Rewriter(multiplied).expr(score)


def _size(axes: Axes) -> Size:
    return sizes.product(extents(axes))


def _float(value: float) -> Expr:
    return const(value, DType.FLOAT32)
