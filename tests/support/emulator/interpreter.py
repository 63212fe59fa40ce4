"""Runs a kernel on Triton's interpreter, for the emulated driver. It needs no PyTorch, since it is given raw addresses.

The interpreter is made as strict as a card where it is lenient: an access outside the kernel's two memories fails, and
so does an offset that is not aligned as the build was told. It is corrected where it differs from a card: it cuts
bfloat16 off instead of rounding it, multiplies bfloat16 as integers, keeps all the digits of tf32, and lacks libdevice.
"""

import gc
import os
import runpy
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import ml_dtypes
import numpy as np

from compiler.ir.primitives import PRIMITIVES

with patch.dict(os.environ, TRITON_INTERPRET="1"):  # Triton's own library of functions reads this as it is imported.
    import triton.language as tl
    from triton.runtime import interpreter

_COMBINERS = {"combine_max": np.max, "combine_min": np.min, "combine_mul": np.prod}
_memories = []


class _Cuda:
    """A block that is started early may touch no memory until it has waited for the previous kernel."""

    must_wait = False

    def gdc_wait(self):
        self.must_wait = False

    def gdc_launch_dependents(self):
        pass


_cuda = _Cuda()


class _Libdevice:
    def __getattr__(self, name):
        function = PRIMITIVES["rem" if name == "fmod" else name].evaluate

        def applied(*operands):
            kind = next((x.type for x in operands if x.type.is_block()), operands[0].type)
            shape = np.broadcast_shapes(*(x.handle.data.shape for x in operands))
            result = function(*(x.handle.data.astype(np.float64) for x in operands)).astype(np.float32)
            kind = tl.block_type(tl.float32, list(shape)) if kind.is_block() else kind
            return tl.tensor(interpreter.TensorHandle(result, tl.float32), kind)

        return applied


def _widened(handle):
    return handle.data.view(ml_dtypes.bfloat16).astype(np.float32) if handle.dtype == tl.bfloat16 else handle.data


def _check_access(pointers, mask, memories):
    assert not _cuda.must_wait, "an access comes before the wait for the previous kernel"
    size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    at = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
    inside = [(at >= start) & (at <= start + length - size) for start, length in memories]
    assert np.any(inside, axis=0).all(), "an access lies outside the kernel's memories"


class _Builder(interpreter.InterpreterBuilder):
    def cast_impl(self, src, dst_type):
        if dst_type.scalar == tl.bfloat16:
            return interpreter.TensorHandle(src.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        if src.dtype == tl.bfloat16:
            src = interpreter.TensorHandle(_widened(src), tl.float32)
        return super().cast_impl(src, dst_type)

    def create_dot(self, a, b, d, input_precision, max_num_imprecise_acc):
        left, right = (_widened(x).astype(np.float32) for x in (a, b))
        if a.dtype == tl.float32 and input_precision.name == "TF32":
            left, right = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in (left, right))
        return interpreter.TensorHandle(left @ right + d.data, d.dtype.scalar)

    def get_all_ones_value(self, kind):
        """The interpreter's own is -1, which today's numpy does not turn into an unsigned integer."""
        return interpreter.TensorHandle(~np.zeros(1, interpreter._get_np_dtype(kind)), kind.scalar)

    def create_masked_load(self, ptrs, mask, *rest, **named):
        _check_access(ptrs, mask, _memories)
        return super().create_masked_load(ptrs, mask, *rest, **named)

    def create_masked_store(self, ptrs, value, mask, *rest):
        _check_access(ptrs, mask, _memories[:1])
        return super().create_masked_store(ptrs, value, mask, *rest)


def _reduced(self, operands, general=interpreter.ReduceOps.apply_impl):
    """The interpreter calls a combining function once for each element, which takes minutes."""
    if not (function := _COMBINERS.get(self.combine_fn.fn.__name__)):
        return general(self, operands)
    return self.to_tensor(function(operands[0].handle.data, axis=self.axis), operands[0].dtype)


def _patch_tensor(tensor, scope, general=interpreter._patch_lang_tensor):
    """The interpreter holds a scalar as an array of one element, which today's numpy does not turn into an int."""
    general(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


builder = interpreter.interpreter_builder
builder.__class__, builder.options = _Builder, replace(builder.options, sanitize_overflow=False)
interpreter.ReduceOps.apply_impl, interpreter._patch_lang_tensor = _reduced, _patch_tensor


@cache
def _kernel(path, name):
    with patch.dict(os.environ, TRITON_INTERPRET="1"):
        function = runpy.run_path(path)[name]
    function.fn.__globals__.update(libdevice=_Libdevice(), cuda=_cuda)
    rewritten = function.rewrite()
    # The kernel and each function of Triton's that it calls would patch the language anew, which is most of the time.
    interpreter._patch_lang(rewritten)
    interpreter._patch_lang(tl.standard.sum.fn)
    return rewritten, function.arg_names


def _called(self, *args, **named):
    return self.rewrite()(*args, **named)


interpreter.InterpretedFunction.__call__ = _called


def launch(path, name, blocks, lengths, parameters, is_early):
    """The blocks run from the last to the first, so that a kernel cannot count on their order."""
    gc.disable()  # Freeing an old model would call the driver, which is locked.
    try:
        kernel, names = _kernel(path, name)
        *parameters, first_scratch, second_scratch = parameters
        assert (len(parameters), first_scratch, second_scratch) == (len(names), 0, 0)
        assert all(value % 16 == 0 for value, its in zip(parameters, names) if its.endswith("_offset"))
        _memories[:] = zip(parameters, lengths)
        pointer = tl.pointer_type(tl.int8)
        kinds = [(pointer, np.uint64)] * 2 + [(tl.int64, np.int64)] * (len(names) - 2)
        arguments = [
            tl.tensor(interpreter.TensorHandle(np.array([value], dtype), kind), kind)
            for value, (kind, dtype) in zip(parameters, kinds)
        ]
        builder.set_grid_dim(blocks, 1, 1)
        with np.errstate(all="ignore"):
            for block in reversed(range(blocks)):
                builder.set_grid_idx(block, 0, 0)
                _cuda.must_wait = is_early
                kernel(*arguments)
    finally:
        gc.enable()
