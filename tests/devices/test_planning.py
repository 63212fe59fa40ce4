"""Plans over several devices, compiled and run."""

from dataclasses import replace

import numpy as np
import pytest

from compiler.backends.gpu import GpuBackend
from compiler.driver import Driver
from compiler.errors import GateFailed, PlacementConflict
from tests.support.dags import dag
from tests.support.graphs import Graph, normal, parse
from tests.support.planning import random_pins
from tests.support.running import assert_right, bundle

FEEDS = {"x": np.abs(normal(5, 7)), "y": np.abs(normal(5, 7, seed=1))}


def two_nodes(second="Log(a)", result="float[5,7]"):
    return parse(f"(float[5,7] x, float[5,7] y) => ({result} r) {{ [a] a = Add(x, y) [r] r = {second} }}")


def pin(tensor, device, is_fixed=False):
    return {"tensor": tensor, "device": device, "is_fixed": is_fixed}


def outcome(placement):
    """Each node's device, and each copy as in `a>gpu`, in brackets if it is at the boundary."""
    copies = [f"[{x.tensor}>{x.to}]" if x.boundary else f"{x.tensor}>{x.to}" for x in placement.copies]
    return " ".join(node.device or node.fate for node in placement.nodes), " ".join(copies)


@pytest.mark.parametrize(
    ("second", "pins", "want"),
    [
        ("Log(a)", [], ("gpu gpu", "[x>gpu] [y>gpu] [r>cpu]")),
        ("Log(a)", [pin("a", "cpu")], ("cpu gpu", "a>gpu [r>cpu]")),
        ("Log(a)", [pin("a", "cpu", is_fixed=True)], ("cpu cpu", "")),
        ("Sub(a, a)", [pin("a", "cpu")], ("cpu gpu", "a>gpu [r>cpu]")),
        ("Log(a)", [pin("r", "cpu")], ("gpu cpu", "[x>gpu] [y>gpu] a>cpu")),
    ],
    ids=["no pins", "pinned", "fixed", "read twice", "a pin drags no ancestor along"],
)
def test_two_nodes(device, second, pins, want):
    assert outcome(assert_right(two_nodes(second), FEEDS, **device, on_device=pins)) == want


def test_a_reader_of_a_fixed_value_cannot_be_pinned_elsewhere(device):
    pins = [pin("a", "cpu", is_fixed=True), pin("r", "gpu")]
    with pytest.raises(PlacementConflict) as caught, bundle(two_nodes(), **device, on_device=pins):
        pass
    assert caught.value.detail.startswith(
        "Log 'r' would have to run on two devices: on_device[1] (tensor 'r') pins it to 'gpu', "
        "and it reads Add 'a', which on_device[0] (tensor 'a') fixes on 'cpu'."
    )
    advised = [pin("a", "cpu"), pin("r", "gpu")]
    assert outcome(assert_right(two_nodes(), FEEDS, **device, on_device=advised))[0] == "cpu gpu"


def test_a_reader_of_a_fixed_value_must_be_supported_there(device):
    model = two_nodes("NonZero(a)", "int64[2,N]")
    with pytest.raises(PlacementConflict) as caught, bundle(model, **device, on_device=[pin("a", "gpu", True)]):
        pass
    for part in ("NonZero 'r'", "on_device[0] (tensor 'a')", "the host must read data", "Remove `is_fixed`"):
        assert part in caught.value.detail
    advised = assert_right(model, FEEDS, **device, on_device=[pin("a", "gpu")])
    assert outcome(advised) == ("gpu cpu", "[x>gpu] [y>gpu] a>cpu")


def test_a_size_that_the_host_learns_is_used_on_the_device(device):
    model = parse("""(float[9] x) => (float[N] y) {
        a = Neg(x) keep = Greater(a, x) b = Compress(a, keep) y = Exp(b) }""")
    placement = assert_right(model, {"x": normal(9)}, {"x": np.ones(9, np.float32)}, **device)
    assert outcome(placement) == ("gpu gpu cpu gpu", "[x>gpu] a>cpu keep>cpu b>gpu [y>cpu]")


def test_the_host_repeats_kernels_on_the_device_if_sizes_alone_decide_how_often(device):
    model = parse("""(float[3] s, float[N,3] x) => (float[3] last, float[N,3] all) {
        last, all = Scan(s, x) <num_scan_inputs = 1, body = b (float[3] a, float[3] e) => (float[3] n, float[3] o) {
            n = Add(a, e) o = Tanh(n) }> }""")
    cases = [{"s": normal(3), "x": normal(count, 3)} for count in (1, 6)]
    placement = assert_right(model, *cases, **device, dims={"N": {"min": 1, "max": 6}})
    assert outcome(placement)[0] == "gpu gpu gpu" and placement.inner_copies == 0
    assert "The host decides" in placement.nodes[0].reason


def test_a_size_that_is_read_as_data_is_computed_on_the_host(device):
    model = parse("(float[N] x) => (float[N] y) { n = Size(x) f = Cast<to = 1>(n) y = Div(x, f) }")
    placement = assert_right(model, {"x": normal(3)}, {"x": normal(5)}, **device, dims={"N": {"min": 1, "max": 6}})
    assert outcome(placement) == ("cpu cpu gpu", "[x>gpu] f>gpu [y>cpu]")


def test_a_constant_goes_to_each_device_that_reads_it_and_is_never_copied(device):
    model = parse("(float[5,7] x) => (float[5,7] r) { a = Add(x, w) r = Mul(a, w) }", w=normal(5, 7, seed=2))
    placement = assert_right(model, {"x": FEEDS["x"]}, **device, on_device=[pin("a", "cpu")])
    assert outcome(placement) == ("cpu gpu", "a>gpu [r>cpu]")


def test_a_tensor_stays_on_its_device_while_the_host_works(device):
    model = parse("(float[5,7] x) => (float[5,7] r, float[5,7] a) { a = Exp(x) b = Neg(a) r = Sum(a, b, x) }")
    placement = assert_right(model, {"x": FEEDS["x"]}, **device, on_device=[pin("b", "cpu")])
    assert outcome(placement) == ("gpu cpu gpu", "[x>gpu] [a>cpu] b>gpu [r>cpu]")


def test_max_copies_counts_those_inside_the_model(device):
    spec = {**device, "require": {"max_copies": 0}}
    assert_right(two_nodes(), FEEDS, **spec)
    with pytest.raises(GateFailed, match="max_copies"), bundle(two_nodes(), **spec, on_device=[pin("a", "cpu")]):
        pass


@pytest.mark.parametrize(("seed", "policy"), [(1, "priority"), (2, "priority"), (3, "cost")])
def test_the_results_are_unchanged_under_random_pins_on_two_devices(device, seed, policy):
    model, feeds = dag(seed, length=24)
    devices = dict.fromkeys(("gpu", "other"), device["devices"]["gpu"])
    pins = [each | {"is_fixed": False} for each in random_pins(model, seed, ["cpu", *devices], count=12)]
    placement = assert_right(model, feeds, devices=devices, on_device=pins, policy=policy)
    assert {region.device for region in placement.regions} == {"cpu", "gpu", "other"}


def test_native_dnnl_and_a_device_share_one_model(device):
    graph = Graph()
    x = graph.input(normal(2, 8, 12, 12), shape=["N", 8, 12, 12])
    first = graph.node("Relu", graph.node("Conv", x, normal(16, 8, 3, 3), keep=False), keep=False)
    second = graph.node("Conv", first, normal(16, 16, 3, 3), pads=[1] * 4, keep=False)
    graph.node("Softmax", graph.node("Add", graph.node("Atan", second, keep=False), first, keep=False))
    pins = [{"nodes": name, "device": "cpu"} for name in ("Conv0", "Relu1", "Atan3")]
    spec = {"backends": ["dnnl"], "on_device": pins, "dims": {"N": {"min": 1, "max": 4}}}
    placement = assert_right(graph.model(), graph.feeds, {x: normal(3, 8, 12, 12)}, **device, **spec)
    kind = device["devices"]["gpu"]["kind"]
    assert [region.backend for region in placement.regions] == ["dnnl", kind, "native", kind]
    assert outcome(placement)[1] == "Relu1>gpu Conv2>cpu Atan3>gpu [Softmax5>cpu]"


def test_two_backends_share_one_device_without_copies_between_them(opencl, monkeypatch):
    def with_second(model, spec):
        driver = make_driver(model, spec)
        second = GpuBackend(driver.devices[0])
        second.name = "products"
        second.supports("*", False)
        second.supports("MatMul")
        return replace(driver, backends=[second, *driver.backends])

    make_driver = Driver.of
    monkeypatch.setattr(Driver, "of", with_second)
    model = parse("(float[9, 40] x) => (float[] y) { r = Relu(x)  p = MatMul(r, w)  y = Tanh(p) }", w=normal(40, 24))
    placement = assert_right(model, {"x": normal(9, 40)}, **opencl)
    assert [node.backend for node in placement.nodes] == ["opencl", "products", "opencl"]
    assert [copy.tensor for copy in placement.copies] == ["x", "y"]
