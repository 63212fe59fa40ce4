"""The same request gives the same bytes, whatever the folder, the hash seed and the number of threads."""

import json
import os
import sys
from pathlib import Path

import onnx

from compiler.target import PRESETS
from tests.bundle.programs import run
from tests.bundle.test_build import ANSWER, EVIDENCE, contents
from tests.cross.test_emulation import RELU
from tests.lower.test_dots import dequantised_network
from tests.support.kernels import compile_library
from tests.support.networks import convnet, transformer

SCRIPT = """
import json, os, pathlib, sys
os.sched_setaffinity(0, json.loads(sys.argv[1]))
from compiler.pipeline import compile_model
from compiler.spec import parse_spec
for name, spec in json.loads(sys.argv[2]).items():
    (out := pathlib.Path(sys.argv[3], name)).mkdir(parents=True)
    compile_model(pathlib.Path(name + ".onnx"), parse_spec(spec), out)
"""


def test_the_same_request_gives_the_same_bytes(tmp_path):
    compile_library(ANSWER, PRESETS["wasm32"], tmp_path / "first.wasm")  # Its libc is built here, without a time limit.
    requests = {
        "levels": (convnet().model, {**convnet().spec, "target": ["x86-64-v2", "x86-64-v4"]}),
        "wasm": (transformer().model, {**transformer().spec, "target": "wasm32"}),
        "arm": (dequantised_network().model(), {"target": "graviton3"}),
        **{name: (RELU, {"target": f"x86-64-v2-{name}"}) for name in ("windows", "macos")},
    }
    specs = json.dumps({name: {**spec, "verify": False} for name, (_, spec) in requests.items()})
    cpus, made = sorted(os.sched_getaffinity(0)), []
    for seed, (folder, allowed) in enumerate({"a": cpus[:1], "some where/é %d": cpus}.items(), 1):
        (here := tmp_path / folder).mkdir(parents=True)
        for name, (model, _) in requests.items():
            onnx.save(model, here / f"{name}.onnx")
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(seed**2))
        changes = {"PYTHONHASHSEED": str(seed), "TMPDIR": str(here), "PYTHONPATH": str(Path(__file__).parents[2])}
        out = here / f"out{seed}"
        run(sys.executable, "-c", SCRIPT, json.dumps(allowed), specs, out, cwd=here, env=os.environ | threads | changes)
        made.append({name: data for name, data in contents(out).items() if Path(name).name not in EVIDENCE})
    assert {"levels/libmodel.so", "wasm/model.wasm", "arm/weights.bin", "arm/placement.json"} < set(made[0])
    assert {"windows/model.dll", "windows/model.lib", "macos/libmodel.dylib"} < set(made[0])
    assert set(made[0]) == set(made[1])
    assert [name for name in made[0] if made[0][name] != made[1][name]] == []
