"""`Model` in the place of onnxruntime's `InferenceSession`: its calls, its lists, its pickles and its small runs."""

import copy
import pickle
import sys

import numpy as np
import onnxruntime
import pytest

from compiler.bundle.load import load_model
from compiler.runtime import Model
from tests.bundle import toy
from tests.bundle.programs import run
from tests.support.graphs import normal, parse
from tests.support.running import compiled

GOOD = toy.feeds()


def test_run_takes_the_arguments_of_onnxruntime_and_the_keyword_feeds(toy_model):
    (want,) = toy_model.run(["y"], GOOD)
    for (y,) in [
        toy_model.run(output_names=["y"], input_feed=GOOD, run_options=None),
        toy_model.run(["y"], GOOD, onnxruntime.RunOptions()),
        toy_model.run(["y"], feeds=GOOD),
    ]:
        np.testing.assert_array_equal(y, want)
    with pytest.raises(ValueError, match="either input_feed or feeds"):
        toy_model.run(None, GOOD, feeds=GOOD)
    with pytest.raises(ValueError, match="must be a dict"):
        toy_model.run(None)


def test_lists_are_converted_as_onnxruntime_converts_them(toy_model):
    feeds = {"ids": [[1.9, True, 3]], "x": [np.array([0.1, -2, 7])]}
    session = onnxruntime.InferenceSession(toy.model().SerializeToString())
    for got, want in zip(toy_model.run(None, feeds), session.run(None, feeds), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    for bad in 1 << 63, float("nan"), "one":
        with pytest.raises(ValueError, match="'ids' is not an array of int64"):
            toy_model.run(None, feeds | {"ids": [[bad, 0, 0]]})


def test_a_copy_or_a_pickle_is_a_model_of_its_own(toy_bundle):
    with Model(toy_bundle, threads=1) as model:
        others = copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in others:
        assert type(other) is Model
        toy.assert_right(other, GOOD)


def test_a_pickle_loads_in_a_process_that_cannot_import_the_bundle(toy_bundle, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps((load_model(toy_bundle, threads=3), GOOD)))
    script = """
import os, pickle, sys; sys.modules.update(compiler=None); import numpy
before = len(os.listdir("/proc/self/task"))
model, feeds = pickle.load(open("pickle", "rb"))
print(model.run(["y"], feeds)[0].shape, len(os.listdir("/proc/self/task")) - before)"""
    assert run(sys.executable, "-I", "-c", script, cwd=tmp_path) == "(2, 5, 4) 2\n"


def test_repeated_small_runs_are_as_right_and_as_strict_as_the_first():
    table = normal(5)
    graph = parse("(int64[N] i, float[N] x) => (float[N] y) { g = Gather(t, i)  y = Add(g, x) }", t=table)
    with compiled(graph, dims={"N": {"min": 1, "max": 20000}}) as model:
        cases = [{"i": np.arange(n) % 5, "x": normal(n, seed=k)} for n in (3, 20000, 1, 3) for k in range(4)]
        good = cases[-1]
        cases += [good | {"x": normal(6)[::2]}, good | {"i": [4, 3, 2]}, good]
        results = [model.run(None, feeds) for feeds in cases]
        for feeds, (y,) in zip(cases, results):
            np.testing.assert_array_equal(y, table[feeds["i"]] + feeds["x"], strict=True)
        for message, feeds in [
            ("'x' is float64", good | {"x": np.ones(3)}),
            ("'x' has shape", good | {"x": normal(1, 3)}),
            ("no input 'z'", good | {"z": good["x"]}),
            ("'x' is missing", {"i": good["i"], "z": good["x"]}),
            ("out of bounds", good | {"i": np.array([0, 5, 0])}),
        ]:
            with pytest.raises(ValueError, match=message):
                model.run(None, feeds)
            np.testing.assert_array_equal(model.run(None, good)[0], results[-1][0])
