"""Compiles the zoo for this machine's NVIDIA card, verifies it there, and times it beside PyTorch on the same card.

    python -m benchmarks.gpu ZOO [NAME ...] [--torch-python PATH] [--torch-mode compiled] [--precision tf32]

A run goes from numpy arrays to numpy arrays, so both sides pay for their copies. Both may round to TF32, or neither.
They take turns, as in `speed.py`, and a speed above 1 means that ours is faster. An error is the largest difference
from onnxruntime on the CPU, as a share of the largest value. The profile waits after each kernel, so its times add up
to more than a run's. The exit status is 1 if a model fails.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.card import NoCard, first_card
from benchmarks.peers import onnxruntime
from benchmarks.per_kernel import timed_kernels
from benchmarks.turns import median_ratio, turn
from benchmarks.zoo import compile_for_inputs, zoo_arguments
from compiler.bundle.load import load_model
from compiler.errors import KilnError
from compiler.target import probe_host
from compiler.verify.compare import Limits, compare

PRECISIONS = ["float32", "tf32"]
SAME_MODEL = Limits(rtol=0, atol=0.1)  # Rounding stays far within this, and other weights do not.


@contextmanager
def pytorch(
    folder: Path, output: Path, precision: str, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[], float]]]:
    """What PyTorch says that it runs on, and a function that has it take a turn."""
    script = Path(__file__).with_name("gpu_torch.py")
    command = [args.torch_python, script, folder, output, args.torch_device, precision, args.torch_mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child:

        def answer() -> str:
            if not (line := child.stdout.readline()):
                raise RuntimeError(f"PyTorch's process ended with the status {child.wait()}.")
            return line.strip()

        def take_turn() -> float:
            print(file=child.stdin)
            return float(answer())

        yield answer(), take_turn


def error_of(who: str, got: np.ndarray, want: np.ndarray) -> float:
    comparison = compare(got, want, SAME_MODEL)
    if comparison.fault:
        raise RuntimeError(f"The output of {who} {comparison.fault}.")
    return comparison.error / comparison.scale


def measure(folder: Path, device: dict[str, Any], precision: str, args: argparse.Namespace) -> None:
    with TemporaryDirectory() as temporary:
        bundle, output = Path(temporary, "bundle"), Path(temporary, "pytorch.npy")
        bundle.mkdir()
        fields = {"devices": {"gpu": device}, "precision": precision, "require": {"verified": "native"}}
        feeds = compile_for_inputs(folder, bundle, target=probe_host().describe(), **fields)
        want = onnxruntime(folder / "model.onnx", feeds, 0)()[0]
        with load_model(bundle) as library, pytorch(folder, output, precision, args) as (rival, their_turn):
            rounds = [(turn(lambda: library.run(None, feeds)), their_turn()) for _ in range(args.rounds)]
            our_times, their_times = zip(*rounds, strict=True)
            ours, theirs = statistics.median(our_times), statistics.median(their_times)
            our_error = error_of("the bundle", library.run(None, feeds)[0], want)
            their_error = error_of("PyTorch", np.load(output), want)
            print(f"  {ours * 1e3:10.3f} ms, error {our_error:.0e}   Tensorkiln, verified")
            print(f"  {theirs * 1e3:10.3f} ms, error {their_error:.0e}   {rival}")
            print(f"  {median_ratio(their_times, our_times):10.2f}x")
            for kernel in sorted(timed_kernels(library, bundle, feeds), key=lambda k: -k.seconds)[: args.kernels]:
                print(f"    {kernel}")


def this_card() -> dict[str, Any]:
    try:
        card = first_card()
    except NoCard as error:
        sys.exit(str(error))
    print(f"Tensorkiln on {card.name}, built for {card.arch}. The driver is for CUDA {card.cuda_version}.")
    return {"kind": "cuda", "arch": card.arch}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=PRECISIONS, help="by default, each")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kernels", type=int, default=8, help="how many of the slowest to list")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that can run export.py")
    parser.add_argument("--torch-device", default="cuda")
    parser.add_argument("--torch-mode", choices=["eager", "compiled"], default="eager")
    args = zoo_arguments(parser)
    device, has_failed = this_card(), False
    for name in args.names:
        for precision in [args.precision] if args.precision else PRECISIONS:
            print(f"\n{name}, {precision}", flush=True)
            try:
                measure(args.zoo / name, device, precision, args)
            except (KilnError, RuntimeError) as error:
                print(f"  FAILED. {error}")
                has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
