"""The `triton` backend. Its kernels are built as for a card, and without one they run on Triton's interpreter."""

import json
import re
from dataclasses import replace
from importlib import metadata
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from compiler.backends.triton import building
from compiler.bundle.load import load_model
from compiler.errors import InvalidSpec, PlacementConflict
from compiler.schedule import choice
from compiler.schedule.gpu.triton import sweep
from compiler.schedule.gpu.triton.attention import TritonAttention
from compiler.schedule.gpu.triton.contraction import TritonProduct
from compiler.schedule.gpu.triton.rows import TritonRows
from compiler.schedule.gpu.triton.sweep import TritonSweep
from compiler.tune import search
from compiler.tune.trials import Workload
from compiler.verify.compare import Limits
from tests.devices.test_products import EXACT, to_nearest, whole
from tests.support import decoders
from tests.support.configs import recorded
from tests.support.graphs import Graph, normal, parse
from tests.support.needs import need_triton
from tests.support.networks import convnet, transformer
from tests.support.on_devices import checked, limited
from tests.support.ranges import cases_at
from tests.support.running import assert_right, assert_same, bundle, oracle, placement_in
from tests.support.triton_kernels import attention, lowered, projection, spilled_bytes

H100 = {"devices": {"gpu": "h100"}}
PRODUCT = parse("(float[40, 64] x) => (float[40, 48] y) { y = MatMul(x, w) }", w=normal(64, 48))


@pytest.fixture(autouse=True)
def _installed():
    need_triton()


def kinds(configs, node):
    return [type(config) for config in configs[node]]


def report(out, name):
    return json.loads((out / f"{name}.json").read_text())


def test_products_of_every_form(triton):
    """The operands are small whole numbers, whose sums are exact in any order."""
    graph = Graph()
    x, image = graph.input, graph.input(whole(2, 8, 9, 7))
    first = graph.node("Conv", image, whole(16, 8, 3, 3), whole(16), pads=[1, 2, 0, 1], keep=False)
    a, b = np.abs(whole(11, 36, dtype=np.float16)) + 1, np.abs(whole(36, 13, dtype=np.float16)) + 1
    a[1, 0], a[4, -1], b[-1, -1] = np.inf, np.nan, -np.inf
    nodes = [
        first,
        graph.node("Conv", first, whole(9, 16, 3, 2), pads=[1] * 4, strides=[2, 1], dilations=[1, 2]),
        graph.node("ConvTranspose", image, whole(8, 3, 3, 3), strides=[2, 2]),
        graph.node("Gemm", x(whole(36, 20)), x(whole(28, 36)), x(whole(20, 1)), transA=1, transB=1),
        graph.node("MatMul", x(whole(2, 1, 9, 40)), x(whole(3, 40, 12))),
        graph.node("MatMul", whole(3, 10, 33), x(whole(33, 13))),
        half := graph.node("MatMul", x(a), b),
        split := graph.node("MatMul", x(whole(1500)), whole(1500, 21)),
    ]
    with recorded() as recording:
        assert_right(graph.model(), graph.feeds, limits=EXACT, **triton)
    configs = {node: recording.configs[node][0] for node in nodes}
    assert {type(config) for config in configs.values()} == {TritonProduct}
    assert (configs[half].dot, configs[split].dot) == ("triton.f16.dot", "triton.f32.dot")
    assert configs[split].splits > 1 and len(recording.launches[split]) == 2


def test_open_sizes_and_long_sums(triton):
    graph = Graph()
    graph.node("MatMul", graph.input(whole(5, 7, 11), ["b", "m", "k"]), graph.input(whole(13, 3), ["k", "n"]))
    alike = graph.node(
        "MatMul",
        graph.input(np.full((1, 1), 0.1, np.float32), [8, "k"]),
        graph.input(np.ones((1, 1), np.float32), ["k", 8]),
    )
    sizes = {"b": [2, 1, 2, 0, 1], "m": [70, 1, 0, 3, 2], "k": [150, 1, 5, 3, 0], "n": [33, 1, 4, 2, 8]}
    cases, _ = cases_at(graph, sizes)
    (long,), _ = cases_at(graph, {"b": [0], "m": [1], "k": [20_000], "n": [1]})
    with bundle(graph.model(), **triton) as out, load_model(out) as library:
        assert {kernel.backend for kernel in placement_in(out).kernels if kernel.intrinsics} == {"triton"}
        for feeds in cases:
            np.testing.assert_array_equal(library.run(None, feeds)[0], feeds["x0"] @ feeds["x1"])
        np.testing.assert_allclose(library.run([alike], long)[0], 2000, rtol=4e-6)


def test_epilogues_and_quantised_weights(triton):
    graph = Graph()
    x = graph.input(normal(19, 64))
    keep = {"keep": False}
    gated = graph.node("Gelu", projection(graph, x, 64, 35), **keep)
    gated = graph.node(
        "Where", graph.input(normal(19, 1) > 0), gated, graph.node("Neg", graph.input(normal(35)), **keep), **keep
    )
    mixed = graph.node("Sin", graph.node("Pow", graph.node("Abs", gated, **keep), np.float32(0.3), **keep))
    codes = graph.node(
        "QuantizeLinear",
        graph.node("MatMul", graph.input(whole(9, 40)), whole(40, 24), **keep),
        np.float32(2),
        np.int8(3),
    )
    weights, scales = decoders.quantised(40, 64)
    nibbles = graph.node("com.microsoft.MatMulNBits", x, weights, scales, K=64, N=40, block_size=32)
    configs = checked(graph, triton)
    assert [kinds(configs, node) for node in (mixed, codes, nibbles)] == [[TritonProduct]] * 3


def test_attention_takes_one_pass_over_the_keys(triton, monkeypatch):
    """A step gets the fewest keys, so that rows are rescaled, and some begin with keys that are all masked."""

    def with_short_steps(offered):
        config = choose(offered)
        return replace(config, keys=16) if isinstance(config, TritonAttention) else config

    def zeroed(scores):
        shares = graph.node("Softmax", scores, keep=False)
        return graph.node("Where", graph.node("IsNaN", shares, keep=False), np.float32(0), shares, keep=False)

    def spelled_out(scores):
        last = np.array([-1])
        gaps = graph.node("Sub", scores, graph.node("ReduceMax", scores, last, keep=False), keep=False)
        powers = graph.node("Exp", gaps, keep=False)
        return graph.node("Div", powers, graph.node("ReduceSum", powers, last, keep=False), keep=False)

    choose, graph = choice.choose, Graph()
    monkeypatch.setattr(choice, "choose", with_short_steps)
    q = graph.input(4 * normal(2, 2, 19, 12), [2, 2, "queries", 12])
    k, v = (graph.input(normal(2, 2, 45, n, seed=n), [2, 2, "keys", n]) for n in (12, 20))
    mask = np.where(np.arange(45) < np.arange(19)[:, None] * 3, -np.inf, normal(19, 45)).astype(np.float32)
    mask = graph.input(mask, ["queries", "keys"])
    other = graph.input(normal(2, 2, 19, 12, seed=1), [2, 2, "queries", 12])
    nodes = [attention(graph, q, k, v, mask, zeroed), attention(graph, other, k, v, mask, spelled_out)]
    configs = checked(graph, triton, {"queries": [19, 1, 3], "keys": [45, 1, 16]})
    assert [kinds(configs, node) for node in nodes] == [[TritonAttention]] * 2
    assert np.isnan(oracle(graph.model(), graph.feeds)[nodes[1]]).any(), "some rows are wholly masked"


def test_shares_that_are_used_otherwise_are_stored():
    graph = Graph()
    q, k, v = (graph.input(normal(1, 2, 20, 16, seed=n)) for n in range(3))
    attention(graph, q, k, v, softmax=lambda scores: graph.node("Softmax", scores))
    attention(graph, q, v, k, softmax=lambda x: graph.node("Sqrt", graph.node("Softmax", x, keep=False), keep=False))
    attention(graph, v, q, k, softmax=lambda scores: graph.node("Softmax", scores, axis=2, keep=False))
    assert not any(isinstance(x.facts.config, TritonAttention) for x in lowered(graph.model(), **H100))


def test_rows_keep_nan_and_report_a_bad_index(triton):
    graph = Graph()
    data = normal(7, 50)
    data[1, 3], data[2, :], data[3, 49] = np.nan, -np.inf, np.inf
    ids = graph.input(np.array([[3, -1, 0], [9, 2, 2]]))
    nodes = [
        graph.node("LayerNormalization", graph.node("Gather", normal(10, 24), ids, keep=False), normal(24), normal(24)),
        graph.node("Softmax", graph.input(data)),
    ]
    model = graph.model()
    with recorded() as recording, bundle(model, **triton) as out, load_model(out) as library:
        assert [kinds(recording.configs, node) for node in nodes] == [[TritonRows]] * 2
        with pytest.raises(ValueError, match=r"Gather 'Gather0'.*an index is out of bounds"):
            library.run(None, graph.feeds | {ids: np.array([[3, 1, 0], [1 << 40, 2, 2]])})
        assert_same(dict(zip(nodes, library.run(None, graph.feeds))), oracle(model, graph.feeds))


def test_sweeps_of_every_form(triton, monkeypatch):
    """A convolution puts the channels innermost, and 24 of them fill no whole tile."""
    monkeypatch.setattr(sweep, "FEWEST_RESULTS", 0)
    graph, data = Graph(), normal(2, 8, 9, 7)
    data[0, 0, 0, 0] = np.nan
    image = graph.node("Conv", graph.input(data, ["batch", 8, 9, 7]), normal(24, 8, 1, 1), keep=False)
    windows = [
        graph.node("Conv", image, normal(24, 1, 3, 3), normal(24), group=24, pads=[1, 0, 1, 2], keep=False),
        graph.node("Conv", image, normal(24, 1, 5, 5), group=24, pads=[2] * 4, strides=[2, 2], keep=False),
        graph.node("AveragePool", image, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2], keep=False),
    ]
    for window in windows:
        graph.node("Transpose", window, perm=[0, 2, 3, 1])
    others = [
        graph.node("Add", graph.input(normal(5, 37)), graph.input(normal(37))),
        graph.node("Cast", graph.input(20 * normal(301)), to=3),
        graph.node("ReduceMax", graph.input(normal(20, 3, 11)), np.array([0])),
    ]
    configs = checked(graph, triton, {"batch": [2, 1]})
    assert [kinds(configs, node)[0] for node in windows + others] == [TritonSweep] * 6


@pytest.mark.parametrize(("arch", "overlaps"), [("sm_80", 0), ("sm_90", 1)])
def test_from_sm_90_on_a_kernel_of_tritons_starts_before_the_last_has_ended(emulator, arch, overlaps):
    graph = Graph()
    graph.node("Softmax", projection(graph, graph.input(normal(40, 64)), 64, 48))
    emulator.card.capability = int(arch.removeprefix("sm_"))
    with emulator.watched() as calls:
        assert_right(graph.model(), graph.feeds, devices={"gpu": {"kind": "cuda", "arch": arch}})
    assert (calls["cuGraphAddKernelNode"], calls["cuGraphAddDependencies"]) == (2, overlaps)


def test_tf32_rounds_both_operands_to_nearest(triton):
    graph = Graph()
    a, b = normal(20, 48), normal(48, 24)
    graph.node("MatMul", graph.input(a), b)
    with bundle(graph.model(), precision="tf32", **limited(triton)) as out, load_model(out) as library:
        np.testing.assert_allclose(library.run(None, graph.feeds)[0], to_nearest(a, 10) @ to_nearest(b, 10), atol=3e-5)
        assert {x.precision for x in placement_in(out).kernels if x.backend == "triton"} == {None, "tf32"}


@pytest.mark.parametrize(("network", "precision"), [(transformer, "float16"), (convnet, "bfloat16")])
def test_a_network_in_16_bits_passes_its_verification(triton, network, precision):
    model, spec, _ = network()
    sizes = {"dims": {name: min(each["max"], 19) for name, each in spec["dims"].items()}}
    with bundle(model, precision=precision, verify={}, require={"verified": "native"}, **sizes, **triton) as out:
        assert report(out, "verification")["precision"] == precision
        dots = {name for kernel in placement_in(out).kernels for name in kernel.intrinsics}
        assert dots == {"triton.f16.dot" if precision == "float16" else "triton.bf16.dot"}


def test_a_decoder_keeps_its_cache_on_the_card(triton):
    spec = {"generate": True, "precision": "float32", **triton}
    with bundle(decoders.fused(), **spec) as out, bundle(decoders.fused(), generate=True) as host:
        assert {"past_key_values.0.key", "past_key_values.0.value"} <= set(report(out, "manifest")["card"]["inputs"])
        with load_model(out) as library, load_model(host) as reference:
            for ids in [[3, 1, 4, 1, 5]], [[9]], [[2]]:
                got, want = (each.run(None, {"input_ids": np.array(ids)})[0] for each in (library, reference))
                assert_same({"logits": got}, {"logits": want}, Limits(1e-4, 1e-4))
        assert any("online softmax" in kernel.schedule for kernel in placement_in(out).kernels)


@pytest.mark.parametrize(
    ("arch", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma"), ("sm_100", "tcgen05.mma")]
)
def test_large_products_copy_asynchronously_use_the_archs_instruction_and_spill_nothing(arch, instruction):
    graph, tiny = Graph(), np.ones(1, np.float16)
    image = graph.node("Cast", graph.input(np.ones(1, np.float32), [32, 28, 28, 128]), to=10, keep=False)
    image = graph.node("Transpose", image, perm=[0, 3, 1, 2], keep=False)
    convolved = graph.node("Conv", image, whole(128, 128, 3, 3, dtype=np.float16), pads=[1] * 4, keep=False)
    graph.node("Transpose", graph.node("Relu", convolved, keep=False), perm=[0, 2, 3, 1])
    graph.node(
        "Gelu", graph.node("MatMul", graph.input(tiny, [4096, 768]), whole(768, 1536, dtype=np.float16), keep=False)
    )
    with bundle(graph.model(), devices={"gpu": {"kind": "cuda", "arch": arch}}) as out:
        files = [x for x in out.glob("src/devices/gpu.k*.ptx") if "tl.dot(" in x.with_suffix(".py").read_text()]
        assert len(files) == 2
        for file in files:
            ptx = file.read_text()
            assert instruction in ptx and re.search(r"cp\.async\.c[ag]\.shared\.global .*, 0x10", ptx), file.name
            assert spilled_bytes(file) == 0
            assert file.with_suffix(".cubin").read_bytes().startswith(b"\x7fELF")


def test_the_same_request_gives_the_same_bytes_whatever_the_environment(monkeypatch, tmp_path):
    def files():
        with bundle(PRODUCT, **H100) as out:
            return {path.name: path.read_bytes() for path in out.glob("src/devices/*")}

    first = files()
    monkeypatch.setattr(building, "cache_folder", lambda part: tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
    assert files() == first and any(tmp_path.iterdir())
    assert b"fma.rn.f32" in next(data for name, data in first.items() if name.endswith(".ptx"))


def test_a_card_that_cannot_run_the_kernels_is_told_why(interpreted_triton, emulator):
    with bundle(PRODUCT, **H100) as out:
        emulator.card.capability = 100
        with pytest.raises(RuntimeError, match="This build is for sm_90 alone, and Emulated card 0 is sm_100"):
            load_model(out)
        emulator.card.capability, emulator.card.shared_bytes = 90, 1024
        with pytest.raises(RuntimeError, match=r"gives a block 1024\. Compile with a lower shared_bytes"):
            load_model(out)


def test_what_triton_declines_stays_with_our_own_kernels_with_the_reason(triton):
    graph = Graph()
    graph.node("CumSum", graph.input(normal(4, 9)), np.int64(1))
    graph.node("Sqrt", graph.input(np.abs(normal(5, dtype=np.float64))))
    graph.node("Conv", graph.input(normal(1, 8, 6, 6)), normal(8, 1, 3, 3), group=8)
    graph.node("MatMulInteger", graph.input(whole(9, 37, dtype=np.uint8)), whole(37, 14, dtype=np.uint8))
    graph.node("Softmax", graph.input(normal(2, 9000)))
    placement = assert_right(graph.model(), graph.feeds, **triton)
    reasons = ["plain loops", "float64", "no factor is shared", "sums in int32", "row of up to 8192 elements"]
    for node, reason in zip(placement.nodes, reasons, strict=True):
        assert (node.device, node.backend, node.declined[0].by) == ("gpu", "cuda", "triton")
        assert reason in node.declined[0].reason and "does not take it" not in node.reason
    assert {kernel.backend for kernel in placement.kernels if not kernel.name.endswith(("_gpu", "_cpu"))} == {"cuda"}
    assert placement.inner_copies == 0


def planned(**spec):
    with bundle(PRODUCT, plan_only=True, **spec) as out:
        return placement_in(out).nodes[0]


def test_it_is_the_default_and_can_be_turned_off_or_demanded():
    assert planned(**H100).backend == "triton"
    assert planned(**H100, on_device=[{"op": "MatMul", "device": "gpu", "backend": "cuda"}]).backend == "cuda"
    assert [x.by for x in planned(devices={"gpu": {"preset": "h100", "triton": False}}).declined] == ["native"]
    assert planned(devices={"gpu": "t4"}).declined[0].code == "arch"
    with pytest.raises(InvalidSpec, match="A CUDA device takes 'triton' by itself"):
        planned(backends=["triton"])


def test_without_the_extra_the_report_says_what_is_missed(monkeypatch):
    def version(name, real=metadata.version):
        return real("no such package" if name == "triton" else name)

    monkeypatch.setattr(metadata, "version", version)
    node = planned(**H100)
    assert (node.backend, node.declined[0].by, node.declined[0].code) == ("cuda", "triton", "unavailable")
    assert "tensorkiln[triton]" in node.declined[0].reason and "wgmma" in node.declined[0].reason
    with pytest.raises(PlacementConflict, match="Triton is not installed"):
        planned(**H100, on_device=[{"scope": "", "device": "gpu", "backend": "triton"}])


def test_without_its_intrinsics_our_own_kernels_take_the_products(no_intrinsics):
    model, spec, _ = transformer()
    configs = {type(x.facts.config) for x in lowered(model, **spec, **H100)}
    assert TritonRows in configs and configs.isdisjoint({TritonProduct, TritonAttention})


def test_the_cards_attrs_decide_the_blocks():
    model = parse("(float[64, 4096] x) => (float[64, 256] y) { y = MatMul(x, w) }", w=normal(4096, 256))

    def config(**attrs):
        return lowered(model, precision="tf32", devices={"gpu": {"preset": "h100", **attrs}})[0].facts.config

    wide, single, small = config(), config(multiprocessors=1), config(multiprocessors=1, shared_bytes=16 << 10)
    assert wide.splits > 1 and single.splits == 1
    assert small.rows * small.columns < single.rows * single.columns


def test_tuning_times_other_blocks_and_its_choice_can_be_given_again(interpreted_triton, monkeypatch):
    """The times are made up, and favour any config but the first."""

    def profile(workload, trial):
        trial.library.profile({"x": normal(40, 64)}, 1)
        return {x.kernel.name: 1.0 if x.facts.config == first else 0.5 for x in trial.launches}

    (first,), ticks = (x.facts.config for x in lowered(PRODUCT, **interpreted_triton)), count()
    monkeypatch.setattr(Workload, "profile", profile)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    with bundle(PRODUCT, tune={"seconds": 14}, **interpreted_triton) as out:
        tuning = report(out, "tuning")
    (tuned,) = (x.facts.config for x in lowered(PRODUCT, tuning=tuning, **interpreted_triton))
    assert isinstance(tuned, TritonProduct) and tuned != first
    assert tuning["search"]["speedup"] > 1 and not tuning["search"]["rejected"]
