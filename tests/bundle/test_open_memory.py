"""A library with open sizes takes the memory that each run needs."""

import json
import shutil
import signal
import threading
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest

from compiler.bundle.load import load_model
from tests.bundle.programs import need, run
from tests.support.graphs import normal, parse
from tests.support.running import bundle, compiled

ATTENTION = parse(
    """(float[1,8,L,64] q, float[1,8,L,64] k, float[1,8,L,64] v) => (float[] y) {
        t = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(q, t)
        p = Softmax(s)
        y = MatMul(p, v) }"""
)

# The sorted values lie in a block, and the size of `y` is decided by data.
REPEATED = parse(
    """(float[n] x, int64[1] times) => (float[] y, int64[] where) {
        count = Shape(x)
        sorted, where = TopK(x, count)
        y = Tile(sorted, times) }"""
)


def memory_of(model, **spec):
    with bundle(model, **spec) as out:
        return json.loads((out / "manifest.json").read_bytes())["memory"]


def repeated(n, times):
    return {"x": normal(n), "times": np.array([times])}


@pytest.fixture(scope="module")
def repeating():
    with bundle(REPEATED, verify={}) as out:
        yield out


@pytest.mark.parametrize("length", [{"max": 32768, "typical": 1}, {"max": 32769, "typical": 128}, 32768])
def test_attention_stores_no_scores_whatever_the_hint(length):
    memory = memory_of(ATTENTION, dims={"L": length})
    assert memory["arena_bytes"] + memory["scratch_bytes_per_thread"] < 160 << 20


@pytest.mark.parametrize("spec", [{}, {"dims": {"L": {"typical": 1}}}])
def test_attention_of_open_length_needs_memory_in_proportion(spec):
    feeds = {name: normal(1, 8, 2048, 64, seed=seed) for seed, name in enumerate("qkv")}
    with bundle(ATTENTION, **spec) as out, load_model(out, 2, max_memory_bytes=12 << 20) as library:
        (y,) = library.run(None, feeds)  # The scores would take 128 MiB.
    scores = feeds["q"][0, 0].astype(float) @ feeds["k"][0, 0].T
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    np.testing.assert_allclose(y[0, 0], shares / shares.sum(axis=1, keepdims=True) @ feeds["v"][0, 0], atol=1e-4)


def test_blocks_and_scratch_follow_sizes_up_and_down(repeating):
    with load_model(repeating, 2) as library:
        for n, times in (3, 2), (50_000, 3), (1, 0), (70_001, 1), (9, 40_000):
            y, where = library.run(None, repeated(n, times))
            np.testing.assert_array_equal(y, np.tile(-np.sort(-normal(n)), times))
            np.testing.assert_array_equal(where, np.argsort(-normal(n), kind="stable"))


def test_the_manifest_says_what_is_open(repeating):
    manifest = json.loads((repeating / "manifest.json").read_bytes())
    assert manifest["dims"] == {"n": {"min": 0, "max": None, "typical": 1024}}
    assert [port["max_shape"] for port in manifest["inputs"] + manifest["outputs"]] == [[None], [1], [None], [None]]
    assert manifest["memory"]["follows_the_run"]
    assert "follows_the_run" not in memory_of(REPEATED, dims={"n": {"max": 9}}, bounds={"y": 99})


def test_a_run_beyond_its_limit_is_refused_whatever_came_before(repeating):
    with load_model(repeating, 1, max_memory_bytes=1 << 20) as library:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"Tile.*needs at least 4\d{6} bytes.*may have 1048576") as caught:
                library.run(None, repeated(10, 100_000))
            assert caught.value.status == 6
            assert library.run(None, repeated(10, 25_000))[0].shape == (250_000,)
            assert library.run(None, repeated(50_000, 1))[0].shape == (50_000,)


def test_by_default_a_run_may_have_no_more_than_the_machine(repeating):
    with load_model(repeating) as library, pytest.raises(RuntimeError, match=r"needs at least \d{15,} bytes"):
        library.run(None, repeated(100_000, 2**29 - 1))


def test_the_specs_limit_holds_in_each_run():
    with compiled(REPEATED, require={"max_memory_bytes": 4 << 20}) as library:
        assert library.run(None, repeated(10, 1000))[0].shape == (10_000,)
        with pytest.raises(RuntimeError, match="raise `max_memory_bytes`"):
            library.run(None, repeated(10, 200_000))


def test_an_output_that_no_memory_can_hold_is_refused():
    model = parse('(uint8[n] x) => (uint8[] y) { y = Einsum<equation="a,b,c,d->abcd">(x, x, x, x) }')
    with compiled(model) as library, pytest.raises(RuntimeError, match="which no memory can hold"):
        library.run(None, {"x": np.zeros(1 << 16, np.uint8)})


CLIENT = r"""
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(int argc, char **argv) {
    kiln_model *model;
    kiln_context *context;
    kiln_context_options options = {sizeof options, .threads = 1};
    assert(!model_load(argv[1], NULL, &model) && !model_context_create(model, &options, &context));
    float x[] = {1, 3, 2}, own[6];
    int64_t times = 2, where[3];
    kiln_tensor in[] = {{x, KILN_FLOAT32, 1, {3}, sizeof x}, {&times, KILN_INT64, 1, {1}, sizeof times}};
    kiln_tensor out[] = {{0}, {where, .capacity = sizeof where}};
    assert(!model_output_shapes(context, in, 2, out, 2) && out[0].shape[0] == -1 && out[0].capacity == 0);

    for (times = 1; times <= 1000; times *= 10) { /* The same tensors are passed again as the last run left them. */
        assert(!model_run(context, in, 2, out, 2) && out[0].shape[0] == 3 * times);
        assert(((float *)out[0].data)[3 * times - 3] == 3 && out[0].capacity == sizeof x * times);
    }
    in[0].data = out[0].data;
    assert(model_run(context, in, 2, out, 2) == KILN_BAD_TENSOR && strstr(model_last_error(), "has lent"));

    in[0].data = x;
    out[0] = (kiln_tensor){own, .capacity = sizeof own};
    times = 3;
    assert(model_run(context, in, 2, out, 2) == KILN_BAD_TENSOR && out[0].shape[0] == 9);
    times = 2;
    for (int runs = atoi(argv[2]); runs--;) assert(!model_run(context, in, 2, out, 2) && own[3] == 3 && own[5] == 1);
    model_context_free(context);
    model_free(model);
}
"""


def test_in_c_an_output_is_lent_or_copied_and_a_repeated_run_allocates_nothing(tmp_path):
    need("gcc", "valgrind")
    with bundle(REPEATED, target="x86-64-v2") as built:
        out = shutil.copytree(built, tmp_path / "bundle")
    (tmp_path / "client.c").write_text(CLIENT)
    run("gcc", "-I", out, tmp_path / "client.c", out / "libmodel.so", f"-Wl,-rpath,{out}", "-o", tmp_path / "client")
    command = "valgrind", "--error-exitcode=9", "--leak-check=full", tmp_path / "client", out / "weights.bin"
    once, often = (run(*command, runs).partition("total heap usage: ")[2].split()[0] for runs in ("1", "20"))
    assert once == often


def test_the_self_test_takes_a_lent_output(repeating):
    assert "large, n = 4096" in run(repeating / "selftest")


@contextmanager
def ctrl_c_soon():
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_or_the_run_options_end_a_run_that_would_take_hours(threads):
    model = parse(
        """(float[n,8] a, float[8,m] b) => (float[] y) {
            s = MatMul(a, b)
            p = Softmax(s)
            t = Transpose(b)
            y = MatMul(p, t) }"""
    )
    long = {"a": np.zeros((1 << 22, 8), np.float32), "b": np.zeros((8, 1 << 18), np.float32)}
    with bundle(model) as out, load_model(out, threads) as library:
        for _ in range(2):
            with ctrl_c_soon(), pytest.raises(KeyboardInterrupt):
                library.run(None, long)
        options, short = onnxruntime.RunOptions(), {"a": normal(2, 8), "b": np.ones((8, 3), np.float32)}
        threading.Timer(0.05, setattr, [options, "terminate", True]).start()
        for feeds in long, short:
            with pytest.raises(RuntimeError) as stopped:
                library.run(None, feeds, options)
            assert stopped.value.status == 11
        (y,) = library.run(None, short)
    np.testing.assert_allclose(y, np.ones((2, 8)), rtol=1e-6)
