"""Passes float32 from call to call where the model's types say float16 or bfloat16. `ir.widening` explains why.

Each result keeps its name and type, for the model's outputs and for external backends, which get the calls as the
model has them. A call of our own gains a float32 twin of that result, and the other calls of our own read the twin.
Whichever of the two nobody reads is never computed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import HOST, Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.steps import Definition
from compiler.ir.tensor import converted, inline, trace
from compiler.ir.widening import as_wide, widened

TWIN = "~wide"
"""The suffix of a twin's name."""

_LARGEST = float(np.finfo(np.float16).max)
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_BOUNDED_BY_ONE = ("Softmax", "Sigmoid", "Tanh")
_NORMS = ("LayerNormalization", "RMSNormalization")
_VIEWS = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice")


def keep_float32(function: Function, is_ours: Callable[[Call], bool] = lambda call: True) -> Function:
    """Gives twins to the 16-bit results of the calls that satisfy `is_ours`, and makes those calls read the twins."""
    twins: dict[Buffer, Buffer] = {}
    in_range: set[Buffer] = set()
    calls = []
    for call in function.calls:
        if _stays_in_range(call, function, in_range):
            in_range.add(call.results[0])
        if is_ours(call) and any(x.dtype.is_half for x in call.definition.buffers):
            # Tensor cores take float16 factors, so there it pays to store a value narrow if it cannot overflow.
            takes_narrow = call.op in _PRODUCTS and call.attrs.get("device", HOST) != HOST
            operands = [x if not x or (takes_narrow and x in in_range) else twins.get(x, x) for x in call.operands]
            call, made = _widened_call(call, operands)
            twins |= made
        calls.append(call)
    return replace(function, calls=tuple(calls))


def _widened_call(call: Call, operands: Sequence[Buffer | None]) -> tuple[Call, dict[Buffer, Buffer]]:
    """Returns the call on these operands, and the float32 twin of each result that has one."""
    are_wide = tuple(new is not old for old, new in zip(call.operands, operands) if old)
    definition, twinned = _with_twins(call.definition, are_wide)
    twins = {call.results[n]: as_wide(call.results[n], TWIN) for n in twinned}
    results = (*call.results, *twins.values())
    return replace(call, operands=tuple(operands), results=results, definition=definition), twins


@lru_cache(maxsize=1 << 12)
def _with_twins(definition: Definition, are_wide: tuple[bool, ...]) -> tuple[Definition, list[int]]:
    """Returns a definition that also gives the twins, and the positions of the results that have a twin."""
    wide = widened(definition, [x for x, is_wide in zip(definition.params, are_wide, strict=True) if is_wide])
    if wide is definition:
        return definition, []
    twinned = [n for n, (old, new) in enumerate(zip(definition.results, wide.results)) if old.dtype != new.dtype]

    def define(*operands: Buffer) -> list[Buffer]:
        results = inline(wide, operands)
        narrow = [converted(y, old.dtype) for y, old in zip(results, definition.results)]
        return narrow + [results[n] for n in twinned]

    return trace(define, [x.type for x in wide.params]), twinned


def _stays_in_range(call: Call, function: Function, in_range: set[Buffer]) -> bool:
    """Whether the first result is known to fit float16, whatever the model's inputs are."""
    if call.results[0].dtype != DType.FLOAT16:
        return False
    if call.op in _NORMS and all(x in function.constants for x in call.given[1:]):
        # No element of a normalised row is larger than the square root of the row's length.
        length = np.prod(call.given[0].type.max_shape[call.options["axis"] :], dtype=float)
        scale, *bias = (float(np.abs(function.constants[x]).max(initial=0)) for x in call.given[1:])
        return bool(np.sqrt(length) * scale + sum(bias) <= _LARGEST)
    return call.op in _BOUNDED_BY_ONE or (call.op in _VIEWS and call.given[0] in in_range)
