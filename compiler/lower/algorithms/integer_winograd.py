"""Winograd's convolution of bytes, in the terms of `winograd`. It is exact, so it needs no test of its results.

With the points 0, 1, -1, 2 and -2, the matrices are whole numbers once G and A are scaled by 24 between them. In two
dimensions, the transforms then make a byte less its zero point at most 100 times larger, and a weight 144 times. Both
still fit in 16 bits, so the products are dot products of int16.

The sums wrap round in 32 bits, and give 576 times the result, modulo 2^32. The odd factor 9 has an inverse there, and a
shift removes the 64. That leaves 26 bits, and the weights prove at compile time that no result needs more.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product as every
from typing import NamedTuple

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import Expr, apply, cast
from compiler.ir.loops import LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis
from compiler.ir.traverse import substitute
from compiler.lower.algorithms.dequantised import Centred
from compiler.lower.algorithms.transforms import Matrix
from compiler.lower.algorithms.winograd import MOST_TIME, PLAIN, TAPS, Convolution, Tiles, convolution_reading
from compiler.lower.choices import Choices
from compiler.lower.constants import Constants
from compiler.lower.contraction import contraction_of
from compiler.lower.op_patterns import factors
from compiler.lower.segments import Segment
from compiler.lower.storage.tables import is_tabulable, table_of

_BYTES_PER_CYCLE = 4
_TRANSFORM_CYCLES = 0.75  # This is the time to transform one element, and to pass it through memory.


class _Tile(NamedTuple):
    """The matrices for `size` results along each axis. Along one axis, they give the results times `scale`."""

    size: int
    scale: int
    a: Matrix
    g: Matrix
    b: Matrix

    def __repr__(self) -> str:
        return f"Winograd's F({self.size}, {TAPS}) in 16 bits"


_TILES = (
    _Tile(
        size=2,
        scale=2,
        a=((1, 1, 1, 0), (0, 1, -1, 1)),
        g=((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        b=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)),
    ),
    _Tile(
        size=4,
        scale=24,
        a=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 2)),
        g=((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 12)),
        b=(
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
    ),
)


def integer_winograd(segment: Segment, word_cycles: float, byte_cycles: float | None, choices: Choices) -> Segment:
    """The cycles are for one product, of int16 and of bytes. Without the second, only tuning chooses Winograd's."""
    constants = segment.constants

    def rewritten(stage: LoopFunction) -> Iterator[LoopFunction]:
        if not (found := _convolution(stage, constants)):
            yield stage
            return
        conv, x, w = found
        times: dict[_Tile | str, float] = {PLAIN: MOST_TIME * _cycles(conv, 1, byte_cycles) if byte_cycles else 0}
        times |= {tile: _cycles(conv, tile.size, word_cycles) for tile in _exact_tiles(conv, w, constants)}
        options = sorted(times, key=times.__getitem__)
        tile = choices.pick("algorithm", stage, options[0], lambda: options)
        yield from _stages(stage, conv, x, w, tile, constants) if isinstance(tile, _Tile) else [stage]

    return segment.of([new for stage in segment.stages for new in rewritten(stage)])


def _convolution(stage: LoopFunction, constants: Constants) -> tuple[Convolution, Centred, Centred] | None:
    """The convolution and its two factors, if it is one of bytes with constant weights."""
    if not (c := contraction_of(stage)):
        return None
    x, w = map(Centred.of, factors(c.compute) or ())
    if not (x and w and (conv := convolution_reading(c.compute, x.element, w.element))):
        return None
    has_pairs, has_one_zero = conv.channel.extent % 2 == 0, x.zero.variables <= {*conv.batch}
    is_weight = is_tabulable(w.value, constants) and w.zero.variables <= w.element.variables
    return (conv, x, w) if has_pairs and has_one_zero and is_weight else None


def _cycles(conv: Convolution, m: int, per_product: float) -> float:
    weight = DType.INT16 if m > 1 else DType.INT8
    return conv.time(m, per_product, _TRANSFORM_CYCLES, weight.bytes / _BYTES_PER_CYCLE)


def _exact_tiles(conv: Convolution, w: Centred, constants: Constants) -> Iterator[_Tile]:
    """The tiles for which these weights fit in 16 bits, and any result in the bits that the shift leaves."""
    rank = len(conv.windows)
    largest, total = (
        int(table_of(Reduce(op, conv.compute.summed, abs(w.value)), constants).max()) for op in ("max", "add")
    )
    for tile in _TILES:
        growth = max(sum(map(abs, row)) for row in tile.g) ** rank
        if largest * growth < 1 << 15 and 255 * total << _twos(tile.scale**rank) < 1 << 31:
            yield tile


def _twos(number: int) -> int:
    """How many times 2 divides the number."""
    return (number & -number).bit_length() - 1


def _stages(
    stage: LoopFunction, conv: Convolution, x: Centred, w: Centred, tile: _Tile, constants: Constants
) -> Iterator[LoopFunction]:
    tiles = Tiles(stage, conv, tile.size)
    transformed = _transformed_weights(conv, w, tile, tiles.points, constants)
    weights, u = tiles.defined("u", [*tiles.points, conv.channel, conv.filters], transformed)
    constants.derive(weights)
    centred = cast(x.element, DType.INT16) - cast(x.zero, DType.INT16)
    return tiles.stages(tile.a, tile.b, centred, u, lambda total: _divided(total, tile.scale ** len(conv.windows)))


def _divided(multiple: Expr, divisor: int) -> Expr:
    """The exact quotient, of a multiple of the divisor that may have wrapped round."""
    inverse = pow(divisor >> _twos(divisor), -1, 1 << 32)
    return apply("shift_right", multiple * (inverse - (inverse >> 31 << 32)), _twos(divisor))


def _transformed_weights(
    conv: Convolution, w: Centred, tile: _Tile, points: Sequence[Axis], constants: Constants
) -> Expr:
    table, terms = constants.given(f"winograd~int16~{tile.size}", np.array(tile.g, np.int16)), []
    for taps in every(range(TAPS), repeat=len(points)):
        weight = cast(substitute(w.value, dict(zip(conv.windows.values(), taps))), DType.INT16)
        terms.append(reduce(Expr.__mul__, [table[point, tap] for point, tap in zip(points, taps)], weight))
    return reduce(Expr.__add__, terms)
