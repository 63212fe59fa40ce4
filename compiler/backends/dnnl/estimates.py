"""Estimates the seconds that oneDNN takes on one thread for a call, and for reordering a tensor at a region's edge.

A primitive's time is close to computing plus memory traffic, not to the larger: oneDNN hides little traffic behind its
arithmetic. The numbers are fitted to profiles of convolutional networks and transformers, on AVX-512.
"""

from compiler.backends.dnnl.layouts import channels_last, row_major, squeezed
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.sizes import typical
from compiler.lower.work import bytes_of
from compiler.placement import work_of
from compiler.target import Rates, Target

_PRIMITIVE_SECONDS = 1.5e-6
_CACHED_SPEEDUP = 2  # Activations are still in the cache, and so load this much faster than weights.
_FEW_CHANNELS = 8


def seconds_for(call: Call, target: Target) -> float:
    work, rates = work_of(call), Rates.of(target)
    weights = bytes_of(call.constants)
    traffic = weights + max(work.bytes - weights, 0) / _CACHED_SPEEDUP
    computing = sum(work_of(part).flops / _share_of_peak(part, call) for part in call.parts) / rates.flops_per_second
    return _PRIMITIVE_SECONDS + computing + traffic / rates.bytes_per_second


def _share_of_peak(call: Call, whole: Call) -> float:
    match call.op:
        case "Conv" if typical(call.given[1].shape[1]) < _FEW_CHANNELS:  # A first layer, or a depthwise one.
            return 0.45
        case "Conv" | "MatMul" | "Gemm":
            return 0.85
        case "Add" | "Relu" | "Clip" if call is not whole.parts[0]:  # As a post-op, it is one instruction on registers.
            return 0.85
        case "ConvTranspose":
            return 0.5
    return 0.1


def seconds_crossing(tensor: Buffer, target: Target) -> float:
    """Only an image is reordered. A tensor does not say whether it is one, so one of rank 4 or 5 counts as such."""
    if tensor.rank not in (4, 5) or squeezed(tensor, channels_last(tensor)) == squeezed(tensor, row_major(tensor)):
        return 0.0
    return _PRIMITIVE_SECONDS + 2 * bytes_of([tensor]) / Rates.of(target).bytes_per_second
