"""The schedule of products. Most operands are small whole numbers, whose sums are exact in any order and precision."""

import re

import numpy as np
import pytest

from compiler.backends.cuda import nvrtc
from compiler.bundle.load import load_model
from compiler.ir.dtypes import DType
from compiler.ir.expr import Scope
from compiler.schedule import choice
from compiler.schedule.gpu.contraction.config import BlockTiling
from compiler.schedule.intrinsics.registry import REGISTRY
from compiler.schedule.intrinsics.tiles import thread_tile, vector_tile
from compiler.verify.compare import Limits
from tests.support.configs import recorded
from tests.support.graphs import Graph, normal
from tests.support.on_devices import having, limited
from tests.support.ranges import cases_at
from tests.support.running import assert_right, bundle

EXACT = Limits(rtol=0, atol=0)


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def is_tiled(launch):
    return isinstance(launch.facts.config, BlockTiling)


def products_in(recording):
    """The launch of each node that has a tiled product. Every kernel must be the device's."""
    assert {launch.device for own in recording.launches.values() for launch in own} == {"gpu"}
    return {node: launch for node, own in recording.launches.items() for launch in own if is_tiled(launch)}


def checked(graph, spec, limits=EXACT):
    with recorded() as recording:
        assert_right(graph.model(), graph.feeds, limits=limits, **spec)
    return recording


def checked_at(graph, sizes, spec):
    cases, dims = cases_at(graph, sizes)
    with recorded() as recording:
        assert_right(graph.model(), *cases, limits=EXACT, dims=dims, **spec)
    return recording


def outputs(graph, spec, runs=1):
    with recorded() as recording, bundle(graph.model(), **spec) as out, load_model(out) as library:
        return [library.run(None, graph.feeds) for _ in range(runs)], recording


def test_odd_shapes_transposes_and_batches(device):
    graph = Graph()
    x = graph.input
    tiled = [
        graph.node("MatMul", x(whole(37, 131)), whole(131, 45)),
        graph.node("MatMul", x(whole(9, 2)), x(whole(2, 11))),
        graph.node("Gemm", x(whole(36, 20)), x(whole(28, 36)), transA=1, transB=1),
        graph.node("MatMul", x(whole(2, 1, 9, 40)), x(whole(3, 40, 12))),
        graph.node("MatMul", whole(3, 10, 33), x(whole(33, 13))),
        graph.node("Einsum", x(whole(2, 9, 3, 8)), x(whole(2, 10, 3, 8)), equation="bihd,bjhd->bhij"),
        graph.node("MatMul", x(whole(3, 700)), x(whole(700))),
        graph.node("MatMul", x(whole(10, 512)), whole(512)),
    ]
    by_vector = graph.node("MatMul", x(whole(1500)), whole(1500, 21))
    tiny = graph.node("MatMul", x(whole(50, 3, 3)), x(whole(50, 3, 2)))
    graph.node("MatMul", x(whole(9, 0)), whole(0, 12))
    recording = checked(graph, device)
    products = products_in(recording)
    assert set(products) == {*tiled, by_vector}
    assert all(product.facts.intrinsics[0].startswith("gpu.f32.") for product in products.values())
    assert products[by_vector].facts.config.tiling.splits > 1
    assert any(x.name.startswith("packed") and x.scope == Scope.WEIGHTS for x in products[by_vector].kernel.params)
    assert "too thin and shallow" in recording.declined[tiny][0]


def test_convolutions(device):
    graph = Graph()
    x = graph.input(whole(2, 8, 9, 7))
    first = graph.node("Conv", x, whole(16, 8, 3, 3), whole(16), pads=[1, 2, 0, 1], keep=False)
    tiled = [
        first,
        graph.node("Conv", first, whole(9, 16, 3, 2), pads=[1] * 4, strides=[2, 1], dilations=[1, 2]),
        graph.node("Conv", x, whole(10, 4, 3, 3), group=2),
        graph.node("Conv", x, graph.input(whole(18, 4, 3, 3)), group=2, pads=[1] * 4),
        graph.node("Conv", graph.input(whole(1, 3, 4, 5, 4)), whole(8, 3, 2, 3, 2), auto_pad="SAME_UPPER"),
        graph.node("ConvTranspose", x, whole(8, 3, 3, 3), strides=[2, 2]),
    ]
    depthwise = graph.node("Conv", x, whole(8, 1, 3, 3), group=8, pads=[1] * 4)
    recording = checked(graph, device)
    assert set(products_in(recording)) == set(tiled)
    assert len(recording.launches[first]) == 1, "the padding is no kernel of its own"
    assert "no factor is shared" in recording.declined[depthwise][0]


def test_ranged_sizes_from_zero(device):
    graph = Graph()
    a = graph.input(whole(5, 7, 11), ["b", "m", "k"])
    products = {
        graph.node("MatMul", a, graph.input(whole(13, 3), ["k", "n"])),
        graph.node("MatMul", graph.input(whole(7, 40), ["m", 40]), whole(40, 24)),
        graph.node("MatMul", graph.input(whole(9, 11), [9, "k"]), graph.input(whole(11, 16), ["k", 16])),
    }
    sizes = {"b": [2, 1, 2, 0, 1, 1], "m": [70, 1, 0, 3, 17, 9], "k": [150, 1, 5, 3, 0, 64], "n": [33, 1, 4, 2, 8, 0]}
    assert set(products_in(checked_at(graph, sizes, device))) == products


def test_a_convolution_of_ranged_images(device):
    graph = Graph()
    x = graph.node("Conv", graph.input(whole(2, 4, 9, 11), ["n", 4, "h", "w"]), whole(8, 4, 2, 2), keep=False)
    graph.node("Conv", x, whole(12, 8, 3, 3), pads=[1] * 4, strides=[2, 2])
    sizes = {"n": [2, 1, 1], "h": [14, 2, 7], "w": [9, 2, 12]}
    assert len(products_in(checked_at(graph, sizes, device))) == 2


def test_an_epilogue_joins_the_product_and_runs_agree(device):
    graph = Graph()
    product = graph.node("Gemm", graph.input(normal(19, 300)), normal(300, 35), normal(35), alpha=0.1, keep=False)
    last = graph.node("Add", graph.node("Gelu", product, keep=False), graph.input(normal(19, 35)))
    products = products_in(checked(graph, device, Limits(rtol=1e-5, atol=1e-5)))
    assert products[product] is products[last] and products[last].facts.config.tiling.splits > 1
    (first, second), _ = outputs(graph, device, runs=2)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nan_and_infinity_reach_only_their_own_sums(device, dtype):
    a, b = np.abs(whole(11, 36, dtype=dtype)) + 1, np.abs(whole(36, 13, dtype=dtype)) + 1
    a[1, 0], a[4, -1], a[-1, -1], b[0, 2], b[-1, -1] = np.inf, np.nan, -np.inf, np.nan, np.inf
    graph = Graph()
    graph.node("MatMul", graph.input(a), b)
    graph.node("MatMul", graph.input(a[:, 1:].copy()), graph.input(b[1:]))
    assert len(products_in(checked(graph, device))) == 2


def test_other_types(device):
    graph = Graph()
    plain = [
        graph.node("MatMul", graph.input(normal(17, 50, dtype=np.float64)), normal(50, 12, dtype=np.float64)),
        graph.node("MatMul", graph.input(whole(9, 34, dtype=np.int64) << 40), whole(34, 10, dtype=np.int64)),
        graph.node(
            "MatMulInteger", graph.input(whole(9, 37, dtype=np.uint8)), whole(37, 14, dtype=np.uint8), *np.uint8([3, 2])
        ),
        graph.node(
            "ConvInteger",
            graph.input(whole(1, 5, 6, 6, dtype=np.uint8)),
            whole(9, 5, 3, 3, dtype=np.uint8),
            np.uint8(7),
            pads=[1] * 4,
        ),
    ]
    products = products_in(checked(graph, device, Limits(rtol=1e-13, atol=1e-13)))
    assert set(products) == set(plain)
    assert all(not each.facts.intrinsics and not each.facts.config.tiling.tile.intrinsic for each in products.values())


def test_packed_weights_are_dequantised_as_they_are_fetched(device):
    blocks = whole(520 * 16, 18, dtype=np.uint8)
    blocks[:, :2] = np.float16([0.5]).view(np.uint8)
    graph = Graph(29)
    weights = graph.node("DequantizePacked", blocks.ravel(), format="gguf:q4_0", shape=[520, 512], keep=False)
    product = graph.node("Gemm", graph.input(whole(3, 512)), weights, transB=1)
    recording = checked(graph, device)
    assert recording.launches[weights] == [products_in(recording)[product]]


def test_float16_needs_no_widened_copy(device):
    graph, half = Graph(), np.float16
    x = graph.node("Conv", graph.input(whole(1, 3, 6, 7, dtype=half)), whole(16, 3, 1, 1, dtype=half), keep=False)
    nodes = [
        graph.node("MatMul", graph.input(whole(20, 72, dtype=half)), graph.input(whole(72, 24, dtype=half))),
        graph.node("Gemm", graph.input(whole(21, 35, dtype=half)), whole(19, 35, dtype=half), transB=1),
        x,
    ]
    rounded = graph.node("Cast", graph.node("Cast", x, to=1, keep=False), to=10, keep=False)
    padded = graph.node("Conv", rounded, np.sign(whole(8, 16, 3, 3, dtype=half)), pads=[1] * 4)
    recording = checked(graph, device)
    family = "sm_80.f16." if device["devices"]["gpu"]["kind"] == "cuda" else "gpu.f32."
    products = products_in(recording)
    assert all(products[node].facts.intrinsics[0].startswith(family) for node in (*nodes, padded))
    assert all(len(recording.launches[node]) == 1 for node in nodes[:2])
    assert all(product.kernel.rounds_to is None for product in products.values())


def to_nearest(x, bits):
    """With so many bits after the point. Random values have no ties."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(fraction * 2 ** (bits + 1)), exponent - bits - 1)


@pytest.mark.parametrize(
    ("precision", "family", "bits"),
    [("float32", "gpu.f32", 23), ("tf32", "sm_80.tf32", 10), ("bfloat16", "sm_80.bf16", 7)],
)
def test_each_precision_rounds_the_operands_to_nearest(cuda, precision, family, bits):
    a, b = normal(20, 48), normal(48, 24)
    graph = Graph()
    single = graph.node("MatMul", graph.input(a), b)
    double = graph.node("MatMul", graph.input(a.astype(np.float64)), b.astype(np.float64))
    ((rounded, exact),), recording = outputs(graph, {**cuda, "precision": precision})
    np.testing.assert_allclose(rounded, to_nearest(a, bits) @ to_nearest(b, bits), rtol=0, atol=3e-5)
    np.testing.assert_allclose(exact, to_nearest(a, 23) @ to_nearest(b, 23), rtol=0, atol=1e-12)
    products = products_in(recording)
    assert products[single].facts.intrinsics[0].startswith(family)
    assert products[single].kernel.rounds_to == (None if precision == "float32" else precision)
    assert products[double].kernel.rounds_to is None


def test_a_device_without_tensor_cores_has_no_tf32(opencl):
    graph = Graph()
    graph.node("MatMul", graph.input(normal(20, 48)), normal(48, 24))
    (product,) = products_in(checked(graph, {**opencl, "precision": "tf32"}, Limits(rtol=0, atol=1e-6))).values()
    assert product.kernel.rounds_to is None


def run_each(family, spec, monkeypatch, dtype=np.float32):
    """A product for each of the family's intrinsics, in the blocks that would suit a card with one processor."""
    names = [name for name in REGISTRY if name.startswith(family)]
    turns, choose = iter(names), choice.choose

    def with_the_next_tile(offered):
        name, tiled = next(turns), (each for each in offered if isinstance(each.config, BlockTiling))
        return choose(each for each in tiled if each.config.tiling.tile.intrinsic == name)

    monkeypatch.setattr(choice, "choose", with_the_next_tile)
    graph = Graph()
    for n, _ in enumerate(names):
        a, b = whole(120 + n, 40 + n, dtype=dtype), whole(40 + n, 124, dtype=dtype)
        graph.node("MatMul", graph.input(a), graph.input(b) if n % 2 else b)
    products = products_in(checked(graph, having(spec, multiprocessors=1)))
    assert [name for each in products.values() for name in each.facts.intrinsics] == names


def test_each_tile_of_a_thread(device, monkeypatch):
    run_each("gpu.f32", device, monkeypatch)


@pytest.mark.parametrize(
    ("family", "precision", "dtype"),
    [("sm_80.f16", "float32", np.float16), ("sm_80.tf32", "tf32", np.float32), ("sm_80.bf16", "bfloat16", np.float32)],
)
def test_each_tile_of_a_warp(cuda, monkeypatch, family, precision, dtype):
    run_each(family, {**cuda, "precision": precision}, monkeypatch, dtype)


def test_the_least_that_a_device_may_have(device):
    graph = Graph()
    for dtype in np.float16, np.float32, np.float64:
        graph.node("MatMul", graph.input(whole(70, 44, dtype=dtype)), whole(44, 90, dtype=dtype))
    graph.node("MatMul", graph.input(whole(900)), graph.input(whole(900, 6)))
    products = products_in(checked(graph, {**having(limited(device), multiprocessors=1), "precision": "tf32"}))
    assert [product.facts.config.tiling.threads for product in products.values()] == [64] * 4


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_the_largest_tiles_stay_in_registers_and_load_16_bytes_at_once(precision, monkeypatch, recording):
    builds, build = [], nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda *arguments: builds.append(build(*arguments)) or builds[-1])
    graph = Graph()
    for dtype in np.float32, np.float16:
        graph.node("MatMul", *(graph.input(whole(1, dtype=dtype), [rows, 4096]) for rows in (4000, 4096)))
    with bundle(
        graph.model(), devices={"gpu": {"kind": "cuda", "arch": "sm_80", "triton": False}}, precision=precision
    ):
        tiles = [product.facts.config.tiling.tile for product in products_in(recording).values()]
    assert [(tile.rows, tile.columns) for tile in tiles] == [(8, 8) if precision == "float32" else (32, 64), (32, 64)]
    assert re.findall(r"(\d+) bytes stack frame", builds[0].log) == ["0", "0"]
    assert set(re.findall(rb"ld\.global(?:\.nc)?(\S+)", builds[0].ptx)) == {b".v4.u32"}


def test_a_plug_in_may_bring_a_tile_of_any_height_but_not_of_vectors(device, no_intrinsics, monkeypatch):
    monkeypatch.setitem(REGISTRY, "vectors", vector_tile(DType.FLOAT64, 4, 1, 4, "gpu"))
    monkeypatch.setitem(REGISTRY, "odd", thread_tile(DType.FLOAT64, 3, 2))
    graph = Graph()
    graph.node("MatMul", graph.input(whole(50, 48, dtype=np.float64)), graph.input(whole(48, 24, dtype=np.float64)))
    (product,) = products_in(checked(graph, device)).values()
    assert product.facts.intrinsics == ("odd",)


def test_products_are_tiled_with_the_registry_empty(opencl, no_intrinsics):
    graph = Graph()
    graph.node("MatMul", graph.input(whole(20, 48)), whole(48, 24))
    (product,) = products_in(checked(graph, opencl)).values()
    assert product.facts.config.tiling.tile.intrinsic is None
