"""Times each file of the corpus beside onnxruntime, on one thread, as it is compiled with no spec.

    python -m benchmarks.corpus.speed FOLDER [NAME ...] [--rounds 5] [--tune SECONDS]

A file's ratio is the geometric mean over its smallest, middle and largest case, and `worst` is the least of the three.
With `--tune`, it is compiled a second time and tuned on the middle case, and the last column is the gain on that case.
`run.py` checks the results, so nothing is verified here.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import peers
from benchmarks.machine import cpu_name
from benchmarks.others import Feeds, samples_in
from benchmarks.turns import median_ratio, turn
from compiler.bundle.load import load_model
from compiler.pipeline import compile_model
from compiler.runtime import Model
from compiler.spec import parse_spec
from compiler.target import probe_host

LEAST_RATIO = 1.05
_TURN_SECONDS = 0.05


def built(folder: Path, bundle: Path, samples: Path | None = None, **fields: object) -> Model:
    bundle.mkdir()
    spec = parse_spec({"target": probe_host().describe(), "verify": False, **fields})
    compile_model(folder / "model.onnx", spec, bundle, samples=samples)
    return load_model(bundle, threads=1)


def ratio(old: peers.Run, new: peers.Run, rounds: int) -> float:
    """How many times as fast `new` is."""
    return median_ratio(*zip(*([turn(run, 0, _TURN_SECONDS) for run in (old, new)] for _ in range(rounds))))


def three_cases(folder: Path) -> Sequence[Feeds]:
    cases = sorted(samples_in(folder / "samples.npz"), key=lambda feeds: sum(x.size for x in feeds.values()))
    return [cases[0], cases[len(cases) // 2], cases[-1]]


def race(folder: Path, args: argparse.Namespace) -> tuple[list[float], float | None]:
    """Returns the ratio to onnxruntime on each case, and what tuning gains."""
    cases, theirs = three_cases(folder), peers.onnxruntime_session(folder / "model.onnx", threads=1)
    with TemporaryDirectory() as temporary, built(folder, Path(temporary, "untuned")) as ours:
        ratios = [ratio(*(partial(each.run, None, feeds) for each in (theirs, ours)), args.rounds) for feeds in cases]
        if not args.tune:
            return ratios, None
        np.savez(samples := Path(temporary, "middle.npz"), **cases[1])
        with built(folder, Path(temporary, "tuned"), samples, tune={"seconds": args.tune, "threads": 1}) as tuned:
            return ratios, ratio(*(partial(each.run, None, cases[1]) for each in (ours, tuned)), 3 * args.rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", type=float, metavar="SECONDS")
    args = parser.parse_args()
    print(f"{cpu_name()}\n{'file':27}{'onnxruntime':>12}{'worst':>8}{'tuned' if args.tune else '':>8}")
    means, gains = [], []
    for name in args.names or sorted(path.parent.name for path in args.folder.glob("*/samples.npz")):
        ratios, gain = race(args.folder / name, args)
        means.append(statistics.geometric_mean(ratios))
        gains += [gain] if gain else []
        print(f"{name:27}{means[-1]:>11.2f}x{min(ratios):>7.2f}x{f'{gain:.3f}' if gain else '':>8}", flush=True)
    tuned = f"{statistics.geometric_mean(gains):>16.3f}" if gains else ""
    print(f"{'geometric mean':27}{statistics.geometric_mean(means):>11.2f}x{tuned}")
    return int(min(means) < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
