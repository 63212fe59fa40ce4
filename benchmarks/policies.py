"""Times each model on `native` alone, with `dnnl` first, and as the `cost` policy places it.

    python -m benchmarks.policies ZOO [NAME ...] [--threads 1,2] [--rounds 45] [--target T]

The three take turns as in `speed.py`, but in shorter ones and in every order, since the differences are small. Each
figure is the median of the rounds' ratios. It exits with 1 if `cost` takes over 5% longer than either of the others.
"""

import argparse
import sys
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice, permutations
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers import Feeds, onnxruntime
from benchmarks.speed import check
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import arguments, compile_for_inputs
from compiler.bundle.load import load_model
from compiler.spec import Placement
from compiler.verify.verdict import DEFAULT_LIMITS

PLANS = {"native": {}, "dnnl": {"backends": ["dnnl"]}, "cost": {"backends": ["dnnl"], "policy": "cost"}}
MOST_LOSS = 1.05
TURN_SECONDS = 0.03  # Also the pause, which is enough for OpenMP's threads and ours to fall asleep.


def times(bundles: Path, model: Path, feeds: Feeds, threads: int, rounds: int) -> dict[str, list[float]]:
    original = onnxruntime(model, feeds, 1)
    with ExitStack() as stack:
        libraries = {plan: stack.enter_context(load_model(bundles / plan, threads)) for plan in PLANS}
        runs = {plan: partial(library.run, None, feeds) for plan, library in libraries.items()}
        for plan, run in runs.items():
            check(run, original, DEFAULT_LIMITS, f"{model} on {plan}")
        orders = islice(cycle(permutations(PLANS)), rounds)
        turns = [{plan: turn(runs[plan], TURN_SECONDS, TURN_SECONDS) for plan in order} for order in orders]
    return {plan: [each[plan] for each in turns] for plan in PLANS}


def main() -> int:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--rounds", type=int, default=45)
    args, worst = arguments(__doc__, own), 0.0
    print(f"{'':<26}{'FLOPs on dnnl':>18}{'time of cost over':>20}")
    print(f"{'model':<18}{'threads':>8}{'dnnl':>9}{'cost':>9}{'native':>10}{'dnnl':>10}")
    for name in args.names:
        with TemporaryDirectory() as temporary:
            bundles, shares = Path(temporary), ""
            for plan, fields in PLANS.items():
                (bundles / plan).mkdir()
                feeds = compile_for_inputs(args.zoo / name, bundles / plan, target=args.target, **fields)
                placement = Placement.model_validate_json((bundles / plan / "placement.json").read_bytes())
                shares += f"{placement.summary.offload:>9.2%}" if fields else ""
            for threads in args.threads:
                took = times(bundles, args.zoo / name / "model.onnx", feeds, threads, args.rounds)
                losses = [median_ratio(took["cost"], took[plan]) for plan in ("native", "dnnl")]
                print(f"{name:<18}{threads:>8}{shares}{losses[0]:>10.3f}{losses[1]:>10.3f}", flush=True)
                worst = max(worst, *losses)
    return int(worst > MOST_LOSS)


if __name__ == "__main__":
    sys.exit(main())
