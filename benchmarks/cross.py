"""Compiles models for other machines, and proves them under emulation.

    python -m benchmarks.cross ZOO [NAME ...] [--targets aarch64,wasm32]

Each must verify, and pass its self-test with nothing on PATH, and so without Python. The error is the largest of any
output, as a share of that output's largest value. Nothing is timed: an emulator's speed says nothing of a target's.
"""

import argparse
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.zoo import compile_for_inputs, zoo_arguments
from compiler.verify.emulation import selftest_command


def row(*cells: object) -> None:
    print("".join(f"{cell!s:<18}" for cell in cells).rstrip(), flush=True)


def prove(folder: Path, target: str) -> None:
    with TemporaryDirectory() as temporary:
        bundle = Path(temporary)
        compile_for_inputs(folder, bundle, target=target, require={"verified": "any"})
        report = json.loads((bundle / "verification.json").read_bytes())
        done = subprocess.run(selftest_command(bundle).words, env={}, stdout=subprocess.PIPE, text=True, check=True)
    error = max(output["max_scaled_error"] for output in report["outputs"])
    row(folder.name, target, report["emulator"] or report["how"], f"{error:.1e}", done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", type=lambda text: text.split(","), default=["aarch64", "wasm32"])
    args = zoo_arguments(parser)
    row("model", "target", "run by", "error", "selftest")
    for name in args.names:
        for target in args.targets:
            prove(args.zoo / name, target)


if __name__ == "__main__":
    main()
