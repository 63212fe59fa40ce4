"""Compiles models for other machines, and proves them under emulation.

    python -m benchmarks.cross ZOO [NAME ...] [--targets aarch64,wasm32]

Each must verify, and pass its self-test with nothing on PATH, and so without Python. The error is the largest of any
output, as a share of that output's largest value. Nothing is timed: an emulator's speed says nothing of a target's.
Nothing here runs a library for macOS, so its stand-in must pass instead.
"""

import argparse
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.zoo import compile_for_inputs, zoo_arguments
from compiler.target import resolve_target
from compiler.verify.running.emulation import selftest_command

TARGETS = ["aarch64", "wasm32", "x86-64-v3-windows", "aarch64-macos", "x86-64-v3-macos"]


def row(*cells: object) -> None:
    print("".join(f"{cell!s:<20}" for cell in cells).rstrip(), flush=True)


def selftest(bundle: Path, *flags: str) -> str:
    command = selftest_command(bundle)
    with command.environment(bundle) as variables:
        printed = subprocess.check_output([*command.words, *flags], env=variables or {}, text=True)
    return printed.splitlines()[-1]


def prove(folder: Path, target: str) -> None:
    with TemporaryDirectory() as temporary:
        bundle, system = Path(temporary), resolve_target(target).system
        compile_for_inputs(folder, bundle, target=target, require={} if system == "macos" else {"verified": "any"})
        report = json.loads((bundle / "verification.json").read_bytes())
        if system == "macos":
            assert report["stand_in"]["status"] == "passed", report["reason"]
            row(folder.name, target, "nothing", "", f"the same C for Linux on {report['stand_in']['arch']} passed")
            return
        error = max(output["max_scaled_error"] for output in report["outputs"])
        for flags in [()] if system == "wasi" else [("--threads", "1"), ("--threads", "2")]:
            how = report["emulator"] or report["how"]
            row(folder.name, target, how, f"{error:.1e}", " ".join([selftest(bundle, *flags), *flags]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", type=lambda text: text.split(","), default=TARGETS)
    args = zoo_arguments(parser)
    row("model", "target", "run by", "error", "selftest")
    for name in args.names:
        for target in args.targets:
            prove(args.zoo / name, target)


if __name__ == "__main__":
    main()
