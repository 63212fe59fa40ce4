"""Runs a model through the compiler, and holds the results against the oracle or against given values.

`TEST_TARGET=aarch64 pytest tests/ops` runs the operators' tests for another target, under an emulator or Wine.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from compiler.bundle.load import load_model
from compiler.frontend import import_model
from compiler.ir.evaluate import evaluate
from compiler.pipeline import compile_model
from compiler.placement.float16 import keep_float32
from compiler.spec import Placement, parse_spec
from compiler.target import probe_host
from compiler.verify.compare import Expected, Limits, holds_floats, largest_finite, match
from compiler.verify.oracle.answers import Refusal, consult
from compiler.verify.running.subject import load_for_trial

HOST = probe_host().describe()
TIGHT = Limits(rtol=1e-4, atol=1e-5)


@contextmanager
def saved(model):
    with TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")


def spec_of(**fields):
    return parse_spec({"target": os.environ.get("TEST_TARGET", HOST), **fields})


def imported(model, **spec):
    with saved(model) as path:
        return import_model(path, spec_of(**spec))


@contextmanager
def bundle(model, **spec):
    """The folder of the model's bundle. It is verified only if the spec says so."""
    with saved(model) as path, TemporaryDirectory() as out:
        compile_model(path, spec_of(**{"verify": False, **spec}), Path(out))
        yield Path(out)


def loaded(out):
    """On two threads. A library for another machine is run as verification runs it."""
    requires = json.loads((out / "manifest.json").read_bytes())["requires"]
    is_ours = (requires["os"], requires["arch"]) == ("linux", HOST["arch"])
    return load_model(out, threads=2) if is_ours else load_for_trial(out)


@contextmanager
def compiled(model, **spec):
    """The model's library, loaded."""
    with bundle(model, **spec) as out, loaded(out) as library:
        yield library


def placement_in(out):
    return Placement.model_validate_json((out / "placement.json").read_bytes())


def interpret(module, feeds):
    """The outputs by the numpy evaluator, which constant folding uses."""
    arrays = [np.asarray(feeds[port.name]) for port in module.signature.inputs]
    shapes = [zip(port.type.shape, array.shape) for port, array in zip(module.signature.inputs, arrays)]
    dims = {size: extent for pairs in shapes for size, extent in pairs if size in module.signature.dims}
    results = evaluate(keep_float32(module.main).expand(), dict(zip(module.main.inputs, arrays)), dims)
    return {port.name: result for port, result in zip(module.signature.outputs, results)}


def oracle(model, feeds):
    with saved(model) as path:
        (answer,) = consult(path, [feeds], [output.name for output in model.graph.output]).answers
    assert not isinstance(answer, Refusal), answer.reason
    return answer


def fault_of(got, want, limits):
    """Here `atol` is a share of the largest value, since a test's bins and sums may be 0 but for rounding."""
    spread = limits.atol * largest_finite(want) if holds_floats(want) else 0
    return match(got, Expected.within(want, Limits(limits.rtol, 0), spread)).fault


def assert_same(got, want, limits=TIGHT):
    assert list(got) == list(want)
    faults = {name: fault for name in want if (fault := fault_of(got[name], np.asarray(want[name]), limits))}
    assert not faults, faults


def assert_right(model, *cases, want=None, limits=TIGHT, **spec):
    """The model gives the oracle's outputs on each set of feeds, or `want`, a list of arrays, on the only one.

    It must do so both in the evaluator and as a library. Returns the placement."""
    module = imported(model, **spec)
    names = [output.name for output in model.graph.output]
    with bundle(model, **spec) as out, loaded(out) as library:
        for feeds in cases:
            expected = oracle(model, feeds) if want is None else dict(zip(names, want, strict=True))
            assert_same(interpret(module, feeds), expected, limits)
            assert_same(dict(zip(names, library.run(None, feeds), strict=True)), expected, limits)
        return placement_in(out)
