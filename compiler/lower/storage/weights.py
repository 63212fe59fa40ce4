"""Passes that make the weights smaller without changing a value. They take fused stages, with flat buffers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType, convert
from compiler.ir.evaluate import evaluate_at
from compiler.ir.expr import TRUE, Buffer, Expr, Guard, Load, cast
from compiler.ir.guards import inside
from compiler.ir.loops import Compute, LoopFunction, statements
from compiler.ir.offsets import unflatten
from compiler.ir.sizes import Axis, Size, Var, least_at
from compiler.ir.steps import Steps, map_stages, stages
from compiler.ir.traverse import on_loads, substitute
from compiler.lower.constants import Constants
from compiler.lower.contraction import analyse
from compiler.lower.op_patterns import OpPattern, pattern_of

_FEW_ROWS = 16
_FEWEST_BYTES = 1 << 14  # A smaller weight is not worth the trouble.
_CHUNK = 1 << 18

_Reader = Callable[[Size], Expr]
"""Gives a weight's element at a row-major offset."""


def merge_views(steps: Steps, constants: Constants) -> Steps:
    """Makes one constant of those that are the same memory in other shapes or orders, as a folded Transpose is."""
    by_memory: dict[object, dict[str, Array]] = defaultdict(dict)
    for weight in (x for x in _readers(steps, constants) if not constants.derivation(x)):
        if _in_memory_order(data := constants.value(weight)).flags.c_contiguous:
            by_memory[data.ctypes.data, data.dtype, data.size][weight.name] = data

    def reader(whole: Buffer, view: Array) -> _Reader:
        strides = [stride // view.itemsize for stride in view.strides]
        return lambda at: whole[sizes.recombine(sizes.total(i * x for i, x in zip(unflatten(at, view.shape), strides)))]

    merged: dict[str, _Reader] = {}
    for views in (each for each in by_memory.values() if len(each) > 1):
        name, first = next(iter(views.items()))
        whole = constants.given(f"{name}~whole", _in_memory_order(first).reshape(-1))
        merged |= {name: reader(whole, view) for name, view in views.items()}
    return _reading(steps, merged)


def narrow_exact_weights(steps: Steps, constants: Constants, halves: Sequence[DType]) -> Steps:
    """Stores a product's float32 weight as one of the `halves`, if that holds every element exactly. Most language
    models are trained in 16 bits and only exported in 32.

    A product of few rows waits for its weights, and so runs up to twice as fast. One that always has many rows would
    only have to widen them."""

    def reader(weight: Buffer, half: DType) -> _Reader:
        narrow, i = Buffer(f"{weight.name}~{half}", half, weight.shape), Axis("i", weight.size)
        constants.derive(LoopFunction("narrow", (narrow,), (Compute(narrow[i], (i,), cast(weight[i], half)),)))
        return lambda at: cast(narrow[at], weight.dtype)

    narrowed = {}
    for weight, readers in _readers(steps, constants).items() if halves else ():
        if weight.dtype == DType.FLOAT32 and not constants.derivation(weight) and any(map(_may_have_few_rows, readers)):
            data = _in_memory_order(constants.value(weight)).reshape(-1)
            if half := next((each for each in halves if _is_exact(data, each)), None):
                narrowed[weight.name] = reader(weight, half)
    return _reading(steps, narrowed)


def read_packed_copies(
    steps: Steps, constants: Constants, packings: Callable[[LoopFunction], Iterable[Compute]]
) -> Steps:
    """Where a product packs a weight that other stages only pick from, as with a tied embedding, those read the packed
    copy too. `packings` gives the weights that a stage's schedule packs."""
    packed = {}
    for weight, readers in _readers(steps, constants).items():
        products = [stage for stage in readers if not _only_picks(stage)] if any(map(_only_picks, readers)) else []
        copies = (_unpacking(packing, weight) for stage in products for packing in packings(stage))
        if reader := next(filter(None, copies), None):
            packed[weight.name] = reader
    return _reading(steps, packed, _only_picks)


def _readers(steps: Steps, constants: Constants) -> dict[Buffer, list[LoopFunction]]:
    """The stages that read each large weight."""
    readers = defaultdict(list)
    for stage in stages(steps):
        for weight in (x for x in stage.inputs if x in constants and x.type.max_bytes >= _FEWEST_BYTES):
            readers[weight].append(stage)
    return readers


def _may_have_few_rows(stage: LoopFunction) -> bool:
    """Whether the stage has a product whose rows are few at the smallest sizes that are not empty."""
    computes = (x for x in statements(stage.body) if isinstance(x, Compute) and not _only_picks(stage))
    smallest: dict[Var, int] = {dim: max(dim.low, 1) for dim in stage.dims}
    return any(least_at(found.m, smallest) <= _FEW_ROWS for found in map(analyse, computes) if found)


def _only_picks(stage: LoopFunction) -> bool:
    """Whether the stage is no product, and so can afford to read a weight that lies scattered."""
    return pattern_of(stage) != OpPattern.OUT_FUSABLE


def _reading(
    steps: Steps, weights: Mapping[str, _Reader], applies: Callable[[LoopFunction], bool] = lambda stage: True
) -> Steps:
    rewriter = on_loads(lambda x: weights[x.buffer.name](x.offset) if x.buffer.name in weights else x)

    def changed(stage: LoopFunction) -> LoopFunction:
        return stage.rewritten(rewriter) if applies(stage) and any(x.name in weights for x in stage.inputs) else stage

    return map_stages(steps, changed) if weights else steps


def _in_memory_order(data: Array) -> Array:
    return data.transpose(sorted(range(data.ndim), key=lambda axis: -data.strides[axis]))


def _is_exact(data: Array, half: DType) -> bool:
    chunks = (data[start : start + _CHUNK] for start in range(0, data.size, _CHUNK))
    return all(np.array_equal(convert(convert(chunk, half), DType.FLOAT32), chunk) for chunk in chunks)


def _unpacking(packing: Compute, weight: Buffer) -> _Reader | None:
    """Inverts a packing that copies the whole weight. The packed axes are the digits of an offset in a mixed radix."""
    value = packing.value
    is_filled, load = (value.condition, value.then) if isinstance(value, Guard) else (TRUE, value)
    if not (isinstance(load, Load) and load.buffer is weight):
        return None
    strides = {x: step for x in packing.axes if isinstance(step := sizes.stride(load.offset, x), int) and step > 0}
    if min(strides.values(), default=0) != 1 or load.offset != sizes.total(x * step for x, step in strides.items()):
        return None

    def digits(offset: Size) -> dict[Var, Size]:
        found: dict[Var, Size] = dict.fromkeys(packing.axes, 0)
        for axis in sorted(strides, key=lambda axis: -strides[axis]):
            found[axis], offset = offset // strides[axis], offset % strides[axis]
        return found

    # A product may use only a part of the weight, and the digits of the other offsets then lead nowhere.
    anywhere, size = Axis("offset", weight.size), sizes.largest(weight.size)
    is_held = substitute(is_filled, digits(anywhere)) & inside(
        [digits(anywhere)[x] for x in packing.axes], packing.shape
    )
    chunks = (np.arange(start, min(start + _CHUNK, size)) for start in range(0, size, _CHUNK))
    if is_held is not TRUE and not all(evaluate_at(is_held, {anywhere: chunk}).all() for chunk in chunks):
        return None
    flat = Buffer(packing.output.name, weight.dtype, (packing.output.size,))
    return lambda offset: flat[sizes.substitute(packing.target.offset, digits(offset))]
