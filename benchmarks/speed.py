"""Times compiled models beside onnxruntime and OpenVINO, and prints the ratios of their speeds.

    python -m benchmarks.speed ZOO [NAME ...] [--threads 1,2] [--rounds 9] [--target T] [--precision P] [--backend B]

ZOO is a folder that an exporter wrote. A machine's speed drifts, so the three take turns, and each round gives one
ratio. A turn begins with a pause, in which the others' threads stop spinning, and with a run that is not timed. The
share of the peak counts the FLOPs of the model as it was submitted, so saved arithmetic can take it over 100%.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import peers
from benchmarks.machine import cpu_name, measure_roofline
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import arguments, compile_for_inputs, tolerance_of
from compiler.bundle.load import load_model
from compiler.spec import Placement
from compiler.verify.compare import Limits, compare

PEERS = ("onnxruntime", "OpenVINO")
_COLUMNS = (*PEERS, "the faster")
_SAME_MODEL = Limits(rtol=0, atol=0.25)  # OpenVINO's rounding of a quantised model stays within this.


def check(run: peers.Run, original: peers.Run, limits: Limits, label: str) -> None:
    for got, want in zip(run(), original(), strict=True):
        if fault := compare(got, want, limits).fault:
            sys.exit(f"{label}: an output {fault}.")


def races(folder: Path, args: argparse.Namespace) -> Iterator[tuple[int, int, dict[str, list[float]]]]:
    """For each number of threads, the model's FLOPs and everybody's seconds in each round."""
    with TemporaryDirectory() as temporary:
        bundle, model = Path(temporary), folder / "model.onnx"
        feeds = compile_for_inputs(folder, bundle, target=args.target, backends=args.backend, precision=args.precision)
        flops = Placement.model_validate_json((bundle / "placement.json").read_bytes()).summary.flops
        for threads in args.threads:
            with load_model(bundle, threads) as library:
                runs = {
                    "ours": partial(library.run, None, feeds),
                    "onnxruntime": peers.onnxruntime(model, feeds, threads),
                }
                check(runs["ours"], runs["onnxruntime"], Limits(**tolerance_of(bundle)), folder.name)
                try:
                    runs["OpenVINO"] = peers.openvino(model, feeds, threads, may_round=args.precision != "float32")
                except RuntimeError as error:
                    print(f"OpenVINO refuses {folder.name}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
                else:
                    check(runs["OpenVINO"], runs["onnxruntime"], _SAME_MODEL, f"{folder.name} in OpenVINO")
                rounds = [{who: turn(run) for who, run in runs.items()} for _ in range(args.rounds)]
            yield threads, flops, {who: [each[who] for each in rounds] for who in runs}


def _columns(ratios: dict[str, float]) -> str:
    return "".join(f"{ratios[peer]:>12.2f}x" if peer in ratios else f"{'refused':>13}" for peer in _COLUMNS)


def main() -> int:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--rounds", type=int, default=9)
    own.add_argument("--backend", action="append", default=[], help="an external one, as in a spec's `backends`")
    own.add_argument("--at-least", type=float, default=1.0, help="exit with 1 if a ratio to onnxruntime is lower")
    args = arguments(__doc__, own)
    peaks = {threads: measure_roofline(threads).flops_per_second for threads in args.threads}
    print(f"{cpu_name()}; peak GFLOP/s: {' / '.join(f'{peak / 1e9:.0f}' for peak in peaks.values())}")
    print(f"{'model':<22}{'threads':>8}{'ms':>10}{'of peak':>9}" + "".join(f"{peer:>13}" for peer in _COLUMNS))
    ratios: dict[tuple[int, str], list[float]] = defaultdict(list)
    for name in args.names:
        for threads, flops, took in races(args.zoo / name, args):
            seconds = statistics.median(took["ours"])
            found = {peer: median_ratio(took[peer], took["ours"]) for peer in PEERS if peer in took}
            found["the faster"] = min(found.values())
            for peer, ratio in found.items():
                ratios[threads, peer].append(ratio)
            speeds = _columns(found)
            share = flops / seconds / peaks[threads]
            print(f"{name:<22}{threads:>8}{seconds * 1e3:>10.2f}{share:>9.0%}{speeds}", flush=True)
    for threads in args.threads:
        means = _columns(
            {peer: statistics.geometric_mean(each) for peer in _COLUMNS if (each := ratios[threads, peer])}
        )
        print(f"{'geometric mean':<22}{threads:>8}{'':>19}{means}")
    return int(any(min(ratios[threads, "onnxruntime"]) < args.at_least for threads in args.threads))


if __name__ == "__main__":
    sys.exit(main())
