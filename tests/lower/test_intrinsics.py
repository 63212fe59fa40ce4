from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.evaluate import evaluate
from compiler.ir.expr import Apply, Buffer
from compiler.ir.loops import Compute, LoopFunction, statements
from compiler.ir.reductions import Reduce
from compiler.ir.steps import Definition
from compiler.schedule.cpu.contraction import writer
from compiler.schedule.intrinsics import Mismatch, TensorIntrin, available, get, register, tensorize
from compiler.schedule.intrinsics.registry import REGISTRY
from compiler.schedule.intrinsics.tiles import DEPTH
from compiler.target import PRESETS, resolve_device
from tests.support.kernels import callables, runnable
from tests.support.networks import classifier
from tests.support.running import assert_right

PRESET_OF_KEY = {key: name for name, target in reversed(PRESETS.items()) for key in target.keys}
DEVICE_KEYS = {"gpu", "sm_80"}
TILE = "cpu.f32.2x8"


def small_numbers(function, dims):
    """Whole ones, so that every order of summing gives the same."""
    random = np.random.default_rng(0)
    shapes = {x: [sizes.value_at(extent, dims) for extent in x.shape] for x in function.params}

    def stored(numbers, dtype):
        return numbers.astype(ml_dtypes.bfloat16).view(np.uint16) if dtype == np.uint16 else numbers.astype(dtype)

    return {x: stored(random.integers(-9, 9, shape), x.dtype.numpy) for x, shape in shapes.items()}


def interpreted(function, arrays, dims):
    definition = Definition(function.params, function.outputs, (function,))
    return evaluate(definition, arrays, dims)[0]


def as_one_stage(description):
    """The nest as a single `Compute`, which the evaluator gives to numpy whole. Its loops would take it minutes."""
    *loops, store = statements(description.body)
    match store.value:
        case Apply("add", (store.target, term) | (term, store.target)):
            kept = tuple(axis for axis in store.target.indices if isinstance(axis, sizes.Axis))
            total = Reduce("add", tuple(loop.axis for loop in loops if loop.axis not in kept), term)
            result = replace(store.target.buffer, name="result")
            return description.computing(Compute(result[store.target.indices], kept, store.target + total))
    raise AssertionError(f"{store.value} does not add to {store.target}")


@pytest.mark.parametrize("key", sorted({intrin.key for intrin in REGISTRY.values()} - DEVICE_KEYS - {"triton"}))
def test_each_implementation_computes_its_description(key):
    """Those of devices are run in tests/devices."""
    intrins, dims = {name: get(name) for name, entry in REGISTRY.items() if entry.key == key}, {DEPTH: 3}
    calls = callables([intrin.implementation for intrin in intrins.values()], runnable(PRESET_OF_KEY[key]), dims)
    for (name, intrin), call in zip(intrins.items(), calls, strict=True):
        assert intrin.key == key
        arrays = small_numbers(intrin.description, dims)
        stage = as_one_stage(intrin.description)
        (want,) = evaluate(Definition(stage.inputs, stage.outputs, (stage,)), arrays, dims)
        call(arrays)
        np.testing.assert_array_equal(arrays[intrin.description.outputs[0]], want, name)


def test_a_target_gets_the_intrinsics_of_its_keys():
    assert {intrin.key for intrin in available(PRESETS["x86-64-v3"]).values()} == {"avx2", "cpu"}
    assert all(DEVICE_KEYS.isdisjoint(target.keys) for target in PRESETS.values())


@pytest.mark.parametrize(
    ("device", "keys"),
    [
        ({"kind": "opencl"}, {"gpu"}),
        ({"kind": "cuda", "arch": "sm_75"}, {"gpu"}),
        ({"kind": "cuda", "arch": "sm_90"}, DEVICE_KEYS),
    ],
)
def test_a_device_gets_none_of_the_cpus_intrinsics(device, keys):
    assert {intrin.key for intrin in available(resolve_device(device)).values()} == keys


def test_a_name_is_registered_once_unless_overridden(monkeypatch):
    monkeypatch.setitem(REGISTRY, TILE, get(TILE))
    other = replace(get(TILE), cycles=99)
    with pytest.raises(ValueError, match="registered already"):
        register(TILE, other)
    register(TILE, other, override=True)
    assert get(TILE) is other
    with pytest.raises(LookupError, match="Did you mean"):
        get("cpu.f32.2x9")


P, Q = Buffer("p", DType.FLOAT32, (9, 6, 8)), Buffer("q", DType.FLOAT32, (3, 5, 16))
R = Buffer("r", DType.FLOAT32, (2, 8))


def nest(value, rows=2):
    b = Builder()
    with b.loop("y", 3) as y, b.loop("x", 5) as x, b.loop("m", rows) as m, b.loop("n", 8) as n:
        b.store(R[m, n], value(y, x, m, n))
    return b.body


def test_a_nest_matches_up_to_names_operand_order_and_strides():
    loops = nest(lambda y, x, m, n: Q[y, x, n + 8] * P[m * m * 4 + y, x, 1] + R[m, n])
    plain, fast = LoopFunction("plain", (R,), loops), LoopFunction("fast", (R,), tensorize(loops, get(TILE)))
    arrays = small_numbers(plain, {})
    want = interpreted(plain, arrays, {})
    callables([fast], runnable("x86-64-v2"), {})[0](arrays)
    np.testing.assert_array_equal(arrays[R], want)


@pytest.mark.parametrize(
    ("loops", "reason"),
    [
        (nest(lambda y, x, m, n: R[m, n] + P[m, x, y] * Q[y, x, n], rows=1), r"the tile has the extents \[8\]"),
        (nest(lambda y, x, m, n: R[m, n] - P[m, x, y] * Q[y, x, n]), "the loops compute"),
        (nest(lambda y, x, m, n: R[m, n] + P[m, x, y] * Q[y, x, 2 * n]), "is not contiguous along n"),
        (nest(lambda y, x, m, n: R[m, n] + P[m, x, n] * Q[y, x, n]), "moves with the loop over n"),
        (nest(lambda y, x, m, n: R[m, n] + R[m, x] * Q[y, x, n]), "reads what the loops write"),
        (nest(lambda y, x, m, n: R[m, n]) * 2, "not one nest around one store"),
    ],
)
def test_tensorize_declines_with_a_reason(loops, reason):
    with pytest.raises(Mismatch, match=reason):
        tensorize(loops, get(TILE))


def test_declined_loops_stay_and_the_report_says_why(no_intrinsics, monkeypatch, recording):
    a, b, c = Buffer("a", DType.FLOAT32, (2, DEPTH)), Buffer("b", DType.FLOAT32, (DEPTH, 8)), R
    loops = Builder()
    with loops.loop("k", DEPTH) as k, loops.loop("i", 2) as i, loops.loop("j", 8) as j:
        loops.store(c[i, j], c[i, j] - a[i, k] * b[k, j])
    subtracting = LoopFunction("tile", (c,), loops.body)
    monkeypatch.setitem(REGISTRY, "subtracting", TensorIntrin(subtracting, subtracting, "cpu", 1))
    model, spec, cases = classifier()
    mismatches = []

    def watched(*arguments):
        with pytest.raises(Mismatch, match="the loops compute") as raised:
            tensorize(*arguments)
        mismatches.append(raised.value)
        raise raised.value

    monkeypatch.setattr(writer, "tensorize", watched)
    product = assert_right(model, *cases, **spec).kernels[0]
    assert recording.kernels[product.name].facts.config.tile.intrinsics[2] == "subtracting"
    assert product.intrinsics == []
    assert str(mismatches[0]) in product.schedule
