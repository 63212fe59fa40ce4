"""What a compile proves of a bundle that uses devices, and what it leaves to `selftest`."""

import os
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

from compiler.backends.opencl import OpenCl
from compiler.bundle.load import load_model
from compiler.errors import BackendFailed, GateFailed
from compiler.verify.running.in_child import load_in_child
from compiler.verify.verdict import DEFAULT_LIMITS
from tests.bundle.programs import run
from tests.devices import lookup
from tests.support.graphs import normal, parse
from tests.support.running import bundle
from tests.verify.test_divergence import failure
from workers.forkserver import ForkServer
from workers.guard import Command

COMPILING = """
import sys
from pathlib import Path
from tests.devices import lookup

out = lookup.compile_into(Path(sys.argv[1]), devices={"gpu": {"kind": "opencl"}})
print(lookup.report(out, "verification")["status"], "libOpenCL" in Path("/proc/self/maps").read_text())
"""


def test_the_report_and_the_selftest_name_the_device_that_ran(device, tmp_path):
    report = lookup.report(lookup.compile_into(tmp_path, **device), "verification")
    with load_model(tmp_path) as model:
        name, found = model.get_devices()["gpu"], model.get_device_types()["gpu"]
    kind = device["devices"]["gpu"]["kind"]
    assert name and (found == "gpu" or kind == "opencl")
    assert report["devices"] == [{"name": "gpu", "kind": kind, "ran_on": name, "type": found}]
    assert (report["status"], report["precision"]) == ("passed", "float32")
    printed = run(tmp_path / "selftest").splitlines()
    assert printed[0] == f"device 0 is {name}"
    assert printed[-1].startswith("passed")


def test_measured_times_name_the_device_that_ran(opencl, tmp_path):
    with load_model(lookup.compile_into(tmp_path, **opencl)) as model:
        name = model.get_devices()["gpu"]
    shown = run(Path(sys.executable).with_name("kiln"), "explain", tmp_path, "--time")
    assert f"times are those of {name}" in " ".join(shown.split())


def test_without_the_device_the_selftest_proves_the_bundle_elsewhere(opencl, tmp_path_factory, monkeypatch):
    out = tmp_path_factory.mktemp("bundle")
    with monkeypatch.context() as worker:
        worker.setenv("OCL_ICD_VENDORS", str(tmp_path_factory.mktemp("no vendors")))
        with pytest.raises(GateFailed, match="verification was not run"):
            lookup.compile_into(out, **opencl, require={"verified": "any"})
        assert "OpenCL finds no device" in run(out / "selftest", status=1)
    report = lookup.report(out, "verification")
    assert (report["status"], report["how"], report["devices"][0]["ran_on"]) == ("not_run", None, None)
    assert report["devices"][0]["type"] is None
    assert "OpenCL finds no device" in report["reason"]
    assert "`selftest`" in report["reason"]
    cases = len(report["cases"])
    assert f"passed: {cases} of {cases} outputs match" in run(out / "selftest")


def test_kernels_that_the_device_cannot_build_fail_the_compile(opencl, tmp_path, monkeypatch):
    monkeypatch.setattr(OpenCl, "images", lambda backend, source: {"cl": b"#error spoilt on purpose\n"})
    with pytest.raises(BackendFailed, match=r"(?s)does not load on opencl.*spoilt on purpose"):
        lookup.compile_into(tmp_path, **opencl)


def test_a_guarded_compile_verifies_without_opening_the_driver_itself(opencl, tmp_path, monkeypatch):
    (out := tmp_path / "bundle").mkdir()
    (tmp_path / "compiling.py").write_text(COMPILING)
    monkeypatch.syspath_prepend(tmp_path)
    forks = ForkServer([], os.environ)
    with closing(forks), forks.guarded(Command("compiling", [str(out)], 120, 4 << 30), tmp_path / "printed") as process:
        assert process.wait(120) == 0
    assert (tmp_path / "printed").read_text() == "passed False\n"


def test_a_driver_that_ends_its_process_is_an_error_with_its_last_words(tmp_path):
    (tmp_path / "model.py").write_text(
        "import os\n"
        "class Model:\n"
        "    def get_devices(self): return {}\n"
        "    get_device_types = get_devices\n"
        "    def run(self, names, feeds): print('out of luck', flush=True); os._exit(7)\n"
    )
    with load_in_child(tmp_path) as model:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"ended with status 7.* out of luck$"):
                model.run(None, {})


def test_the_first_node_that_diverges_is_found_on_a_device(opencl, monkeypatch, tmp_path):
    pins = [{"op": "Softmax", "device": "cpu"}]
    error = failure(monkeypatch, tmp_path, lambda stage: True, **opencl, on_device=pins)
    assert error.data["node"] == {"index": 2, "name": "bend", "op": "Tanh", "tensor": "bent"}


@pytest.mark.parametrize(("arch", "precision"), [("sm_90", "tf32"), ("sm_90", "bfloat16"), ("sm_75", "tf32")])
def test_the_precision_is_narrow_only_if_a_kernel_rounds(arch, precision):
    model = parse("(float[128, 128] x) => (float[128, 128] y) { y = MatMul(x, w) }", w=normal(128, 128))
    with bundle(model, devices={"gpu": {"kind": "cuda", "arch": arch, "triton": False}}, precision=precision) as out:
        report = lookup.report(out, "verification")
    used = "float32" if arch == "sm_75" else precision
    assert (report["precision"], report["tolerance"]) == (used, asdict(DEFAULT_LIMITS))
