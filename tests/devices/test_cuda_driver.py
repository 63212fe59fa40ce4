"""What a bundle asks of NVIDIA's driver, and what it makes of the answers."""

import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from compiler.bundle.load import load_model
from compiler.target.card import open_driver
from tests.bundle.programs import need, run
from tests.support.graphs import normal, parse
from tests.support.running import assert_same, bundle

NO_RESOURCES, NO_DEVICE, DEVICE_FAILED = 6, 9, 10
OUT_OF_MEMORY, LAUNCH_FAILED, SYSTEM_DRIVER_MISMATCH = 2, 719, 803

W, V = normal(8, 24), normal(24, 5)
LAYERS = "(float[n, 8] x) => (y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }"
FIXED, RANGED = {"n": 3}, {"n": {"min": 0, "max": 70}}


def layers(device, dims=FIXED, **spec):
    return bundle(parse(LAYERS, w=W, v=V), dims=dims, **device, **spec)


def assert_runs(library, rows=3, seed=0):
    x = normal(rows, 8, seed=seed)
    assert_same({"y": library.run(None, {"x": x})[0]}, {"y": np.maximum(x @ W, 0) @ V})


def refusal(out):
    with pytest.raises(RuntimeError) as caught:
        load_model(out)
    return caught.value.status, str(caught.value)


@pytest.fixture(scope="module")
def _built():
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def out(_built, emulator):
    """One bundle for sm_86, shared by the tests that change only the emulated card."""
    stack, bundles = _built
    emulator.card.capability = 86
    if not bundles:
        bundles["fixed"] = stack.enter_context(
            layers({"devices": {"gpu": {"kind": "cuda", "arch": "sm_86", "triton": False}}})
        )
    return bundles["fixed"]


def test_a_fixed_run_is_recorded_once_and_replayed_on_new_inputs(emulator, out):
    with load_model(out) as library, emulator.watched() as calls:
        for seed in range(4):
            assert_runs(library, seed=seed)
    graphs = {name: calls[f"cu{name}"] for name in ("GraphCreate", "GraphAddKernelNode", "GraphLaunch", "LaunchKernel")}
    assert graphs == {"GraphCreate": 1, "GraphAddKernelNode": 2, "GraphLaunch": 4, "LaunchKernel": 0}
    assert [calls[f"cu{name}"] for name in ("MemcpyHtoDAsync", "MemcpyDtoHAsync", "StreamSynchronize")] == [4, 4, 4]
    assert calls["cuMemAlloc"] == 0


def test_sizes_are_recorded_when_they_repeat(emulator, emulated_cuda):
    with layers(emulated_cuda, RANGED) as out, load_model(out) as library:
        seen = []
        for seed, rows in enumerate([3, 3, 3, 70, 3, 0, 0, 70, 70]):
            with emulator.watched() as calls:
                assert_runs(library, rows, seed)
            seen.append((rows, calls["cuGraphAddKernelNode"], calls["cuGraphLaunch"], calls["cuLaunchKernel"]))
    assert seen == [
        (3, 0, 0, 2),
        (3, 2, 1, 0),
        (3, 0, 1, 0),
        (70, 0, 0, 2),
        (3, 0, 1, 0),
        (0, 0, 0, 0),
        (0, 0, 0, 0),
        (70, 0, 0, 2),
        (70, 2, 1, 0),
    ]


def test_threads_run_one_model_at_once_and_are_left_without_a_context(cuda):
    together = threading.Barrier(4)

    def work(seed):
        together.wait()
        for rows in (5, 5, 5, 40, 40, seed):
            assert_runs(library, rows, seed)
        current = ctypes.c_void_p()
        return open_driver().cuCtxGetCurrent(ctypes.byref(current)), current.value

    with layers(cuda, RANGED) as out, load_model(out) as library, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(0, None)] * 4


def test_the_callers_own_context_stays_current(emulator, out):
    own, popped = ctypes.c_void_p(1234), ctypes.c_void_p()
    assert (emulator.driver.cuInit(0), emulator.driver.cuCtxPushCurrent_v2(own)) == (0, 0)
    with load_model(out) as library:
        assert_runs(library)
    assert (emulator.driver.cuCtxPopCurrent_v2(ctypes.byref(popped)), popped.value) == (0, own.value)


@pytest.mark.parametrize(("capability", "version", "images"), [(86, 12000, 1), (89, 12000, 1), (120, 13000, 2)])
def test_the_cubin_serves_its_generation_and_the_ptx_later_ones(emulator, out, capability, version, images):
    emulator.card.capability, emulator.card.version = capability, version
    with emulator.watched() as calls, load_model(out) as library:
        assert_runs(library)
        assert library.get_devices() == {"gpu": "Emulated card 0"}
    assert calls["cuModuleLoadData"] == images


def test_ptx_of_the_oldest_arch_runs_on_this_card(cuda):
    with layers({"devices": {"gpu": {"kind": "cuda", "arch": "sm_75"}}}) as out, load_model(out) as library:
        assert_runs(library)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 0}, "There is no CUDA device with the index 0: NVIDIA's driver finds 0"),
        ({"version": 11080}, "needs NVIDIA's driver 525 (CUDA 12.0) or later; this one is for CUDA 11.8."),
        ({"capability": 80}, "This build is for sm_86 or later, and Emulated card 0 is sm_80."),
        ({"capability": 90, "version": 12040}, "too old to compile its PTX for Emulated card 0, which is sm_90."),
    ],
)
def test_a_machine_that_cannot_run_the_build_is_told_why(emulator, out, settings, message):
    for name, value in settings.items():
        setattr(emulator.card, name, value)
    status, said = refusal(out)
    assert status == NO_DEVICE and said.startswith("Device 'gpu': ") and message in said


@pytest.mark.parametrize(
    ("driver", "message"),
    [("no-such-libcuda.so", "cannot be loaded: no-such-libcuda.so"), ("libm.so.6", "or later; this one lacks cuInit.")],
)
def test_a_missing_driver_is_named(out, monkeypatch, driver, message):
    monkeypatch.setenv("KILN_CUDA_DRIVER", driver)
    status, said = refusal(out)
    assert status == NO_DEVICE and message in said


def test_a_driver_that_does_not_start_is_quoted(emulator, out):
    with emulator.watched(lambda function, count: SYSTEM_DRIVER_MISMATCH * (function == "cuInit")):
        status, said = refusal(out)
    assert status == NO_DEVICE and said.endswith("(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH).")


def test_the_index_chooses_among_the_cards(emulator):
    with layers({"devices": {"gpu": {"kind": "cuda", "arch": "sm_90", "index": 1, "triton": False}}}) as out:
        assert "index 1: NVIDIA's driver finds 1" in refusal(out)[1]
        emulator.card.devices = 2
        with load_model(out) as library:
            assert library.get_devices() == {"gpu": "Emulated card 1"}


def test_a_full_card_is_told_how_much_was_wanted(emulator, out):
    with emulator.watched(lambda function, count: OUT_OF_MEMORY * (function == "cuMemAlloc")):
        status, said = refusal(out)
    assert status == NO_RESOURCES and "could not allocate" in said and "bytes on Emulated card 0" in said


def test_whichever_call_fails_is_reported_and_nothing_is_kept(emulator, out):
    def life():
        with load_model(out) as library:
            assert_runs(library)
            library.profile({"x": normal(3, 8)}, runs=1)

    def held():
        gc.collect()
        return emulator.card.live

    before = held()
    gc.freeze()  # Otherwise each of the many collections would visit all that earlier tests have left.
    with emulator.watched() as calls:
        life()
    assert held() == before

    cannot_fail = ("Destroy", "Free", "FreeHost", "Unload", "Release", "PushCurrent", "PopCurrent")
    points = [(name, n + 1) for name, count in calls.items() if not name.endswith(cannot_fail) for n in range(count)]
    assert {"cuLaunchKernel", "cuGraphLaunch", "cuGraphInstantiateWithFlags"} <= {name for name, _ in points}
    for point in points:
        with (
            emulator.watched(lambda *call, point=point: OUT_OF_MEMORY * (call == point)),
            pytest.raises(RuntimeError, match=r"Device 'gpu': CUDA could not .*CUDA_ERROR_OUT_OF_MEMORY"),
        ):
            life()
        assert held() == before, point


@pytest.mark.parametrize("failing", ["cuGraphAddKernelNode", "cuGraphInstantiateWithFlags", "cuStreamSynchronize"])
def test_a_run_that_the_driver_failed_leaves_the_model_usable(emulator, out, failing):
    with load_model(out) as library:
        with (
            emulator.watched(lambda function, count: LAUNCH_FAILED * (function == failing)),
            pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_FAILED") as caught,
        ):
            assert_runs(library)
        assert caught.value.status == DEVICE_FAILED
        assert_runs(library, seed=1)


def test_a_bundle_rebuilt_from_its_source_finds_the_driver_by_name_and_passes_its_selftest(emulator, emulated_cuda):
    need("make", "gcc")
    environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(emulator.folder)}
    with layers(emulated_cuda, verify={}, require={"verified": "native"}) as out:
        run("make", "-B", "-C", out / "src", env=environment)
        (rebuilt,) = out.glob("src/*.so")
        rebuilt.replace(out / rebuilt.name)
        assert "passed" in run(out / "selftest", cwd=out, env=environment)
