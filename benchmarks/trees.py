"""Times a forest and two boosted models against onnxruntime and TL2cgen, each through its Python call.

    python -m benchmarks.trees FOLDER [--threads 1,2] [--peer-python PYTHON]

`export_trees.py` writes FOLDER. One library serves every number of rows. A single row is timed twice: as the same row
each time, which the branch predictor learns, and as a new row each time. TL2cgen runs in the environment of PYTHON, and
gives only the probabilities. It exits with 1 if any case is less than twice as fast as onnxruntime.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.tree_cases import cases, seconds_per_call
from benchmarks.turns import median_ratio
from compiler.bundle.load import load_model
from compiler.ir.types import Labels
from compiler.pipeline import compile_model
from compiler.spec import duration, parse_spec
from compiler.target import probe_host
from compiler.verify.oracle.labels import as_tensor

MODELS = "forest", "xgboost", "lightgbm"
LEAST_SPEED_UP = 2
ROUNDS = 5


def compile_for_any_rows(model: Path, out: Path) -> float:
    """Compiles and verifies the model with no sizes, and returns the seconds that this took."""
    start = time.perf_counter()
    compile_model(model, parse_spec({"target": probe_host().describe()}), out)
    return time.perf_counter() - start


def open_onnxruntime(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def require_agreement(ours: list[Any], theirs: list[Any]) -> None:
    """The labels must be the same, except where the two classes tie."""
    got, want = (as_tensor(outputs[1], Labels("maps", (0, 1))) for outputs in (ours, theirs))
    np.testing.assert_allclose(got, want, atol=1e-5)
    is_decided = np.abs(want[:, 1] - 0.5) > 1e-5
    np.testing.assert_array_equal(ours[0][is_decided], theirs[0][is_decided])


def race(name: str, rows: np.ndarray, runs: list[Callable[..., Any]], peer: subprocess.Popen[str]) -> float:
    """Prints a line for each case, and returns the lowest speed-up. `runs` are our `run` and onnxruntime's."""

    def peers_turn(case: str) -> float:
        print(case, file=peer.stdin, flush=True)
        if not (line := peer.stdout.readline()):
            raise RuntimeError(f"TL2cgen's process ended with the status {peer.wait()}.")
        return float(line)

    require_agreement(*(run(None, {"X": rows}) for run in runs))
    speed_ups = []
    for case, batches in cases(rows).items():
        feeds = [{"X": batch} for batch in batches]
        turns = [*(partial(seconds_per_call, partial(run, None), feeds) for run in runs), partial(peers_turn, case)]
        ours, theirs, peers = zip(*([turn() for turn in turns] for _ in range(ROUNDS)))
        speed_ups.append(median_ratio(theirs, ours))
        times = " | ".join(duration(median(each)) for each in (ours, theirs, peers))
        print(f"| {name} | {case} | {times} | {speed_ups[-1]:.2f}x |", flush=True)
    return min(speed_ups)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=lambda text: list(map(int, text.split(","))), default=[1, 2])
    parser.add_argument("--peer-python", default="build/trees-env/bin/python")
    args, speed_ups, notes = parser.parse_args(), [], []
    rows = np.load(args.folder / "rows.npy")
    print("| Model, threads | Case | Tensorkiln | onnxruntime | TL2cgen | Against onnxruntime |\n" + "|---" * 6 + "|")
    for name in MODELS:
        model = args.folder / f"{name}.onnx"
        with TemporaryDirectory() as out:
            notes.append(f"{name} in {compile_for_any_rows(model, Path(out)):.1f} s")
            for threads in args.threads:
                command = [args.peer_python, "-m", "benchmarks.tree_cases", model.with_suffix(".so"), str(threads)]
                with (
                    subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
                    load_model(Path(out), threads) as library,
                ):
                    runs = [library.run, open_onnxruntime(model, threads).run]
                    speed_ups.append(race(f"{name}, {threads}", rows, runs, peer))
    print(f"\nCompiled and verified: {', '.join(notes)}.")
    return int(min(speed_ups) < LEAST_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
