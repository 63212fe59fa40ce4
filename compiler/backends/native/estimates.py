"""How long native code takes, judged from a call's stages before they are fused.

Most stages end up inside a neighbour's kernel, so they are charged for their instructions and not for their tensors.
Those are written out where a region ends, which is what `crossing` is for."""

from functools import lru_cache

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Load
from compiler.ir.graph import Call
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import product, typical
from compiler.ir.steps import Definition, all_steps
from compiler.ir.traverse import cost
from compiler.lower.algorithms.winograd import convolution_of
from compiler.lower.contraction import Contraction, contraction_of
from compiler.lower.factors import is_pad
from compiler.lower.op_patterns import OpPattern, factors, has_window, infer
from compiler.lower.work import bytes_of, flops
from compiler.placement import work_of
from compiler.target import Rates, Target

_TILE_SHARE_OF_PEAK = 0.85
_WINDOW_SHARE_OF_PEAK = 0.6  # Neighbouring windows share their loads, but fewer than a tile's rows do.
_VECTOR_SHARE_OF_PEAK = 0.25  # An instruction that is no multiply-add does one operation, and needs loads beside it.
# How much of a product's wait for memory its arithmetic does not hide. Weights are prefetched, and
# activations were written a moment ago.
_EXPOSED_WEIGHTS, _EXPOSED_ACTIVATIONS = 0.4, 0.5


def estimate(call: Call, target: Target) -> float:
    """A product is a kernel of its own. It reads all its weights, and what of its activations overflows the cache."""
    rates, (operations, inner) = Rates.of(target), _stages(call.definition, target)
    computing = operations / rates.flops_per_second
    if inner is None:
        return computing
    weights = bytes_of(x for x in call.reads if x in call.constants)
    overflow = max(work_of(call).bytes - weights + 2 * inner - target.attrs.l2_bytes, 0)
    waiting = (weights * _EXPOSED_WEIGHTS + overflow * _EXPOSED_ACTIVATIONS) / rates.bytes_per_second
    return max(computing + waiting, weights / rates.bytes_per_second)


def crossing(tensor: Buffer, target: Target) -> float:
    return bytes_of([tensor]) / Rates.of(target).bytes_per_second / 2


@lru_cache(maxsize=1024)
def _stages(definition: Definition, target: Target) -> tuple[float, int | None]:
    """Their operations and, if one is a product or a window, the bytes between them, such as a padded image."""
    stages = [step for step in all_steps(definition.steps) if isinstance(step, LoopFunction)]
    if any(map(_is_window, stages)):  # It tests for the border itself.
        stages = [stage for stage in stages if not is_pad(stage)]
    has_product = any(infer(stage) == OpPattern.OUT_FUSABLE for stage in stages)
    inner = bytes_of(y for stage in stages[:-1] for y in stage.outputs) if has_product else None
    return sum(_operations(stage, target) for stage in stages), inner


def _operations(stage: LoopFunction, target: Target) -> float:
    """As many as the core could have done at its peak in the same time."""
    compute, lanes = stage.compute, target.vector_bytes // DType.FLOAT32.bytes
    if compute is None:
        return flops(stage.body) * lanes / _VECTOR_SHARE_OF_PEAK
    if isinstance(compute.value, Load):
        return 0
    if (contraction := contraction_of(stage)) and (columns := _tile_columns(contraction)):
        padded = -(-columns // lanes) * lanes
        return 2 * compute.steps * padded / columns / _TILE_SHARE_OF_PEAK * _left_by_winograd(contraction, target)
    if _is_window(stage):
        return 2 * compute.steps / _WINDOW_SHARE_OF_PEAK
    return (cost(compute.value) + 1) * typical(product(compute.shape)) / _VECTOR_SHARE_OF_PEAK


def _is_window(stage: LoopFunction) -> bool:
    """Whether it is a pool, or a depthwise or grouped convolution: its reads move with each axis of the result."""
    compute = stage.compute
    if compute is None or not has_window(compute):
        return False
    operand, *_ = factors(compute) or [compute.value]
    return all(axis.extent == 1 or axis in operand.variables for axis in compute.axes)


def _left_by_winograd(contraction: Contraction, target: Target) -> float:
    """The share of the plain product's time. A convolution's weights are taken to be constant."""
    found, rates = convolution_of(contraction), Rates.of(target)
    return found.seconds(found.best_tile(rates), rates) / found.seconds(1, rates) if found else 1.0


def _tile_columns(contraction: Contraction) -> int:
    """How many results share an element of the first factor, or 0 if there is no register tile for them."""
    compute = contraction.compute
    if compute.output.dtype != DType.FLOAT32:
        return 0
    first, second = (factor.variables for factor in factors(compute) or ())
    shared = [axis for axis in compute.axes if axis in second and axis not in first]
    return max(typical(product(axis.extent for axis in shared)), 0) if shared else 0
