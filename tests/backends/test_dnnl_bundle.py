"""A bundle that uses oneDNN: what it makes and when, its threads, and what it carries."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from compiler.bundle.load import load_model
from tests.backends.onednn import DNNL_FIRST, feeds_at, run_apart
from tests.bundle.programs import need, run
from tests.support.graphs import Graph, normal
from tests.support.running import assert_same, bundle, oracle, placement_in


def network():
    """Two regions on dnnl, with a native kernel between them."""
    graph = Graph()

    def step(op, *operands, **attributes):
        return graph.node(op, *operands, keep=False, **attributes)

    def conv(x, channels, seed):
        return step("Conv", x, normal(32, channels, 3, 3, seed=seed) / np.float32(16), normal(32), pads=[1] * 4)

    stem = step("Relu", conv(graph.input(normal(2, 8, 12, 12), ["n", 8, 12, 12]), 8, 0))
    pooled = step("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2])
    block = step("Relu", step("Add", conv(step("Relu", conv(pooled, 32, 1)), 32, 2), pooled))
    gated = step("Mul", block, step("Sigmoid", step("GlobalAveragePool", block)))
    features = step("Flatten", step("Erf", step("BatchNormalization", gated, *[abs(normal(32))] * 4)))
    graph.node("Gemm", features, normal(10, 32 * 6 * 6), transB=1)
    return graph


GRAPH = network()


def at(n):
    return feeds_at(GRAPH, {"n": n})


def assert_right(outputs, n):
    want = oracle(GRAPH.model(), at(n))
    assert_same(dict(zip(want, outputs, strict=True)), want)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """The folder in which it was compiled is gone."""
    with bundle(GRAPH.model(), **DNNL_FIRST, dims={"n": {"min": 1, "max": 12}}, verify=True) as first:
        return shutil.copytree(first, tmp_path_factory.mktemp("dnnl") / "moved")


def test_a_second_run_makes_nothing_and_reorders_only_at_the_edges(out):
    logged = run_apart(out, [at(2), at(2)])
    assert_right(logged.outputs[1], 2)
    assert [event.primitive for event in logged.events[1]] == [
        *("reorder", "convolution", "pooling", "convolution", "convolution", "pooling", "eltwise", "binary"),
        *("batch_normalization", "reorder", "matmul"),
    ]
    assert {event.action for event in logged.events[1]} == {"exec"}
    assert "post-ops:sum" in logged.events[1][4].attributes
    assert len(logged.executed(0)) >= len(logged.executed(1)) + 3  # The filters are packed.


def test_primitives_are_kept_for_the_latest_eight_sizes(out):
    sizes = [*range(1, 9), 1, 9, 1, 2]
    logged = run_apart(out, [at(n) for n in sizes])
    makes = [any(event.action.startswith("create") for event in events) for events in logged.events]
    assert makes == [True] * 8 + [False, True, False, True]
    for outputs, n in list(zip(logged.outputs, sizes))[-4:]:
        assert_right(outputs, n)


@pytest.mark.parametrize("threads", [1, 3])
def test_it_has_the_contexts_threads_and_full_precision_whatever_the_environment_says(out, threads):
    logged = run_apart(out, [at(5)], threads, OMP_NUM_THREADS="7", ONEDNN_DEFAULT_FPMATH_MODE="BF16")
    assert re.findall(r"nthr:(\d+)", logged.text) == [str(threads)]
    assert "fpmath:bf16" not in logged.text
    assert_right(logged.outputs[0], 5)


def test_threads_run_it_at_once_and_take_over_each_others_contexts(out):
    sizes = [1 + number % 3 for number in range(48)]
    cases = {n: at(n) for n in set(sizes)}
    with load_model(out, threads=2) as model:
        for _ in range(2):
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(lambda n: model.run(None, cases[n]), sizes))
            for position, outputs in enumerate(results):
                np.testing.assert_array_equal(outputs[0], results[position % 3][0])
    for outputs, n in zip(results[:3], sizes):
        assert_right(outputs, n)


def in_python(out, script):
    start = "import os, sys, numpy as np; sys.path.insert(0, sys.argv[1]); from model import Model\n"
    return run(sys.executable, "-c", f"{start}feeds = {{'x0': np.ones((3, 8, 12, 12), 'f')}}\n{script}", out)


def test_contexts_share_the_packed_weights(out, monkeypatch):
    monkeypatch.setenv("ONEDNN_VERBOSE", "1")
    script = """
model = Model(threads=1)
model.run(None, feeds)
busy = model._borrow_context()
print("another", flush=True)
model.run(None, feeds)
"""
    first, second = (part.count("exec,cpu,reorder") for part in in_python(out, script).split("another"))
    assert first >= 5
    assert second == 2


def test_it_works_after_a_fork(out):
    script = """
import signal
model = Model(threads=2)
before = model.run(None, feeds)[0]
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if np.array_equal(model.run(None, feeds)[0], before) else 1)
print("child", os.wait()[1], "parent", np.array_equal(model.run(None, feeds)[0], before))
"""
    assert "child 0 parent True" in in_python(out, script)


@pytest.mark.parametrize("close", ["model.close()", "with ThreadPoolExecutor() as pool: pool.submit(model.close)"])
def test_a_fork_is_safe_after_the_model_is_closed_on_any_thread(out, close):
    script = f"""
import signal
from concurrent.futures import ThreadPoolExecutor
model = Model(threads=2)
before = model.run(None, feeds)[0]
{close}
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if np.array_equal(Model(threads=2).run(None, feeds)[0], before) else 1)
print("child", os.wait()[1])
"""
    assert "child 0" in in_python(out, script)


@pytest.mark.parametrize(
    "setting", [{"OMP_DYNAMIC": "true"}, {"OMP_THREAD_LIMIT": "2"}, {"OMP_MAX_ACTIVE_LEVELS": "0"}]
)
def test_it_is_right_where_openmp_would_grant_fewer_threads(out, setting):
    assert_right(run_apart(out, [at(12)], 48, **setting).outputs[0], 12)


def test_closing_gives_the_memory_back(out):
    """One model keeps some 150 KB of packed weights alone."""
    script = """
import ctypes, gc
class Usage(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "a b c d mapped e f allocated g h".split()]
mallinfo = ctypes.CDLL(None).mallinfo
mallinfo.restype = Usage
def used_after(count):
    for _ in range(count):
        with Model(threads=1) as model:
            model.run(None, feeds)
    gc.collect()
    return mallinfo().allocated + mallinfo().mapped
print(-used_after(5) + used_after(40))
"""
    assert int(in_python(out, script)) < 40 * 1000


def test_it_carries_onednn_and_names_the_rest(out):
    assert {path.name for path in out.glob("lib/dnnl/*")} == {"libdnnl.so.3", "LICENSE", "THIRD-PARTY-PROGRAMS"}
    manifest = json.loads((out / "manifest.json").read_bytes())
    assert {"libgomp.so.1", "libstdc++.so.6", "libgcc_s.so.1"} <= set(manifest["requires"]["libraries"])
    assert [region.backend for region in placement_in(out).regions] == ["dnnl", "native", "dnnl"]
    assert "exec,cpu,convolution" in run("./selftest", cwd=out, env={"ONEDNN_VERBOSE": "1"})


def test_it_builds_from_its_own_sources(out, tmp_path):
    need("make", "gcc")
    copy = shutil.copytree(out, tmp_path / "copy")
    run("make", "-C", copy / "src", "CC=gcc", "CFLAGS=-O1 -Wall -Werror=implicit-function-declaration")
    shutil.move(copy / "src/libmodel.so", copy / "libmodel.so")
    run("./selftest", cwd=copy)
