"""Libraries that this machine cannot load are verified by running them all the same."""

import shutil

import numpy as np
import pytest

from compiler.errors import GateFailed, InvalidSpec, VerificationFailed
from compiler.ir.primitives import PRIMITIVES
from compiler.target import PRESETS
from compiler.verify.running import emulation, through_selftest
from compiler.verify.running.emulation import CannotRun, Command, selftest_command
from tests.bundle import toy
from tests.bundle.programs import need, on_x86
from tests.cross.bundles import report, selftest
from tests.support.graphs import Graph, parse
from tests.support.needs import emulator_for
from tests.support.networks import classifier, convnet, transformer
from tests.support.running import assert_same, bundle, imported, interpret, loaded, placement_in
from tests.verify.test_divergence import failure

pytestmark = on_x86

PRODUCT = "rows[task] * x[task]"
RELU = parse("(float[4] x) => (float[4] y) { y = Relu(x) }")


@pytest.fixture(scope="module")
def arm_toy(tmp_path_factory):
    emulator_for("aarch64")
    return toy.build(tmp_path_factory.mktemp("arm") / "bundle", target="aarch64")


@pytest.mark.parametrize(
    ("target", "network", "tiles"),
    [
        ("aarch64", convnet, "neon"),
        ("aarch64-musl", transformer, "neon"),
        ("riscv64", classifier, "cpu"),
        ("wasm32", convnet, "cpu"),
        ("wasm32", transformer, "cpu"),
    ],
)
def test_a_model_verifies_under_emulation_and_so_does_its_selftest(target, network, tiles):
    emulator, (model, spec, _) = emulator_for(target), network()
    with bundle(model, **spec, target=target, verify={}, require={"verified": "any"}) as out:
        found = report(out, "verification")
        assert (found["status"], found["how"], found["emulator"]) == ("passed", "emulated", emulator)
        assert [case["status"] for case in found["cases"]] == ["passed"] * len(found["cases"])
        assert {"typical", "smallest"} <= {case["name"] for case in found["cases"]}
        assert {name.split(".")[0] for kernel in placement_in(out).kernels for name in kernel.intrinsics} == {tiles}
        assert report(out, "manifest")["requires"]["libc"] == PRESETS[target].attrs.libc
        assert selftest_command(out).emulator == emulator
        printed = selftest(out)
    assert f"passed: {len(found['cases'])} of" in printed
    assert " ms" not in printed


@pytest.mark.parametrize("target", ["aarch64", "wasm32"])
@pytest.mark.parametrize(
    ("edit", "case", "words"),
    [
        ((PRODUCT, "rows[task] * x[task % 255]"), "largest", "4 wrong values among 1024"),
        ((">= ROWS", ">= ROWS - 1"), "typical", "refuses inputs that the oracle takes.*out of bounds"),
        (("= found;", "= found; if (!tokens) __builtin_trap();"), "smallest", "The run failed.*ended with"),
    ],
)
def test_a_planted_fault_is_caught_under_emulation_and_by_the_selftest(tmp_path, target, edit, case, words):
    emulator_for(target)
    out = toy.build(tmp_path / "bundle", edit=edit, target=target)
    with pytest.raises(VerificationFailed, match=words) as raised:
        toy.verify(out, target=target)
    assert raised.value.data["case"] == case
    assert report(out, "verification")["how"] == "emulated"
    if "trap" not in edit[1]:
        assert "passed" not in selftest(out, status=1)


def test_the_first_node_that_diverges_is_found_under_emulation(monkeypatch, tmp_path):
    emulator_for("aarch64")
    assert failure(monkeypatch, tmp_path, lambda stage: True, target="aarch64").data["node"]["name"] == "bend"


def test_samples_run_under_emulation(arm_toy, tmp_path):
    np.savez(tmp_path / "samples.npz", **toy.feeds(1, 4) | {"x": np.array([[np.nan, np.inf, -np.inf, 1]], np.float32)})
    found = toy.verify(arm_toy, target="aarch64", samples=tmp_path / "samples.npz")
    assert (found["status"], found["how"], found["inputs"]) == ("passed", "emulated", "samples")


def test_without_the_emulator_nothing_is_claimed(arm_toy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        found = toy.verify(arm_toy, target="aarch64")
        with pytest.raises(CannotRun, match="qemu-aarch64, of the package qemu-user, is not on PATH"):
            selftest_command(arm_toy)
    assert (found["status"], found["how"]) == ("not_run", None)
    assert "qemu-user" in found["reason"]
    assert "passed: 12 of 12" in selftest(arm_toy)


def test_an_emulator_that_does_not_start_proves_nothing(arm_toy, tmp_path, monkeypatch):
    (tmp_path / "qemu-aarch64").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path))
    found = toy.verify(arm_toy, target="aarch64")
    assert found["status"] == "not_run"
    assert "does not start under qemu-aarch64" in found["reason"]


def test_the_targets_glibc_need_not_be_installed(arm_toy, monkeypatch):
    for module in (emulation, through_selftest):
        monkeypatch.setattr(module, "glibc_root", lambda target: None)
    assert toy.verify(arm_toy, target="aarch64")["how"] == "emulated"
    with pytest.raises(CannotRun, match="libc6-arm64-cross"):
        selftest_command(arm_toy)


def test_the_static_selftest_has_every_function_that_a_kernel_calls():
    graph = Graph()
    unary = [name.capitalize() for name, each in PRIMITIVES.items() if each.cost in (16, 40) and name.isalpha()]
    for dtype in (np.float32, np.float64):
        small, large = (graph.input(np.linspace(start, start + 0.8, 5, dtype=dtype)) for start in (0.1, 1.1))
        for op in (*unary, "Exp", "Softplus", "Elu", "Floor", "Ceil", "Round", "Sqrt"):
            graph.node(op, large if op == "Acosh" else small)
        graph.node("Pow", small, large)
        graph.node("Pow", np.array(2, dtype), large)
        graph.node("Pow", np.array(10, dtype), large)
        graph.node("Mod", large, small, fmod=1)
        graph.node("Add", graph.node("Sin", large, keep=False), graph.node("Cos", large, keep=False))
    model = graph.model()
    want = interpret(imported(model), graph.feeds)
    emulator_for("aarch64")
    with bundle(model, target="aarch64-musl") as out, loaded(out) as library:
        assert_same(dict(zip(want, library.run(None, graph.feeds), strict=True)), want)


def test_a_damaged_library_is_refused_by_the_static_selftest(tmp_path):
    emulator_for("aarch64")
    out = toy.build(tmp_path / "bundle", target="aarch64-musl")
    toy.verify(out, target="aarch64-musl", verify=False)
    (out / "libmodel.so").write_bytes((out / "libmodel.so").read_bytes()[:-1])
    with pytest.raises(AssertionError, match="no whole library"):
        selftest(out)


def test_an_x86_level_above_this_machines_is_emulated(monkeypatch, tmp_path):
    need("qemu-x86_64")
    monkeypatch.setattr(emulation, "host_features", lambda: PRESETS["x86-64-v2"].attrs.features)
    model, spec, _ = classifier()
    with bundle(model, **spec, target="x86-64-v3", verify={}) as out:
        found = report(out, "verification")
        assert (found["status"], found["how"], found["emulator"]) == ("passed", "emulated", "qemu-x86_64")
        assert " ms" not in selftest(out)
        assert "no profile" in selftest(out, "--profile", tmp_path / "profile.json", status=1)


def test_what_qemu_cannot_emulate_is_not_claimed(monkeypatch):
    need("qemu-x86_64")
    monkeypatch.setattr(emulation, "host_features", lambda: PRESETS["x86-64-v3"].attrs.features)
    with bundle(RELU, target="x86-64-v4", verify={}) as out:
        found = report(out, "verification")
        with pytest.raises(CannotRun, match="avx512f"):
            selftest_command(out)
    assert (found["status"], found["how"]) == ("not_run", None)
    assert "nor its qemu-x86_64 has all that the library needs: avx512bw," in found["reason"]


def test_a_bundle_for_this_machine_needs_no_emulator():
    with bundle(RELU) as out:
        assert selftest_command(out) == Command((str(out / "selftest"),))


def test_emulation_does_not_meet_the_native_gate():
    emulator_for("aarch64")
    with (
        pytest.raises(GateFailed, match="verified under qemu-aarch64") as raised,
        bundle(RELU, target="aarch64", verify={}, require={"verified": "native"}),
    ):
        pass
    assert raised.value.data["found"] == "emulated"


def test_a_bundle_with_a_device_is_not_emulated():
    with bundle(RELU, target="aarch64", devices={"gpu": {"kind": "opencl"}}, verify={}) as out:
        assert "needs drivers or other libraries" in report(out, "verification")["reason"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"target": "wasm32", "backends": ["dnnl"]}, "the target is wasm32"),
        ({"target": "x86-64-v3-musl", "backends": ["dnnl"]}, "only targets with glibc"),
        ({"target": "wasm32", "devices": {"gpu": {"kind": "opencl"}}}, "on Linux with glibc. This one has wasi"),
        ({"target": "x86-64-v3-windows", "backends": ["dnnl"]}, "only targets with glibc take. This is for Windows"),
        ({"target": "aarch64-macos", "devices": {"gpu": {"kind": "opencl"}}}, "glibc. This one is for macOS"),
        ({"target": ["x86-64-v2", "x86-64-v3"], "devices": {"gpu": {"kind": "opencl"}}}, "lists several levels"),
    ],
)
def test_a_backend_or_device_that_cannot_serve_a_target_says_so(spec, words):
    with pytest.raises(InvalidSpec, match=words), bundle(RELU, **spec):
        pass
