"""A kernel means the same in OpenCL C and CUDA C++ as in C."""

import re
from dataclasses import replace

import numpy as np
import pytest

from compiler.codegen.device import print_device_kernel
from compiler.codegen.dialects import DIALECTS
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, cast, maximum, trusted_index
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim
from compiler.ir.tensor import declare, procedure
from compiler.ops import OPERATORS
from compiler.schedule.gpu.plain import ThreadPerTask
from compiler.schedule.kernels import schedule
from compiler.target.devices import resolve_device
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal, parse
from tests.support.on_devices import checked
from tests.support.running import bundle, compiled, oracle

FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -1.5, 2.5, 1e-40, 255.9, -129.0, 2.0**31, -(2.0**63), 2.0**63, 1e30]
OPENCL = resolve_device({"kind": "opencl"})


def value_range(dtype):
    if np.dtype(dtype).kind == "f":
        with np.errstate(over="ignore"):
            return np.array(FLOATS, dtype)
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, info.max, info.max // 2 + 1, 1, 3, 7, info.bits, -(info.min < 0)], dtype)


def assert_as_on_the_cpu(graph, device):
    """To the bit, except that any NaN is as good as another."""
    with compiled(graph.model()) as cpu, compiled(graph.model(), **device) as other:
        runs = zip(graph.model().graph.output, other.run(None, graph.feeds), cpu.run(None, graph.feeds), strict=True)
    for output, got, want in runs:
        np.testing.assert_array_equal(got, want, err_msg=output.name, strict=True)
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0])), output.name


def stacked(graph, names):
    """One output of all the values, and so one kernel."""
    return graph.node("Concat", *names, axis=0)


def test_integers_wrap_divide_and_shift_as_on_the_cpu(device):
    graph = Graph()
    for dtype in np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64:
        values = value_range(dtype)
        a, b = graph.input(values[:, None]), graph.input(np.where(values == 0, 2, values)[None, :])
        nodes = [(op, {}) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max")] + [("Mod", {"fmod": 1})]
        nodes += [("BitShift", {"direction": way}) for way in ("LEFT", "RIGHT") if values.min() == 0]
        results = [graph.node(op, a, b, keep=False, **attributes) for op, attributes in nodes]
        grown = graph.node(
            "Greater", graph.node("Add", results[0], np.ones((), dtype), keep=False), results[0], keep=False
        )
        results += [graph.node("Where", grown, np.ones((), dtype), np.array(values.min()), keep=False)]
        results += [graph.node(op, results[2], keep=False) for op in ("Abs", "Neg") if values.min() < 0]
        stacked(graph, results)
    assert_as_on_the_cpu(graph, device)


def test_casts_are_those_of_the_cpu(device):
    graph = Graph()
    sources = [
        graph.input(value_range(dtype)) for dtype in (np.float16, np.float32, np.float64, np.int64, np.uint64, np.int8)
    ]
    for dtype in (each for each in DType if each.numpy.isbuiltin == 1):  # test_narrow_floats.py has the others.
        stacked(graph, [graph.node("Cast", x, to=dtype.code, keep=False) for x in sources])
    assert_as_on_the_cpu(graph, device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_round_and_carry_nan_as_on_the_cpu(device, dtype):
    graph = Graph()
    values = np.concatenate([value_range(dtype), np.arange(1, 50, dtype=dtype) / dtype(10)])
    a, b = graph.input(values[:, None]), graph.input(values[None, :])
    results = [graph.node(op, a, b, keep=False) for op in ("Div", "Max", "Min")]
    results += [graph.node("Mod", a, b, fmod=1, keep=False)]
    results += [graph.node(op, results[0], keep=False) for op in ("Floor", "Ceil", "Round", "Sqrt", "Abs", "Relu")]
    results += [graph.node("Min", results[0], np.array(x, dtype), keep=False) for x in (np.nan, np.inf, -np.inf, 1e-40)]
    stacked(graph, results)
    assert_as_on_the_cpu(graph, device)


def test_whole_powers_are_exact(device):
    graph = Graph()
    for dtype in np.int64, np.float32:
        graph.node("Pow", graph.input(np.arange(-9, 10, dtype=dtype)[:, None]), graph.input(np.arange(6, dtype="f")))
    assert_as_on_the_cpu(graph, device)


def test_float16_converts_exactly_both_ways(device):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (finite[1:] + finite[:-1]) / 2
    graph = Graph()
    graph.node("Cast", graph.input(halves), to=DType.FLOAT32.code)
    singles = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.float32([65519.9, 65520])])
    graph.node("Cast", graph.input(singles), to=DType.FLOAT16.code)
    assert_as_on_the_cpu(graph, device)


def test_an_index_beyond_32_bits_is_right(device):
    graph = Graph()
    x = graph.input(np.arange(7, dtype=np.int8))
    flat = graph.node("Reshape", graph.node("Expand", x, ints(1 << 30, 7), keep=False), ints(-1), keep=False)
    graph.node("Slice", flat, ints(5), ints(1 << 62), ints(0), ints(100_000_001))
    with compiled(graph.model(), **device) as library:
        (got,) = library.run(None, graph.feeds)
    np.testing.assert_array_equal(got, np.arange(5, 7 << 30, 100_000_001) % 7)


def test_names_from_a_model_stay_text(device):
    names = ["__kernel", "threadIdx.x", "*/ #error\n", 'f64 "\\']
    model = parse("(float[a, b] x, int64[c] at) => (y) { t = Gather(x, at)  y = Softmax(t) }")
    graph = model.graph
    renamed = dict(zip(["x", "at", "t", "y"], names))
    for node, name in zip(graph.node, names[2:]):
        node.name, node.input[:], node.output[:] = name, map(renamed.get, node.input), map(renamed.get, node.output)
    for value in *graph.input, *graph.output:
        value.name = renamed[value.name]
    dims = dict(zip("abc", ["x f64", "X-f64", "*/ least_i32("]))
    for dim in (dim for x in graph.input for dim in x.type.tensor_type.shape.dim):
        dim.dim_param = dims[dim.dim_param]
    feeds = dict(zip(names, (normal(5, 40), ints(4, 0))))
    spec = {"dims": {name: {"min": 1, "max": 50} for name in dims.values()}, **device}
    with compiled(model, **spec) as library:
        np.testing.assert_allclose(library.run(None, feeds)[0], *oracle(model, feeds).values(), rtol=1e-5)


def test_float64_is_mentioned_only_where_it_is_used(opencl):
    def source(dtype):
        graph = Graph()
        x = graph.input(normal(3, 40, dtype=dtype))
        graph.node("Cast", graph.node("Softmax", graph.node("Log", x)), to=DType.UINT64.code)
        with bundle(graph.model(), **opencl) as out:
            return re.sub(r"/\*.*?\*/", "", (out / "src/devices/gpu.cl").read_text(), flags=re.S)

    unsuffixed = r"(?<![\w.])(\d+\.\d*(e[-+]?\d+)?|0x[\d.a-f]+p[-+]?\d+)(?![\w.])"
    assert not re.search(f"fp64|f64|double\\b|{unsuffixed}", source(np.float32))
    assert "cl_khr_fp64 : enable" in source(np.float64)


def printed(outputs, b):
    stage = LoopFunction("loops", outputs, b.body)
    return print_device_kernel(schedule(stage, OPENCL).kernel, "k0_loops", "opencl")


@pytest.mark.parametrize(("most", "width"), [(46_340, "i32"), (46_341, "i64")])
def test_indices_have_32_bits_where_the_bounds_prove_that_they_fit(most, width):
    n, b = Dim("n", 1, most, 8), Builder()
    x, y = Buffer("x", DType.INT8, (n, n)), Buffer("y", DType.INT8, (n,))
    with b.tasks("i", [n]) as (i,):
        b.store(y[i], x[i, i])
    kernel = printed((y,), b)
    assert f"{width} n_n, {width} task, {width} thread" in kernel.text
    assert kernel.dims == (n,)


def test_only_loops_over_private_arrays_are_unrolled():
    y, b = Buffer("y", DType.FLOAT32, (8,)), Builder()
    held = b.allocate("held", DType.FLOAT32, [8])
    with b.loop("outer", 3) as outer, b.loop("inner", 8) as inner:
        b.store(held[b.let("back", 7 - inner, 8)], outer)
    b.store(y[0], held[0])
    assert re.findall(r"#pragma unroll\s+for \(i32 (\w+)", printed((y,), b).text) == ["inner"]


def test_a_thread_that_trusts_data_does_not_start_after_a_fault():
    at, y = Buffer("at", DType.INT64, (1,)), Buffer("y", DType.FLOAT32, (8,))
    trusting, plain = Builder(), Builder()
    trusting.store(y[trusted_index(at[0], 8)], 1)
    plain.store(y[0], cast(at[0], y.dtype))
    assert "if (*fault) return;" in printed((y,), trusting).text
    assert "fault" not in printed((y,), plain).text


def test_a_variable_may_be_named_after_any_word_of_the_languages(device, monkeypatch):
    words = "kernel global local half uchar float4 barrier step min class new this template and dim3 arena site thread"

    def define(x):
        y = declare(x.dtype, x.shape)
        with procedure(y) as b, b.tasks("worker", x.shape) as i:
            value = x[i]
            for word in [*words.split(), *sorted(DIALECTS["opencl"].reserved | DIALECTS["cuda"].reserved)]:
                value = b.local(word, maximum(value, 0))
            b.store(y[i], value)
        return y

    monkeypatch.setitem(OPERATORS, "Relu", replace(OPERATORS["Relu"], define=define))
    graph = Graph()
    y = graph.node("Relu", graph.input(normal(70)))
    assert checked(graph, device)[y][0] == ThreadPerTask()
