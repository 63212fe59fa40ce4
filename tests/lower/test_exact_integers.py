"""The shortcuts that constant weights allow an integer product: the saturating instruction and Winograd's convolution.

The numpy evaluator gives the expected sums, since onnxruntime's own saturate on a CPU without VNNI.
"""

import numpy as np
import pytest

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, cast
from compiler.ir.traverse import find
from compiler.lower.algorithms.spills import Spills
from compiler.lower.contraction import contraction_of
from compiler.schedule.intrinsics import Mismatch, get, tensorize
from tests.support.configs import prefer
from tests.support.graphs import Graph
from tests.support.kernels import scheduled_as
from tests.support.lowering import stages_for
from tests.support.quantised import codes, weights
from tests.support.running import bundle, imported, interpret, loaded, placement_in


def assert_exact(graph, preset, monkeypatch, *more_cases):
    """Runs the graph's feeds and other cases, each also with every input at its highest. Returns the placement."""
    spec, cases = {"target": scheduled_as(preset, monkeypatch).describe()}, [graph.feeds, *more_cases]
    cases += [{name: np.full_like(x, np.iinfo(x.dtype).max) for name, x in feeds.items()} for feeds in cases]
    module = imported(graph.model(), **spec)
    with bundle(graph.model(), **spec) as out, loaded(out) as library:
        for feeds in cases:
            for got, (name, want) in zip(library.run(None, feeds), interpret(module, feeds).items(), strict=True):
                np.testing.assert_array_equal(got, want, err_msg=name)
        return placement_in(out)


def families(placement):
    return {name.split(".")[1] for kernel in placement.kernels for name in kernel.intrinsics}


def with_offenders(*shape):
    """Small weights, and here and there a run along the first axis that lies on either side of what 16 bits hold."""
    w, random = weights(*shape) // 4, np.random.default_rng(0)
    runs = [64, 64], [64, 65], [-64, -64], [-65, -64], [127, 127], [-128, -128], [127, -128], [127] * 8, [-128] * 8
    columns = w.reshape(shape[0], -1)
    for run in runs * 2:
        first = random.integers(shape[0] - 8) // 2 * 2
        columns[first : first + len(run), random.integers(columns.shape[1])] = run
    return w


def extreme(*shape):
    """Columns of 127, of -128, and of both at random."""
    w = np.where(codes(np.int8, *shape) < 0, -128, 127).astype(np.int8)
    w[..., 0], w[..., -1] = 127, -128
    return w


@pytest.mark.parametrize(("preset", "depth"), [("x86-64-v3", 2), ("x86-64-v3", 4), ("x86-64-v4", 4)])
def test_spills_keep_the_saturating_instruction_exact(preset, depth, monkeypatch):
    prefer(monkeypatch, "with spills", f"{depth} products")
    graph = Graph()
    graph.node("MatMulInteger", graph.input(codes(np.uint8, 13, 72), ["rows", 72]), with_offenders(72, 21))
    graph.node("MatMulInteger", graph.input(codes(np.int8, 2, 3, 40)), extreme(2, 40, 70), np.int8(-7))
    graph.node("MatMulInteger", graph.input(codes(np.uint8, 1, 75)), extreme(75, 5).view(np.uint8), None, np.uint8(9))
    image, filters = graph.input(codes(np.uint8, 1, 32, 5, 7)), with_offenders(16, 3, 2, 18).transpose(3, 0, 1, 2)
    graph.node("ConvInteger", image, filters, np.uint8(200), pads=[1, 0, 1, 1], strides=[2, 1], group=2)
    fewer = [graph.feeds | {"x0": graph.feeds["x0"][:rows]} for rows in (1, 2, 7)]
    placement = assert_exact(graph, preset, monkeypatch, *fewer)
    assert families(placement) == ({"pairs", "quads"} if depth == 4 else {"pairs"})


def test_a_product_of_few_columns_may_have_scattered_terms(monkeypatch):
    graph = Graph()
    transposed = graph.node("Transpose", graph.input(codes(np.uint8, 32, 9)), keep=False)
    graph.node("MatMulInteger", transposed, extreme(32, 2))
    graph.node("ConvInteger", graph.input(codes(np.uint8, 1, 8, 6, 6)), extreme(3, 8, 1, 1))
    assert_exact(graph, "x86-64-v3", monkeypatch)


def test_the_weights_decide_how_bytes_are_multiplied():
    def chosen(w, preset="x86-64-v3"):
        graph = Graph()
        graph.node("MatMulInteger", graph.input(codes(np.uint8, 9, 512)), w)
        c = contraction_of(stages_for(preset, graph.model())[-1])
        return type(c.b).__name__, c.a.value.dtype, bool(find(c.compute.value, Spills))

    assert chosen(weights(512, 64) // 2) == ("SafeQuads", DType.UINT8, False)
    assert chosen(with_offenders(512, 64)) == ("SafeQuads", DType.UINT8, True)
    assert chosen(np.full((512, 64), 64, np.int8)) == ("SafePairs", DType.UINT8, False)
    assert chosen(extreme(512, 64)) == chosen(weights(512, 64), "x86-64-v2") == ("Cast", DType.INT16, False)
    assert chosen(with_offenders(512, 64), "x86-64-v3-vnni") == ("Cast", DType.UINT8, False)


def test_a_saturating_tile_takes_no_weights_without_a_promise():
    a, b = Buffer("a", DType.UINT8, (2, 5, 4)), Buffer("b", DType.INT8, (5, 8, 4))
    c, nest = Buffer("c", DType.INT32, (2, 8)), Builder()
    with nest.loops("i", [5, 2, 8, 4]) as (k, i, j, g):
        nest.store(c[i, j], c[i, j] + cast(a[i, k, g], c.dtype) * cast(b[k, j, g], c.dtype))
    assert tensorize(nest.body, get("avxvnni.u8i8.2x8"))
    with pytest.raises(Mismatch, match="the loops compute"):
        tensorize(nest.body, get("avx2.pairs.2x8"))


def largest_filters(channels):
    return extreme(channels, 3, 3, 17).transpose(3, 0, 1, 2)


@pytest.mark.parametrize(("preset", "size"), [("x86-64-v2", 2), ("x86-64-v3", 4), ("x86-64-v4-vnni", 4)])
def test_winograd_is_exact_up_to_its_limits(preset, size, monkeypatch):
    """With 114 channels, a result reaches 99.8% of what 26 bits hold. The stripes have the signs of a row of B, and so
    make the transformed image as large as it can be."""
    prefer(monkeypatch, f"F({size}, 3)")
    graph, stripes = Graph(), np.resize([1, 1, -1, -1], 9)
    image = np.where(codes(np.int8, 1, 114, 9, 7) < 0, 0, 255).astype(np.uint8)
    image[0, ::2] = 255 * (np.outer(stripes, stripes[:7]) > 0)
    graph.node("ConvInteger", graph.input(image, [1, 114, "height", 7]), largest_filters(114), pads=[1, 1, 1, 0])
    line, zero = graph.input(codes(np.int8, 2, 32, 11)), graph.input(np.int8(-128))
    graph.node("ConvInteger", line, codes(np.int8, 40, 16, 3), zero, np.int8(127), pads=[2, 1], group=2)
    placement = assert_exact(graph, preset, monkeypatch, graph.feeds | {"x0": image[:, :, :1]})
    assert families(placement) == {"i16i16"}


def test_winograd_is_used_only_where_it_is_exact_and_pays():
    def algorithm(filters, zero=None, preset="x86-64-v3", side=32):
        graph = Graph()
        graph.node("ConvInteger", graph.input(codes(np.uint8, 1, filters.shape[1], side, side)), filters, None, zero)
        return next(filter(None, (x.algorithm for x in stages_for(preset, graph.model()))), None)

    fitting, too_many = (np.tile(largest_filters(channels), (8, 1, 1, 1)) for channels in (114, 116))
    assert algorithm(fitting) == "Winograd's F(4x4, 3x3)"
    assert algorithm(too_many, preset="x86-64-v2") == "Winograd's F(2x2, 3x3)"
    assert algorithm(fitting[:, :50], np.int8(101), "x86-64-v2") == "Winograd's F(2x2, 3x3)"
    assert algorithm(fitting, side=4) is None
    wide = weights(256, 256, 3, 3)
    assert algorithm(wide, preset="x86-64-v4-vnni") is algorithm(wide, preset="aarch64-dotprod") is None


@pytest.mark.parametrize("preset", ["x86-64-v2", "x86-64-v3", "x86-64-v4-vnni"])
def test_depthwise_products_of_the_largest_differences_are_exact(preset, monkeypatch):
    graph = Graph()
    for channels, dtype in (32, np.uint8), (19, np.int8), (3, np.uint8):
        x, filters = codes(dtype, 1, channels, 4, 6), extreme(3, 3, 1, channels).transpose(3, 2, 0, 1)
        zeros = (
            dtype(np.iinfo(dtype).max if channels == 32 else np.iinfo(dtype).min),
            np.int8(127 - 255 * (channels % 2)),
        )
        graph.node("ConvInteger", graph.input(x), filters, *zeros, group=channels, pads=[1] * 4)
    assert all("short_mul" in str(x.compute.value) for x in stages_for(preset, graph.model()) if x.compute.summed)
    assert_exact(graph, preset, monkeypatch)
