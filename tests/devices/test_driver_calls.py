"""What a bundle asks of OpenCL, as seen from between the two."""

import os
import re
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from compiler.bundle.toolchain import RUNTIME
from compiler.errors import GateFailed
from compiler.verify.running.in_child import load_in_child
from tests.bundle.programs import lacking, need, run
from tests.devices import lookup
from tests.support.graphs import normal, parse
from tests.support.opencl_log import Log, copies, count, logged, reported_copies
from tests.support.running import assert_same, bundle, oracle, placement_in

pytestmark = pytest.mark.usefixtures("opencl")

OPENCL = {"devices": {"gpu": {"kind": "opencl"}}}
NO_RESOURCES, NO_DEVICE, DEVICE_FAILED = 6, 9, 10
TYPE, MAX_WORK_GROUP_SIZE, MAX_MEM_ALLOC_SIZE, LOCAL_MEM_SIZE, DOUBLE_FP_CONFIG = 0x1000, 0x1004, 0x1010, 0x1023, 0x1032

# It prints the files and mappings that are open after each of several loads, or why one failed.
LOADING = """
import os, runpy, sys, warnings
warnings.simplefilter("ignore", RuntimeWarning)
Model = runpy.run_path(sys.argv[1] + "/model.py")["Model"]
for _ in range(int(sys.argv[2])):
    try:
        Model(threads=2).close()
    except RuntimeError as error:
        print(error.status, error)
    else:
        print(len(os.listdir("/proc/self/fd")), open("/proc/self/maps").read().count("/memfd:"))
"""


def refusal(out, **options):
    with pytest.raises(RuntimeError) as caught, logged(out, **options):
        pass
    return caught.value.status, str(caught.value)


def assert_all_released(calls):
    made = Counter(call.name.removeprefix("clCreate") for call in calls if call.name.startswith("clCreate"))
    released = Counter(call.name.removeprefix("clRelease") for call in calls if call.name.startswith("clRelease"))
    names = {"Buffer": "MemObject", "ProgramWithSource": "Program"}
    assert made
    assert {names.get(kind, kind): number for kind, number in made.items()} == released


def test_our_constants_are_those_of_the_standard_s_header(tmp_path):
    need("gcc")
    if not Path("/usr/include/CL/cl.h").exists():
        lacking("opencl-c-headers")
    ours = re.findall(r"(CL_\w+) = ([^,\n]+)", (RUNTIME / "opencl_api.h").read_text())
    assert len(ours) > 20
    checks = "".join(f'_Static_assert({name} == {value}, "{name}");\n' for name, value in ours)
    (tmp_path / "check.c").write_text(f"#include <CL/cl.h>\n{checks}")
    run("gcc", "-DCL_TARGET_OPENCL_VERSION=120", "-fsyntax-only", tmp_path / "check.c")


def test_weights_go_up_once_and_a_run_allocates_nothing_and_waits_once():
    out = lookup.built(**OPENCL)
    memory = lookup.report(out, "manifest")["memory"]["devices"]["gpu"]
    with logged(out) as (model, log):
        loading = log.take()
        assert [call.args[2] for call in loading if call.name == "clCreateBuffer"] == list(memory.values())
        assert [call.args[4] for call in loading if call.name == "clEnqueueWriteBuffer"] == [memory["weights_bytes"], 4]
        for _ in range(3):
            lookup.check(model)
            calls = log.take()
            assert copies(calls) == reported_copies(placement_in(out))
            assert count(calls, "clEnqueueWriteBuffer") == 2
            assert count(calls, "clCreate") == count(calls, "clBuild") == 0
            assert count(calls, "clFinish") == 1
            assert calls[-1].name == "clFinish"
            assert not any(call.args[2] & 1 for call in calls if call.name.endswith("Buffer")), "a copy blocks"


def test_a_layer_on_the_host_costs_one_more_wait_and_the_fault_word_is_read_only_after_a_check():
    out = lookup.built(**OPENCL, on_device=lookup.BEND_ON_CPU)
    with logged(out) as (model, log):
        log.take()
        lookup.check(model)
        calls = log.take()
    assert copies(calls) == reported_copies(placement_in(out))
    assert count(calls, "clFinish") == 2
    assert [call.args[3] == 0 for call in calls if call.name == "clEnqueueReadBuffer"] == [False, True, False]


def test_copies_have_the_sizes_of_the_run_and_an_empty_one_asks_nothing():
    with logged(lookup.built(**OPENCL)) as (model, log):
        log.take()
        lookup.check(model, 3)
        assert sorted(copies(log.take())) == [("in", 3 * 8), ("in", 3 * 32), ("out", 3 * 32)]
        lookup.check(model, 0)
        assert log.take() == []


def test_the_host_keeps_what_a_device_has_yet_to_copy():
    """`a` has no reader after its copy is queued, and `d` is computed before anything waits for that copy."""
    model = parse(
        """(float[64] x) => (float[64] y, float[64] z) {
            [cpu_a] a = Exp(x)
            [gpu_y] y = Neg(a)
            [other_b] b = Sin(x)
            [other_c] c = Add(b, a)
            [cpu_d] d = CumSum(c, axis)
            [cpu_z] z = CumSum(d, axis)
        }""",
        axis=0,
    )
    devices = {name: {"kind": "opencl"} for name in ("gpu", "other")}
    pins = [{"nodes": f"{name}_*", "device": name} for name in ("cpu", *devices)]
    feeds = {"x": normal(64)}
    with bundle(model, devices=devices, default_device="gpu", on_device=pins) as out, logged(out) as (library, log):
        log.take()
        assert_same(dict(zip("yz", library.run(None, feeds))), oracle(model, feeds))
        assert count(log.take(), "clFinish") == 2


def test_a_run_that_the_host_ends_still_waits_for_the_device():
    model = parse(
        "(float[4] x, int64[2] i) => (float[4] y, float[2] z) { y = Neg(x) [find] z = Gather(x, i) }",
    )
    with bundle(model, **OPENCL, on_device=[{"nodes": "find", "device": "cpu"}]) as out, logged(out) as (library, log):
        log.take()
        with pytest.raises(ValueError, match="Gather 'find'"):
            library.run(None, {"x": normal(4), "i": [0, 4]})
        calls = log.take()
        assert copies(calls) == [("in", 16), ("out", 16)]
        assert calls[-1].name == "clFinish"


@pytest.mark.parametrize(
    "fail",
    [("clEnqueueNDRangeKernel", 1, -5), ("clEnqueueReadBuffer", 1, -5), ("clEnqueueWriteBuffer", 3, -5)],
    ids=["a launch", "reading the fault word", "a copy in"],
)
def test_a_failure_of_the_device_ends_the_run_and_leaves_no_fault_behind(fail):
    with logged(lookup.built(**OPENCL), fail=fail) as (model, log):
        with pytest.raises(RuntimeError, match=r"^Device 'gpu': \w+ failed with OpenCL's error -5\.$") as caught:
            model.run(None, lookup.bad_feeds())
        assert caught.value.status == DEVICE_FAILED
        assert "clFinish" in log.take()[-1].name
        lookup.check(model)


def test_many_loads_leak_nothing(tmp_path):
    log = Log(tmp_path)
    counts = run(sys.executable, "-c", LOADING, lookup.built(**OPENCL), "12", env=log.env).splitlines()
    assert len(counts) == 12
    assert len(set(counts)) == 1
    assert_all_released(log.take())


@pytest.mark.parametrize(
    ("fail", "status"),
    [
        (("clBuildProgram", 0, -3), NO_DEVICE),
        (("clEnqueueWriteBuffer", 0, -4), NO_RESOURCES),
        (("clSetKernelArg", 2, -5), DEVICE_FAILED),
    ],
)
def test_a_load_that_fails_midway_releases_all_that_it_took(tmp_path, fail, status):
    log = Log(tmp_path, fail=fail)
    printed = run(sys.executable, "-c", LOADING, lookup.built(**OPENCL), "1", env=log.env)
    assert printed.startswith(f"{status} Device 'gpu': ")
    assert_all_released(log.take())


def test_a_device_that_is_too_small_says_what_to_change():
    model = parse("(double[2, 4096] x) => (double[2, 4096] y) { y = Softmax(x) }")
    with bundle(model, **OPENCL) as out:
        for pretend, status, words in [
            ((MAX_WORK_GROUP_SIZE, 8), NO_DEVICE, "gives it 8. Compile with a lower max_threads."),
            ((LOCAL_MEM_SIZE, 8), NO_DEVICE, "has 8. Compile with a lower shared_bytes."),
            ((DOUBLE_FP_CONFIG, 0), NO_DEVICE, "lacks float64. Compile with the device's float64 set to false."),
            ((MAX_MEM_ALLOC_SIZE, 1000), NO_RESOURCES, "allocates at most 1000 at once."),
        ]:
            found, message = refusal(out, pretend=pretend)
            assert (found, message[-len(words) :]) == (status, words)


def test_gpus_are_counted_before_cpus(monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "basic pthread")
    out = lookup.built(**OPENCL)
    with load_in_child(out) as model:
        first = model.get_devices()["gpu"]
    if not first.startswith("basic"):
        pytest.skip("This machine has a real GPU.")
    with logged(out, pretend=(TYPE, 1 << 2)) as (model, _):
        assert model.get_devices()["gpu"].startswith(("pthread", "cpu"))


def test_a_missing_driver_is_a_status_with_a_message(tmp_path):
    out = lookup.built(**OPENCL)
    without_vendors = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}
    printed = run(sys.executable, "-c", LOADING, out, "1", env=without_vendors)
    assert printed.startswith(f"{NO_DEVICE} Device 'gpu': OpenCL finds no device on this machine.")
    (tmp_path / "libOpenCL.so.1").write_text("This is no library.")
    printed = run(sys.executable, "-c", LOADING, out, "1", env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert printed.startswith(f"{NO_DEVICE} Device 'gpu': OpenCL cannot be loaded: ")


def test_a_spec_can_insist_on_a_gpu_or_an_accelerator(tmp_path):
    real = {"devices": {"gpu": {"kind": "opencl", "allow_cpu": False}}}
    out = lookup.built(**real)
    status, message = refusal(out, pretend=(TYPE, 1 << 1))
    assert status == NO_DEVICE and "is a CPU, and the spec has allow_cpu set to false" in message
    assert lookup.report(out, "manifest")["requires"]["devices"][0]["allow_cpu"] is False
    for bit, kind in (2, "gpu"), (3, "accelerator"):
        with logged(out, pretend=(TYPE, 1 << bit)) as (model, _):
            assert model.get_device_types() == {"gpu": kind}

    with mock.patch.dict(os.environ, Log(tmp_path, pretend=(TYPE, 1 << 1)).env):
        (gated := tmp_path / "gated").mkdir()
        with pytest.raises(GateFailed, match="is a CPU"):
            lookup.compile_into(gated, **real, require={"min_offload": 0.5, "verified": "any"})


@pytest.mark.parametrize(("bit", "kind"), [(1, "cpu"), (2, "gpu")])
def test_a_cpu_is_called_one_at_load_and_in_the_reports(tmp_path, bit, kind):
    (out := tmp_path / "bundle").mkdir()
    with mock.patch.dict(os.environ, Log(tmp_path, pretend=(TYPE, 1 << bit)).env):
        report = lookup.report(lookup.compile_into(out, **OPENCL, require={"min_offload": 0.5}), "verification")
        loading = run(sys.executable, "-c", "from bundle import Model; Model()", cwd=tmp_path)
        selftest = run(out / "selftest", "--profile", tmp_path / "times.json")
    explained = run(Path(sys.executable).with_name("kiln"), "explain", out, "--profile", tmp_path / "times.json")
    assert report["devices"][0]["type"] == kind
    for said in (" ".join(report["summary"]), loading, selftest, explained):
        assert (" a CPU, " in said) == (kind == "cpu"), said
