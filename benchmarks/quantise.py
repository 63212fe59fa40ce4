"""Quantises four models of the zoo to int8, and holds the result against the peers in float32 and in their own int8.

    python -m benchmarks.quantise ZOO [NAME ...] --quantised FOLDER [--threads 1,2] [--rounds 5] [--target T]

`export_quantised.py` writes FOLDER. Similarity is the cosine with the float model's output on inputs that no quantiser
was given: of all of them together, and of the worst. Size is that of the weights over that of the float file. Speed is
over the faster of onnxruntime and OpenVINO in float32, in the same round. The command exits with 1 if a bar is missed.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import peers
from benchmarks.machine import cpu_name
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import arguments
from compiler.bundle.load import load_model
from compiler.pipeline import compile_model
from compiler.spec import parse_spec
from compiler.target import resolve_target

OURS, FLOAT_PEERS = "Tensorkiln", ("onnxruntime", "openvino")
LEAST_SIMILARITY, MOST_SIZE = 0.99, 0.3
LEAST_SPEED, LEAST_SPEED_WITH_VNNI = 1.6, 2.5


def cases_in(path: Path) -> list[peers.Feeds]:
    cases: dict[str, peers.Feeds] = defaultdict(dict)
    for key, array in np.load(path).items():
        number, _, name = key.partition("/")
        cases[number][name] = array
    return list(cases.values())


def results(run: peers.Run, feeds: peers.Feeds, cases: Sequence[peers.Feeds]) -> np.ndarray:
    """Returns the first output for each case, as a row. The run reads `feeds`, so each case is put in there."""
    rows = []
    for case in cases:
        feeds.update(case)
        rows.append(run()[0].astype(float).ravel())
    return np.stack(rows)


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def build(model: Path, given: Path, bundle: Path, target: object) -> None:
    shapes = {name: list(array.shape) for name, array in cases_in(given / "unseen.npz")[0].items()}
    spec = parse_spec({"target": target, "precision": "int8", "shapes": shapes})
    compile_model(model, spec, bundle, samples=given / "samples.npz")


def race(
    model: Path, given: Path, bundle: Path, threads: int, args: argparse.Namespace
) -> Iterator[tuple[str, list[float]]]:
    """Yields each quantiser's similarity, its worst one, its size, its milliseconds and its speed."""
    cases = cases_in(given / "unseen.npz")
    feeds = dict(cases[0])
    with load_model(bundle, threads) as library:
        floats = {peer: getattr(peers, peer)(model, feeds, threads) for peer in FLOAT_PEERS}
        sides: dict[str, tuple[peers.Run, Path]] = {
            OURS: (partial(library.run, None, feeds), bundle / "weights.bin"),
            "onnxruntime int8": (
                peers.onnxruntime(given / "onnxruntime.onnx", feeds, threads),
                given / "onnxruntime.onnx",
            ),
            "NNCF in OpenVINO": (peers.openvino(given / "nncf.xml", feeds, threads), given / "nncf.bin"),
        }
        runs = floats | {who: run for who, (run, _) in sides.items()}
        clock = time.process_time if args.processor_time else time.perf_counter
        took = [{who: turn(run, clock=clock) for who, run in runs.items()} for _ in range(args.rounds)]
        fastest = [min(each[peer] for peer in args.against) for each in took]
        want = results(floats["onnxruntime"], feeds, cases)
        for who, (run, file) in sides.items():
            got, own = results(run, feeds, cases), [each[who] for each in took]
            accuracy = cosine(got, want), min(map(cosine, got, want))
            size = file.stat().st_size / model.stat().st_size
            yield who, [*accuracy, size, statistics.median(own) * 1e3, median_ratio(fastest, own)]


def main() -> int:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--quantised", type=Path, required=True)
    own.add_argument("--rounds", type=int, default=5)
    own.add_argument("--against", nargs="+", choices=FLOAT_PEERS, default=FLOAT_PEERS, help="the peers in float32")
    own.add_argument("--processor-time", action="store_true", help="for one thread on a machine that is not quiet")
    own.add_argument("--bundles", type=Path, help="keep the bundles in this folder, and use those that it has")
    args = arguments(__doc__, own)
    speeds: dict[tuple[int, str], list[float]] = defaultdict(list)
    is_met = True
    print(f"{cpu_name()}\n{'model':<12}{'threads':>8}  {'quantiser':<18}similarity   worst    size       ms   speed")
    with TemporaryDirectory() as temporary:
        for name in (name for name in args.names if (args.quantised / name).exists()):
            model, bundle = args.zoo / name / "model.onnx", (args.bundles or Path(temporary)) / name
            if not (bundle / "manifest.json").exists():
                bundle.mkdir(parents=True)
                build(model, args.quantised / name, bundle, args.target)
            for threads in args.threads:
                for who, figures in race(model, args.quantised / name, bundle, threads, args):
                    row = "{:>10.4f}{:>8.4f}{:>8.3f}{:>9.2f}{:>7.2f}x".format(*figures)
                    print(f"{name:<12}{threads:>8}  {who:<18}{row}", flush=True)
                    similarity, _, size, _, speed = figures
                    speeds[threads, who].append(speed)
                    is_met &= who != OURS or (similarity >= LEAST_SIMILARITY and size <= MOST_SIZE)
    has_vnni = any("vnni" in key for key in resolve_target(args.target).keys)
    for (threads, who), each in speeds.items():
        print(f"{'geomean':<12}{threads:>8}  {who:<18}{(mean := statistics.geometric_mean(each)):>42.2f}x")
        is_met &= who != OURS or mean >= (LEAST_SPEED_WITH_VNNI if has_vnni else LEAST_SPEED)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
