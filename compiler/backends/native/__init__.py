"""Our own code generator for CPUs. It takes every operator, since it needs only the operator's definition.

Its time is estimated from a call's stages before they are fused. Most stages end up inside a neighbour's kernel, so
they are charged for their instructions and not their tensors. `crossing` charges for the tensors at a region's edge."""

from functools import lru_cache

from compiler.ir.dtypes import DType
from compiler.ir.expr import HOST, Buffer, Load
from compiler.ir.graph import Call, Function
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import product, typical
from compiler.ir.steps import Definition, Program, stages
from compiler.ir.traverse import cost
from compiler.lower.algorithms.winograd import convolution_of
from compiler.lower.contraction import Contraction, contraction_of
from compiler.lower.fusion.factors import is_pad
from compiler.lower.op_patterns import OpPattern, factors, has_window, infer
from compiler.lower.work import bytes_of, flops
from compiler.placement import work_of
from compiler.placement.backend import EVERY_OP, Backend, Options
from compiler.schedule.kernels import lower_region
from compiler.target import Rates, Target

_TILE_SHARE_OF_PEAK = 0.85
_WINDOW_SHARE_OF_PEAK = 0.6  # Neighbouring windows share their loads, but fewer than a tile's rows do.
_VECTOR_SHARE_OF_PEAK = 0.25  # An instruction that is no multiply-add does one operation, and needs loads beside it.
_EXPOSED_WEIGHTS = 0.4  # Prefetching leaves this share of the time to load a product's weights unhidden.
_EXPOSED_ACTIVATIONS = 0.5  # This is the same share for activations, which were written a moment ago.


class Native(Backend):
    def estimate(self, call: Call, target: Target) -> float:
        """A product is a kernel of its own, which loads all its weights and the activations that overflow the cache."""
        rates, (operations, inner) = Rates.of(target), _operations_and_inner_bytes(call.definition, target)
        computing = operations / rates.flops_per_second
        if inner is None:
            return computing
        weights = bytes_of(x for x in call.reads if x in call.constants)
        overflow = max(work_of(call).bytes - weights + 2 * inner - target.attrs.l2_bytes, 0)
        waiting = (weights * _EXPOSED_WEIGHTS + overflow * _EXPOSED_ACTIVATIONS) / rates.bytes_per_second
        return max(computing + waiting, weights / rates.bytes_per_second)

    def crossing(self, tensor: Buffer, target: Target) -> float:
        return bytes_of([tensor]) / Rates.of(target).bytes_per_second / 2

    def compile(self, region: Function, options: Options) -> Program:
        halves = _widened_quickly(options.target)
        return lower_region(
            region, options.target, options.precision, HOST, options.allows_winograd, halves, options.choices
        )


NATIVE = Native("native")
NATIVE.supports(EVERY_OP)


def _widened_quickly(target: Target) -> list[DType]:
    """bfloat16 takes only a shift, and float16 needs an instruction of its own."""
    converts_float16 = "f16c" in target.attrs.features or target.attrs.arch == "aarch64"
    return [DType.BFLOAT16, *[DType.FLOAT16] * converts_float16]


@lru_cache(maxsize=1024)
def _operations_and_inner_bytes(definition: Definition, target: Target) -> tuple[float, int | None]:
    """The inner bytes pass between stages, as a padded image does. They are None without a product or a window."""
    own = stages(definition.steps)
    if any(map(_is_window, own)):  # A window's kernel tests for the border, and so needs no padded copy.
        own = [stage for stage in own if not is_pad(stage)]
    has_product = any(infer(stage) == OpPattern.OUT_FUSABLE for stage in own)
    inner = bytes_of(y for stage in own[:-1] for y in stage.outputs) if has_product else None
    return sum(_operations(stage, target) for stage in own), inner


def _operations(stage: LoopFunction, target: Target) -> float:
    """Returns the stage's time, as the number of operations that the core could do in that time at its peak."""
    compute, lanes = stage.compute, target.vector_bytes // DType.FLOAT32.bytes
    if compute is None:
        return flops(stage.body) * lanes / _VECTOR_SHARE_OF_PEAK
    if isinstance(compute.value, Load):
        return 0
    if (contraction := contraction_of(stage)) and (columns := _tile_columns(contraction)):
        padded = -(-columns // lanes) * lanes
        return 2 * compute.steps * padded / columns / _TILE_SHARE_OF_PEAK * _winograd_share(contraction, target)
    if _is_window(stage):
        return 2 * compute.steps / _WINDOW_SHARE_OF_PEAK
    return (cost(compute.value) + 1) * typical(product(compute.shape)) / _VECTOR_SHARE_OF_PEAK


def _is_window(stage: LoopFunction) -> bool:
    """Whether the stage is a pool, or a depthwise or grouped convolution, whose reads move with every result axis."""
    compute = stage.compute
    if compute is None or not has_window(compute):
        return False
    operand, *_ = factors(compute) or [compute.value]
    return all(axis.extent == 1 or axis in operand.variables for axis in compute.axes)


def _winograd_share(contraction: Contraction, target: Target) -> float:
    """Returns the share of the time that is left if Winograd's algorithm applies, assuming constant weights."""
    found, rates = convolution_of(contraction), Rates.of(target)
    return found.seconds(found.best_tile(rates), rates) / found.seconds(1, rates) if found else 1.0


def _tile_columns(contraction: Contraction) -> int:
    """Returns how many results share an element of the first factor, or 0 if there is no register tile for them."""
    compute = contraction.compute
    if compute.output.dtype != DType.FLOAT32:
        return 0
    first, second = (factor.variables for factor in factors(compute) or ())
    shared = [axis for axis in compute.axes if axis in second and axis not in first]
    return max(typical(product(axis.extent for axis in shared)), 0) if shared else 0
