import json
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from compiler.pipeline import compile_model
from tests.support.running import placement_in, spec_of


class Result(NamedTuple):
    model: Path
    out: Path

    def report(self, name):
        return json.loads((self.out / f"{name}.json").read_bytes())

    @property
    def nodes(self):
        """Each node, by the name of its first output."""
        return {node.outputs[0]: node for node in placement_in(self.out).nodes}

    def precisions(self, *names):
        return {name: (self.nodes[name].precision, self.nodes[name].precision_code) for name in names}


@pytest.fixture
def quantised(tmp_path):
    """Compiles a model with `precision: int8` unless the spec has another, and with these cases as its samples."""
    numbers = count()

    def compile(model, cases=(), *, is_external=False, **spec):
        (folder := tmp_path / str(next(numbers))).mkdir()
        result, samples = Result(folder / "model.onnx", folder / "out"), folder / "samples.npz" if cases else None
        result.out.mkdir()
        onnx.save(model, result.model, save_as_external_data=is_external, location="weights.data", size_threshold=0)
        if samples:
            np.savez(samples, **{f"{n}/{name}": x for n, feeds in enumerate(cases) for name, x in feeds.items()})
        compile_model(result.model, spec_of(**{"precision": "int8", **spec}), result.out, samples=samples)
        return result

    return compile
