"""Compiles each model with and without tuning, and races the two libraries anew, apart from the tuner's own timings.

python -m benchmarks.tuning ZOO [NAME ...] [--seconds 60] [--threads 1] [--rounds 15] [--target T]
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.machine import cpu_name
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import arguments, compile_for_inputs
from compiler.bundle.load import load_model
from compiler.spec import Tuning


def gain(folder: Path, threads: int, args: argparse.Namespace) -> tuple[float, Tuning]:
    with TemporaryDirectory() as untuned, TemporaryDirectory() as tuned:
        fields = {"target": args.target, "precision": args.precision}
        feeds = compile_for_inputs(folder, Path(untuned), verify=False, **fields)
        compile_for_inputs(folder, Path(tuned), tune={"seconds": args.seconds, "threads": threads}, **fields)
        with load_model(Path(untuned), threads) as old, load_model(Path(tuned), threads) as new:
            runs = [partial(library.run, None, feeds) for library in (old, new)]
            speedup = median_ratio(*zip(*([turn(run, 0.01, 0.1) for run in runs] for _ in range(args.rounds))))
        return speedup, Tuning.model_validate_json(Path(tuned, "tuning.json").read_bytes())


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--seconds", type=float, default=60)
    own.add_argument("--rounds", type=int, default=15)
    own.add_argument("--verbose", action="store_true", help="list the choices that were kept")
    args, gains = arguments(__doc__, own, threads=[1]), []
    print(f"{cpu_name()}\n{'model':<22}{'threads':>8}{'options':>9}{'kept':>6}{'its claim':>11}{'gain':>8}")
    for name in args.names:
        for threads in args.threads:
            speedup, tuning = gain(args.zoo / name, threads, args)
            gains.append(speedup)
            counts = f"{tuning.search.options:>9}{len(tuning.choices):>6}"
            print(f"{name:<22}{threads:>8}{counts}{tuning.search.speedup:>11.3f}{speedup:>8.3f}", flush=True)
            for choice in tuning.choices.values() if args.verbose else ():
                print(f"    {choice.speedup:.3f} {choice.nodes}: {choice.option}")
    print(f"{'geometric mean':<56}{statistics.geometric_mean(gains):>8.3f}")


if __name__ == "__main__":
    main()
