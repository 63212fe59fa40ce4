"""A bundle that uses devices, as its user sees it."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from compiler.bundle.load import load_model
from compiler.errors import GateFailed
from tests.bundle.programs import need, need_gcc_with, run
from tests.devices import lookup
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, assert_same, compiled, placement_in

NO_DEVICE, DEVICE_FAILED = 9, 10
ROOT = Path(__file__).parents[2]

FORKING = """
import os, signal, sys
from pathlib import Path
from compiler.bundle.load import load_model
from tests.devices import lookup

def in_a_fork(action):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            action()
            print("ran", flush=True)
        except RuntimeError as error:
            print(error.status, error, flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

bundle = Path(sys.argv[1])
in_a_fork(lambda: lookup.check(load_model(bundle)))
model = load_model(bundle)
lookup.check(model)
in_a_fork(lambda: lookup.check(model))
in_a_fork(lambda: model._new_context(model._open[0]))
in_a_fork(model.close)
lookup.check(model)
model.close()
in_a_fork(lambda: load_model(bundle))
"""

RACING = """
import runpy, sys, threading
from concurrent.futures import ThreadPoolExecutor
module, together = runpy.run_path(sys.argv[1] + "/model.py"), threading.Barrier(6)
plain = module["_Library"].function

def function(library, suffix, *types):
    if suffix == "load":
        together.wait()
    return plain(library, suffix, *types)

module["_Library"].function = function
with ThreadPoolExecutor(6) as pool:
    print(len(set(pool.map(lambda _: module["Model"](threads=1).get_devices()["gpu"], range(6)))))
"""


def make(bundle, *settings):
    """Rebuilds the library of a bundle in place."""
    need("gcc", "make")
    flags = "CFLAGS=-O1 -Wall -Wextra -Werror -Wno-unused-parameter"
    run("make", "CC=gcc", flags, *settings, cwd=bundle / "src")
    shutil.copy(bundle / "src/libmodel.so", bundle)


def test_sizes_vary_between_runs_down_to_none(device):
    with load_model(lookup.built(**device)) as model:
        for seed, n in enumerate([40, 40, 40, 0, 0, 1, 40, 17, 17, 17, 0]):
            lookup.check(model, n, seed)


@pytest.mark.parametrize("pins", [[], lookup.BEND_ON_CPU], ids=["at the end", "before the host reads"])
def test_a_fault_is_reported_as_on_the_cpu_and_the_context_goes_on(device, pins):
    with load_model(lookup.built(**device, on_device=pins)) as model:
        for _ in range(3):  # By the last time the launches are replayed, where the driver can.
            with pytest.raises(ValueError, match=r"^Gather 'find'.*: an index is out of bounds$") as caught:
                model.run(None, lookup.bad_feeds())
            assert caught.value.status == 3
            lookup.check(model)


def test_of_several_faults_the_first_in_the_run_is_reported(opencl):
    model = parse(
        """(int64[3] i, int64[3] j, int64[3] k) => (float[3] y, float[3] z) {
            [first] a = Gather(table, i)
            [second] b = Gather(a, j)
            [third] y = Gather(b, k)
            [apart] z = Gather(table, k)
        }""",
        table=normal(3),
    )
    devices = {"gpu": {"kind": "opencl"}, "other": {"kind": "opencl"}}
    pins = [{"nodes": "second", "device": "other"}, {"nodes": "third", "device": "cpu"}]
    good, bad = np.arange(3), np.arange(3) + 1
    with compiled(model, devices=devices, default_device="gpu", on_device=pins) as library:
        for feeds, node in [((bad, bad, good), "first"), ((good, bad, good), "second"), ((good, good, bad), "apart")]:
            with pytest.raises(ValueError, match=f"Gather '{node}'"):
                library.run(None, dict(zip("ijk", feeds)))
        library.run(None, dict.fromkeys("ijk", good))


def test_contexts_run_on_several_threads_and_keep_their_faults_apart(device):
    def work(seed):
        for n in (3, 3, 3, 40, 1) * 4:
            if seed % 2:
                with pytest.raises(ValueError, match="out of bounds"):
                    model.run(None, lookup.bad_feeds(n))
            lookup.check(model, n, seed)

    with load_model(lookup.built(**device), threads=1) as model, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_several_threads_may_be_the_first_to_open_the_driver(device):
    assert run(sys.executable, "-Wignore", "-c", RACING, lookup.built(**device)) == "1\n"


def test_after_a_fork_the_child_is_refused_and_the_parent_goes_on(device):
    before, running, creating, closing, loading = run(
        sys.executable, "-Wignore", "-c", FORKING, lookup.built(**device), cwd=ROOT
    ).splitlines()
    assert before == closing == "ran"
    assert running == creating
    assert running.startswith(f"{NO_DEVICE} The model was loaded before this process was forked")
    assert re.match(f"{NO_DEVICE} Device 'gpu': The .* driver was opened before this process was forked", loading)


def test_a_missing_device_is_a_status_with_a_message(device):
    absent = {"gpu": device["devices"]["gpu"] | {"index": 200}}
    with pytest.raises(RuntimeError, match=r"^Device 'gpu': .*200") as caught:
        load_model(lookup.built(devices=absent))
    assert caught.value.status == NO_DEVICE


def test_two_devices_have_memory_of_their_own(device, opencl):
    devices = {"gpu": device["devices"]["gpu"], "other": opencl["devices"]["gpu"], "idle": {"kind": "opencl"}}
    out = lookup.built(devices=devices, default_device="gpu", on_device=[{"nodes": "mix", "device": "other"}])
    with load_model(out) as model:
        assert list(model.get_devices()) == ["gpu", "other"]
        for n in (5, 0, 40):
            lookup.check(model, n)
    memory = lookup.report(out, "manifest")["memory"]
    assert memory["weights_bytes"] == 0
    assert memory["devices"]["gpu"]["weights_bytes"] == lookup.TABLE.nbytes
    assert lookup.WEIGHTS.nbytes <= memory["devices"]["other"]["weights_bytes"]


def test_equal_kernels_on_two_devices_stay_apart(opencl):
    model = parse("(float[4] x) => (float[4] y) { [a] a = Sin(x) [b] b = Sin(a) [c] y = Sin(b) }")
    devices = {"gpu": {"kind": "opencl"}, "other": {"kind": "opencl"}}
    pins = [{"nodes": "b", "device": "other"}, {"nodes": "c", "device": "cpu"}]
    placement = assert_right(model, {"x": normal(4)}, devices=devices, default_device="gpu", on_device=pins)
    assert sum("sin" in kernel.name for kernel in placement.kernels) == 3


def test_a_size_that_the_host_learns_reaches_the_device(device):
    model = parse(
        """(float[12] x) => (float[?] y) {
            positive = Greater(x, zero)
            kept = Compress(x, positive)
            sums = CumSum(kept, axis)
            y = Sqrt(sums)
        }""",
        zero=np.float32(0),
        axis=np.int64(0),
    )
    some, none = normal(12), -np.ones(12, np.float32)
    placement = assert_right(model, *({"x": x} for x in (some, some, some, -some, none, none, some)), **device)
    assert "kept" in [copy.tensor for copy in placement.copies]


def test_a_branch_on_sizes_takes_either_way_on_the_device(device):
    model = parse(
        """(float[n, 4] x) => (float[n, 4] y) {
            count = Size(x)
            is_large = Greater(count, eight)
            y = If(is_large) <
                then_branch = large () => (b) { a = MatMul(x, w) b = MatMul(a, w) },
                else_branch = small () => (d) { c = CumSum(x, axis) d = MatMul(c, w) }
            >
        }""",
        eight=np.int64(8),
        axis=np.int64(1),
        w=normal(4, 4),
    )
    cases = ({"x": normal(n, 4, seed=seed)} for seed, n in enumerate([2, 2, 5, 5, 2, 5]))
    placement = assert_right(model, *cases, dims={"n": {"min": 1, "max": 5}}, **device)
    assert {node.device for node in placement.nodes if node.op == "MatMul"} == {"gpu"}


def test_nothing_is_replayed_inside_a_loop_or_in_a_profile(emulator, emulated_cuda):
    model = parse(
        """(float[4, 4] start, float[5, 4, 4] xs) => (float[4, 4] y) {
            y = Scan(start, xs) <num_scan_inputs = 1, body = step (float[4, 4] state, float[4, 4] x) => (next) {
                product = MatMul(state, x)
                next = MatMul(x, product)
            }>
        }"""
    )
    with emulator.watched() as calls:
        assert_right(model, *[{"start": normal(4, 4), "xs": normal(5, 4, 4)}] * 3, **emulated_cuda)
    assert calls["cuLaunchKernel"] >= 3 * 5 * 2
    assert calls["cuGraphLaunch"] <= 3 * 2, "only what comes before and after the loop may be replayed"

    with load_model(lookup.built(**emulated_cuda)) as library:
        lookup.check(library)
        with emulator.watched() as calls:
            library.profile(lookup.feeds(), runs=5)
    assert calls["cuGraphLaunch"] == 1, "that of the run before the timed ones"


def test_a_profile_has_every_kernel_and_copy(device):
    out = lookup.built(**device, on_device=lookup.BEND_ON_CPU)
    with load_model(out) as model:
        profile = model.profile(lookup.feeds(), runs=3)["kernels"]
        lookup.check(model)
    placement = placement_in(out)
    assert {each["name"] for each in profile} == {kernel.name for kernel in placement.kernels}
    assert sum(each["launches"] for each in profile if "copy_to" in each["name"]) == len(placement.copies) == 5


def test_the_manifest_says_what_is_needed_and_the_gate_counts_it_all(opencl, tmp_path):
    manifest = lookup.report(lookup.built(**opencl, on_device=lookup.BEND_ON_CPU), "manifest")
    assert manifest["requires"]["libraries"] == ["libOpenCL.so.1"]
    (needed,) = manifest["requires"]["devices"]
    assert needed == {
        "name": "gpu",
        "kind": "opencl",
        "index": 0,
        "allow_cpu": True,
        "threads": needed["threads"],
        "float64": False,
    }
    memory = manifest["memory"]
    total, there = memory.pop("total_bytes"), memory.pop("devices")["gpu"]
    assert min(memory["arena_bytes"], there["arena_bytes"]) >= 2 * 40 * 8 * 4
    assert total == sum(memory.values()) + sum(there.values())
    with pytest.raises(GateFailed, match=f"takes {total} bytes"):
        lookup.compile_into(tmp_path, **opencl, on_device=lookup.BEND_ON_CPU, require={"max_memory_bytes": total - 1})


def test_a_bundle_that_leaves_its_device_idle_has_nothing_of_it():
    plain, idle = lookup.built(), lookup.built(devices={"gpu": {"kind": "opencl"}}, default_device="cpu")
    for name in ("libmodel.so", "model.h", "weights.bin", "src/Makefile"):
        assert (idle / name).read_bytes() == (plain / name).read_bytes()
    assert not list(idle.glob("src/**/*device*"))
    assert b"OpenCL" not in (idle / "libmodel.so").read_bytes()
    with load_model(idle) as model:
        assert model.get_devices() == {}


def test_the_library_links_with_no_driver(device):
    need("readelf")
    needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", lookup.built(**device) / "libmodel.so"))
    assert {"libc"} <= set(needed) <= {"libc", "libm", "libpthread", "libdl"}


def test_a_c_program_loads_runs_and_frees_it_under_the_sanitisers(emulated_cuda, opencl, tmp_path):
    flags = "-fsanitize=address,undefined"
    need_gcc_with(flags, "libasan", tmp_path)
    devices = {"gpu": emulated_cuda["devices"]["gpu"], "other": opencl["devices"]["gpu"]}
    built = lookup.built(devices=devices, default_device="gpu", on_device=[{"nodes": "shift", "device": "other"}])
    bundle = shutil.copytree(built, tmp_path / "bundle")
    make(bundle, f"CC=gcc {flags} -fno-sanitize-recover=all")
    client = Path(__file__).with_name("client.c")
    run("gcc", flags, "-Wall", "-Werror", "-I.", client, "libmodel.so", "-Wl,-rpath,$ORIGIN", cwd=bundle)
    printed = run("./a.out", cwd=bundle, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})  # Drivers keep memory.
    got = np.array([float.fromhex(word) for word in re.findall(r"-?0x\S+p\S+", printed)], np.float32)
    assert_same({"y": got}, {"y": np.tanh(lookup.TABLE[[4, 2]] @ lookup.WEIGHTS).ravel()})


def test_make_rebuilds_the_library(device, tmp_path):
    bundle = shutil.copytree(lookup.built(**device), tmp_path / "bundle")
    (bundle / "libmodel.so").unlink()
    make(bundle, "THREADS=0")
    with load_model(bundle, threads=1) as model:
        lookup.check(model)


def test_an_edited_source_is_embedded_again_and_a_failed_build_gives_its_log(opencl, tmp_path):
    bundle = shutil.copytree(lookup.built(**opencl), tmp_path / "bundle")
    make(bundle)
    with (bundle / "src/devices/gpu.cl").open("a") as source:
        source.write("#error spoilt on purpose\n")
    make(bundle)
    with pytest.raises(RuntimeError, match=r"(?s)^Device 'gpu': .* cannot build.*spoilt on purpose") as caught:
        load_model(bundle)
    assert caught.value.status == DEVICE_FAILED


def test_weights_without_the_device_s_section_are_refused(opencl, tmp_path):
    bundle = shutil.copytree(lookup.built(**opencl), tmp_path / "bundle")
    weights = bundle / "weights.bin"
    weights.write_bytes(weights.read_bytes().replace(b"gpu\0", b"tpu\0", 1))
    with pytest.raises(RuntimeError, match="no whole section 'gpu'"):
        load_model(bundle)


def test_damage_to_the_device_s_weights_is_refused(device, tmp_path):
    weights = shutil.copytree(lookup.built(**device), tmp_path / "bundle") / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\7")
    with pytest.raises(RuntimeError, match="section 'gpu' does not match its checksum"):
        load_model(weights.parent)
