"""What the benchmarks share: their command line, and compiling a model of a folder that an exporter wrote."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers import Feeds
from compiler.pipeline import compile_model
from compiler.spec import parse_spec
from compiler.target import probe_host
from compiler.verify.verdict import COARSE_LIMITS


def compile_for_inputs(folder: Path, bundle: Path, **fields: object) -> Feeds:
    """Compiles a model, by default for the shapes of its inputs, verifies it on them, and gives them."""
    feeds = dict(np.load(folder / "inputs.npz"))
    shapes = {"shapes": {name: list(array.shape) for name, array in feeds.items()}}
    compile_model(folder / "model.onnx", parse_spec(shapes | fields), bundle, samples=folder / "inputs.npz")
    return feeds


def tolerance_of(bundle: Path) -> dict[str, float]:
    """How near to a peer's results a verified library's must be, to show that the two are timed on the same work."""
    report = json.loads((bundle / "verification.json").read_bytes())
    return {name: max(limit, COARSE_LIMITS.get(report["precision"], 0)) for name, limit in report["tolerance"].items()}


def arguments(
    description: str, *parents: argparse.ArgumentParser, threads: Sequence[int] = (1, 2)
) -> argparse.Namespace:
    """Of a benchmark on the CPU."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, parents=parents
    )
    parser.add_argument("--threads", type=lambda text: [int(count) for count in text.split(",")], default=threads)
    parser.add_argument("--target", default=probe_host().describe(), help="a preset; by default, this machine")
    parser.add_argument("--precision", default="float32")
    return zoo_arguments(parser)


def zoo_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    args.names = args.names or sorted(path.parent.name for path in args.zoo.glob("*/inputs.npz"))
    if not args.names:
        parser.error(f"{args.zoo} holds no models; write them with benchmarks/export.py")
    return args
