"""Disturbs each node of the oracle by about as much as a right implementation may round it.

How far a result then moves is the model's own **sensitivity**: no implementation can be held closer than that. It needs
no table of tolerances, since it comes from what the result really passes through. A quantiser turns the noise into
whole steps only at near ties, and a long phase turns it into a different sine.

A node that sums has its first operand disturbed as well as its result, so that the noise survives cancellation.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.ir.dtypes import Array
from compiler.ir.origins import Place
from compiler.verify.oracle.families import (
    ABSOLUTE,
    ARITHMETIC,
    ATTENDING,
    EXACT,
    FLUSHING,
    FUNCTIONS,
    REQUANTISING,
    SAMPLING,
    TRANSFORMS,
    is_float,
)

ROUNDING = 2.0**-20
"""The noise's relative size: 4 to 16 units in the last place of float32, which covers our sums and functions."""

MARGIN = 4
"""A library may be this many times as far off as the noise has moved a value."""

_MOST_INDICES = 1 << 16  # A larger tensor of whole numbers is data, and not sizes or indices.
_PERIOD = 65521  # The noise within a tensor repeats after this many elements. No stride keeps step with a prime.


class Noise:
    """Runs come in pairs of opposite noise, so that a tie falls each way once.

    `roundings` has the nodes whose kernels round their operands to fewer digits, each with the relative error."""

    def __init__(self, run: int, roundings: Mapping[Place, float]) -> None:
        self.is_upward = run % 2 == 0
        self._random, self._roundings = np.random.default_rng(run // 2), roundings
        centred = self._random.random(2 * _PERIOD, np.float32) - np.float32(0.5)
        self._table = (centred + np.copysign(np.float32(0.5), centred)) * (1 if self.is_upward else -1)

    def on_operands(self, op: str, place: Place, operands: Sequence[Any]) -> list[Any]:
        """Returns the operands with noise on the first float, which in a quantised operator is a scale."""
        floats = [n for n, x in enumerate(operands) if is_float(x)]
        if op in EXACT or op in ARITHMETIC or op in FUNCTIONS or not floats or (op in SAMPLING and floats[0]):
            return list(operands)
        disturbed, size = floats if op in REQUANTISING + ATTENDING else floats[:1], self._relative_error(op, place)
        return [self._scaled(x, size) if n in disturbed else x for n, x in enumerate(operands)]

    def on_results(self, op: str, place: Place, results: Sequence[Any]) -> list[Any]:
        is_exact = op in EXACT and not (op == "Gather" and place in self._roundings)  # Its table may be stored narrow.
        return [y if is_exact or y is None else self._disturbed(op, place, y) for y in results]

    def flushed(self, y: Array) -> Array:
        """In every other run, sets the values of `y` that are below the smallest normal number to 0."""
        if not self.is_upward:
            np.copyto(y, 0, where=np.abs(y) < np.finfo(y.dtype).smallest_normal)
        return y

    def _disturbed(self, op: str, place: Place, y: Any) -> Any:
        if not is_float(y):
            # onnxruntime's own quantised operators go through tables and rounded multipliers, and may be a step off.
            return self._off_by_one(y) if op.startswith("com.microsoft.QLinear") else y
        moved = self._scaled(y, ROUNDING if op in ARITHMETIC or op in FUNCTIONS else self._relative_error(op, place))
        if op in ARITHMETIC and y.size <= _MOST_INDICES:
            np.copyto(moved, y, where=(y == np.rint(y)) & (np.abs(y) < 1 << 16))
        if op in ABSOLUTE:
            moved += self._draw(y.shape) * (ROUNDING / 2)
        if op in TRANSFORMS:
            moved += self._draw(y.shape) * (ROUNDING * np.abs(y).max((-2, -1), keepdims=True, initial=0))
        return self.flushed(moved) if op in FLUSHING else moved

    def _relative_error(self, op: str, place: Place) -> float:
        return self._roundings.get(place, SAMPLING.get(op, ROUNDING))

    def _scaled(self, x: Array, size: float) -> Array:
        """Returns `x`, in its own class, with relative noise of `size`. A mask's lowest finite number stays finite."""
        unit = size if x.dtype.itemsize <= 4 else size * 2.0**-29
        moved, factors = np.empty_like(x, order="C"), 1 + self._next_noise(x.size).astype(x.dtype) * unit
        flat, into = x.reshape(-1), moved.reshape(-1)
        for start in range(0, x.size, _PERIOD):
            part, result = flat[start : start + _PERIOD], into[start : start + _PERIOD]
            np.multiply(part, factors[: part.size], out=result)
            if (overflows := np.isinf(result)).any():
                np.copyto(result, part, where=overflows)
        return moved

    def _off_by_one(self, y: Array) -> Array:
        kind = np.iinfo(y.dtype)
        return np.asarray(np.clip(y + np.sign(self._draw(y.shape)), kind.min, kind.max), y.dtype)

    def _draw(self, shape: tuple[int, ...]) -> Array:
        return np.resize(self._next_noise(math.prod(shape)), shape)

    def _next_noise(self, length: int) -> Array:
        """Returns at most one period of numbers that are between 0.5 and 1 in magnitude, and of either sign."""
        stretch: Array = self._table[self._random.integers(_PERIOD) :][: min(length, _PERIOD)]
        return stretch
