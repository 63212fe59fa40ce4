"""Sweeps operators and short chains over the shapes of real models, to find kernels that are far from their roofline.

    python -m benchmarks.cliffs [NAME ...] [--target T] [--rounds 3]

`chains.py` has the models. Each is verified, and timed on one thread beside onnxruntime. A kernel's roofline is the
longer of its FLOPs at the measured peak and its bytes at the measured bandwidth. One that works in a cache can pass it,
and then counts as being on it. Each chain is listed with the kernel that loses the most time, and those farthest from
their roofline come first.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from benchmarks import peers
from benchmarks.chains import Chain, chains
from benchmarks.machine import Roofline, cpu_name, measure_roofline
from benchmarks.per_kernel import Timed, timed_kernels
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import compile_for_inputs
from compiler.bundle.load import load_model
from compiler.target import probe_host
from tests.support.graphs import Graph


def least_seconds(kernel: Timed, roof: Roofline) -> float:
    report = kernel.report
    each = max(report.flops / roof.flops_per_second, report.bytes / roof.bytes_per_second)
    return min(kernel.launches * each, kernel.seconds)


def measure(chain: Chain, roof: Roofline, args: argparse.Namespace) -> tuple[float, str]:
    """Returns the share of its roofline that the chain reaches, and the rest of its line."""
    chain(graph := Graph())
    with TemporaryDirectory() as temporary:
        folder, bundle = Path(temporary), Path(temporary, "bundle")
        onnx.save(graph.model(), folder / "model.onnx")
        np.savez(folder / "inputs.npz", **graph.feeds)
        bundle.mkdir()
        feeds = compile_for_inputs(folder, bundle, target=args.target)
        with load_model(bundle, 1) as library:
            runs = partial(library.run, None, feeds), peers.onnxruntime(folder / "model.onnx", feeds, 1)
            ours, theirs = zip(*([turn(run, 0, 0.05) for run in runs] for _ in range(args.rounds)))
            kernels = list(timed_kernels(library, bundle, feeds))
    worst = max(kernels, key=lambda kernel: kernel.seconds - least_seconds(kernel, roof))
    reached = sum(least_seconds(kernel, roof) for kernel in kernels) / sum(kernel.seconds for kernel in kernels)
    return reached, f"{min(ours) * 1e3:>8.2f}{median_ratio(theirs, ours):>12.2f}x {worst}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default=probe_host().describe(), help="a preset; by default, this machine")
    parser.add_argument("--rounds", type=int, default=3)
    args, roof, known = parser.parse_args(), measure_roofline(1), chains()
    if unknown := set(args.names) - known.keys():
        parser.error(f"there is no chain {min(unknown)!r}; the names are {', '.join(known)}")
    print(f"{cpu_name()}; {roof.flops_per_second / 1e9:.0f} GFLOP/s, {roof.bytes_per_second / 1e9:.0f} GB/s")
    print(f"{'chain':<24}{'roofline':>9}{'ms':>8}{'onnxruntime':>13}  worst kernel")
    for (reached, line), name in sorted((measure(known[name], roof, args), name) for name in args.names or known):
        print(f"{name:<24}{reached:>9.0%}{line}")


if __name__ == "__main__":
    main()
