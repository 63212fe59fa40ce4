"""Measures what it costs to compile with no spec.

    python -m benchmarks.open_sizes ZOO [--threads 1,2] [--target T]

MiniLM with open sizes takes turns with its build for each fixed size, and with onnxruntime. Then a new process runs
attention of open length once, and reports its peak memory. The command exits with 1 if a figure misses its bar.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx.parser

from benchmarks import peers
from benchmarks.machine import cpu_name
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import arguments
from compiler.bundle.load import load_model
from compiler.pipeline import compile_model
from compiler.spec import parse_spec

MOST_LOSS = 1.1
SHAPES = {(1, 8): 15, (1, 128): 15, (32, 128): 7}  # Each has its number of rounds.
MOST_MIB = {4: 150, 16_384: 600}

_ATTENTION = """<ir_version: 10, opset_import: ["": 21]>
attention (float[1,8,L,64] q, float[1,8,L,64] k, float[1,8,L,64] v) => (float[1,8,L,64] y) {
    t = Transpose<perm=[0,1,3,2]>(k)
    s = MatMul(q, t)
    p = Softmax(s)
    y = MatMul(p, v)
}"""
_PEAK = """
import re, sys
import numpy as np
from bundle import Model
feeds = {name: np.ones((1, 8, int(sys.argv[1]), 64), np.float32) for name in "qkv"}
assert np.allclose(Model().run(None, feeds)[0], 1)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def built(model: Path, bundle: Path, **spec: object) -> Path:
    bundle.mkdir()
    compile_model(model, parse_spec({"verify": False, **spec}), bundle)
    return bundle


def race_minilm(folder: Path, scratch: Path, target: object, thread_counts: list[int]) -> bool:
    model, example, meets_bars = folder / "model.onnx", np.load(folder / "inputs.npz"), True
    open_bundle = built(model, scratch / "open", target=target)
    for shape, rounds in SHAPES.items():
        feeds = {name: np.resize(array, shape) for name, array in example.items()}
        fixed = built(model, scratch / str(shape), target=target, shapes={name: list(shape) for name in feeds})
        for threads in thread_counts:
            with load_model(open_bundle, threads) as first, load_model(fixed, threads) as second:
                runs = [
                    *(partial(x.run, None, feeds) for x in (first, second)),
                    peers.onnxruntime(model, feeds, threads),
                ]
                np.testing.assert_allclose(runs[0]()[0], runs[2]()[0], atol=1e-4)
                ours, when_fixed, theirs = zip(*([turn(run) for run in runs] for _ in range(rounds)))
            loss, lead = median_ratio(ours, when_fixed), median_ratio(theirs, ours)
            print(f"MiniLM at {shape}, {threads} threads: {loss:.2f} of the time when fixed, {lead:.2f}x onnxruntime")
            meets_bars &= loss <= MOST_LOSS and lead > 1
    return meets_bars


def weigh_attention(scratch: Path, target: object) -> bool:
    onnx.save(onnx.parser.parse_model(_ATTENTION), scratch / "attention.onnx")
    built(scratch / "attention.onnx", scratch / "bundle", target=target)
    meets_bars = True
    for length, most in MOST_MIB.items():
        peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, str(length)], cwd=scratch)) / 1024
        print(f"Attention at length {length}: the process peaks at {peak:.0f} MiB")
        meets_bars &= peak < most
    return meets_bars


def main() -> int:
    args = arguments(__doc__)
    print(cpu_name())
    with TemporaryDirectory() as temporary:
        is_fast = race_minilm(args.zoo / "minilm", Path(temporary), args.target, args.threads)
        return int(not (weigh_attention(Path(temporary), args.target) and is_fast))


if __name__ == "__main__":
    sys.exit(main())
