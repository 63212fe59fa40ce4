"""Where ONNX leaves a result unspecified, onnxruntime's is only one of the right ones. A run with noise takes another.

ONNX does so for a choice among values of which one is NaN, and for the cast of a float to an integer that cannot
hold it. Only the elements that depend on such a value move, so only they are excused.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from compiler.ir.dtypes import DType, convert
from compiler.verify.oracle.families import CHOOSING, QUANTISERS, is_float
from compiler.verify.oracle.precise import Apply


def with_other_choices(op: str, operands: Sequence[Any], apply: Apply, *, is_upward: bool) -> Sequence[Any]:
    """Returns the node's results by `apply`. `is_upward` picks one of two values for each unspecified element."""
    if (op in CHOOSING or op in QUANTISERS) and any(is_float(x) and np.isnan(x).any() for x in operands):
        highs, lows = (apply([_filled(x, end) if is_float(x) else x for x in operands]) for end in (np.inf, -np.inf))
        chosen = highs if is_upward else lows
        return [
            np.where(high == low, high, np.nan) if is_float(high) and high.shape == low.shape else either
            for high, low, either in zip(highs, lows, chosen)
        ]
    results = apply(operands)
    if op in ("Cast", "CastLike") and is_float(x := operands[0]) and (y := results[0]).dtype.kind in "iu":
        kind = np.iinfo(y.dtype)
        other = convert(np.asarray(x), DType(y.dtype.name)) if is_upward else kind.max
        return [np.where((x > kind.min - 1.0) & (x < kind.max + 1.0), y, other).astype(y.dtype)]
    return results


def with_unwritten_zeroed(node: onnx.NodeProto, operands: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """onnxruntime leaves the end of a sliding cache unwritten, so it holds whatever was in memory. Ours has zeros."""
    options = {each.name: each.i for each in node.attribute} if node.op_type == "GroupQueryAttention" else {}
    if not options.get("sliding_window_cache"):
        return results
    counts, room, window = operands[5].reshape(-1, 1, 1, 1) + 1, operands[3].shape[2], options["local_window_size"]
    held = np.where(counts <= room, counts, window + (counts - room - 1) % (room - window + 1))
    is_written = np.arange(room)[:, None] < held
    return [np.where(is_written, y, 0) if n in (1, 2) and y is not None else y for n, y in enumerate(results)]


def _filled(x: Any, value: float) -> Any:
    return np.where(np.isnan(x), x.dtype.type(value), x)
