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
import onnx

from compiler.frontend.nodes import qualified
from compiler.ir.dtypes import Array
from compiler.verify.facts import Place

ROUNDING = 2.0**-20
"""From 4 to 16 units in the last place of float32, which covers a sum in runs and our elementary functions."""

MARGIN = 4
"""A library may be this many times as far off as the noise has moved a value."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CHOOSING = names("""
    ArgMax ArgMin GlobalMaxPool Hardmax Max MaxPool MaxRoiPool Min NonMaxSuppression ReduceMax ReduceMin TopK Unique
""")
_EXACT = _CHOOSING | names("""
    Abs Cast CastLike Ceil CenterCropPad Clip Compress Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace
    Dropout Equal Expand EyeLike Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity IsInf
    IsNaN Less LessOrEqual MaxUnpool Neg NonZero OneHot Pad Relu Reshape ReverseSequence Round SequenceAt
    SequenceConstruct SequenceInsert Shape Sign Size Slice SpaceToDepth Split SplitToSequence Squeeze TensorScatter
    ThresholdedRelu Tile Transpose Trilu Unsqueeze Where
""")
# A whole number that these give is taken for exact. It is often a size or an index, which must not move.
_ARITHMETIC = names("Add CumSum Div Mod Mul Pow Range Reciprocal ReduceProd Sqrt Sub Sum")
_FUNCTIONS = names("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Sigmoid Sin Sinh Tan Tanh")
# These are computed as a difference of numbers near 1, here or in onnxruntime, so their error is absolute.
_ABSOLUTE = names("""
    Celu Elu GRU Gelu LSTM LogSoftmax Mish RNN Selu Softplus Swish
    com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu
    com.microsoft.DynamicQuantizeLSTM
""")
# These may give 0 for a result below the smallest normal number.
_FLUSHING = names("Sigmoid Softmax")
# These work out coordinates in float32, whose last place is this share of a pixel in a large image.
_SAMPLING = dict.fromkeys(("DeformConv", "GridSample", "Resize", "RoiAlign", "Upsample"), 2.0**-14)
# The error of a bin is in proportion to the largest of its frame, even where the bin is exactly 0 for any real signal.
_TRANSFORMS = ("DFT", "STFT")
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "com.microsoft.QuantizeLinear")

_MOST_INDICES = 1 << 16  # A larger tensor of whole numbers is data.
_PERIOD = 65521  # Of the noise within one tensor. It is a prime, so that no stride keeps step with it.


class Noise:
    """Runs come in pairs of opposite noise, so that a tie falls each way once.

    `roundings` has the nodes whose kernels round their operands to fewer digits, each with the relative error."""

    def __init__(self, run: int, roundings: Mapping[Place, float]) -> None:
        self._random, self._sign, self._roundings = np.random.default_rng(run // 2), (-1) ** run, roundings
        centred = self._random.random(2 * _PERIOD, np.float32) - np.float32(0.5)
        self._table = (centred + np.copysign(np.float32(0.5), centred)) * self._sign

    def on_operands(self, op: str, place: Place, operands: Sequence[Any]) -> list[Any]:
        """In a quantised operator, the first operand that is a float is a scale."""
        floats = [n for n, x in enumerate(operands) if _is_float(x)]
        if op in _EXACT or op in _ARITHMETIC or op in _FUNCTIONS or not floats or (op in _SAMPLING and floats[0]):
            return list(operands)
        return [self._scaled(x, self._size(op, place)) if n == floats[0] else x for n, x in enumerate(operands)]

    def on_results(self, op: str, place: Place, results: Sequence[Any]) -> list[Any]:
        return [y if op in _EXACT or y is None else self._disturbed(op, place, y) for y in results]

    def _disturbed(self, op: str, place: Place, y: Any) -> Any:
        if not _is_float(y):
            # onnxruntime's own quantised operators go through tables and rounded multipliers, and may be a step off.
            return self._stepped(y) if op.startswith("com.microsoft.QLinear") else y
        moved = self._scaled(y, ROUNDING if op in _ARITHMETIC or op in _FUNCTIONS else self._size(op, place))
        if op in _ARITHMETIC and y.size <= _MOST_INDICES:
            np.copyto(moved, y, where=(y == np.rint(y)) & (np.abs(y) < 1 << 16))
        if op in _ABSOLUTE:
            moved += self._draw(y.shape) * (ROUNDING / 2)
        if op in _TRANSFORMS:
            moved += self._draw(y.shape) * (ROUNDING * np.abs(y).max((-2, -1), keepdims=True, initial=0))
        if op in _FLUSHING and self._sign < 0:
            np.copyto(moved, 0, where=np.abs(moved) < np.finfo(y.dtype).smallest_normal)
        return moved

    def _size(self, op: str, place: Place) -> float:
        return self._roundings.get(place, _SAMPLING.get(op, ROUNDING))

    def _scaled(self, x: Array, size: float) -> Array:
        """A copy of the same class. The lowest finite number, which masks are made of, stays finite."""
        unit = size if x.dtype.itemsize <= 4 else size * 2.0**-29
        moved, factors = np.empty_like(x, order="C"), 1 + self._stretch(x.size).astype(x.dtype) * unit
        flat, into = x.reshape(-1), moved.reshape(-1)
        for start in range(0, x.size, _PERIOD):
            part, result = flat[start : start + _PERIOD], into[start : start + _PERIOD]
            np.multiply(part, factors[: part.size], out=result)
            if (overflows := np.isinf(result)).any():
                np.copyto(result, part, where=overflows)
        return moved

    def _stepped(self, y: Array) -> Array:
        kind = np.iinfo(y.dtype)
        return np.asarray(np.clip(y + np.sign(self._draw(y.shape)), kind.min, kind.max), y.dtype)

    def _draw(self, shape: tuple[int, ...]) -> Array:
        return np.resize(self._stretch(math.prod(shape)), shape)

    def _stretch(self, length: int) -> Array:
        """At most one period of numbers that are between 0.5 and 1 in size, and of either sign."""
        stretch: Array = self._table[self._random.integers(_PERIOD) :][: min(length, _PERIOD)]
        return stretch


def is_unspecified(node: onnx.NodeProto, operands: Sequence[Any]) -> bool:
    """Whether ONNX leaves the result open: a choice among values of which one is NaN, or an integer that is made of a
    float which it cannot hold."""
    op = qualified(node.domain, node.op_type)
    if op in _CHOOSING or op in _QUANTISERS:
        return any(_is_float(x) and np.isnan(x).any() for x in operands)
    if op != "Cast" or not _is_float(operands[0]):
        return False
    target = onnx.helper.tensor_dtype_to_np_dtype(next(each.i for each in node.attribute if each.name == "to"))
    if target.kind not in "iu":
        return False
    kind = np.iinfo(target)
    return not np.all((operands[0] > kind.min - 1.0) & (operands[0] < kind.max + 1.0))


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
