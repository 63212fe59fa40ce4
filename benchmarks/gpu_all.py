"""Does all that needs an NVIDIA card, offline and within eight minutes: the tests, the sanitizer and the benchmark.

    python -m benchmarks.gpu_all [--torch-python PATH] [--minutes 8] [--rehearse] [arguments of benchmarks.gpu]

The tests and NVIDIA's `compute-sanitizer` run side by side, and the benchmark gets the time that they leave. A step
that runs out of time is ended, and counts as failed. The exit status is 1 if any step failed.

A rehearsal needs no card. It takes the same steps on the tests' emulator, with a sample of the tests, two small models
and PyTorch on the CPU. Its times mean nothing. The sanitizer needs a driver, and is only asked for its version.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from benchmarks import gpu
from compiler.target import usable_cpus

_TESTS_SHARE = 0.3
_SPARE_SECONDS = 15  # This covers the race that is under way when the benchmark's time ends.
_SANITIZED = "every_form or one_pass or bad_index or by_dlpack"  # These have ragged edges, masks and foreign memory.
_REHEARSED = ["minilm", "resnet50", "--small", "--batches=1,2", "--rounds=1", "--torch-device=cpu"]


def checks(is_rehearsal: bool) -> dict[str, list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/devices"]
    memcheck = ["compute-sanitizer", "--tool=memcheck", "--padding=32", "--error-exitcode=1"]
    # The runtime tries calls that may fail, such as loading a cubin before its PTX, and looks at their results itself.
    memcheck += ["--report-api-errors=no", "--target-processes=application-only"]
    if is_rehearsal:
        return {
            "tests": [*pytest, "-m", "not gpu", "-k", "bad_index and triton"],
            "sanitizer": [*memcheck, "--version"],
        }
    tests, workers = [*pytest, "-m", "gpu", "--require-gpu"], min(usable_cpus(), 16)  # Each has a context on the card.
    return {"tests": [*tests, f"-n{workers}"], "sanitizer": [*memcheck, *tests, "-k", _SANITIZED]}


def run_side_by_side(commands: dict[str, list[str]], seconds: float) -> dict[str, str]:
    """Prints what each command has printed, and returns how each has ended."""
    deadline, outcomes, running = time.time() + seconds, {}, {}
    with ExitStack() as stack:
        for name, command in commands.items():
            log = stack.enter_context(TemporaryFile("w+", errors="replace"))
            try:
                running[name] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True), log
            except OSError as error:
                outcomes[name] = f"could not start: {error}"
        for name, (child, log) in running.items():
            try:
                outcomes[name] = "failed" if child.wait(max(deadline - time.time(), 0)) else "passed"
            except subprocess.TimeoutExpired:
                outcomes[name] = "ran out of time"
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            log.seek(0)
            print(f"== {name}\n{log.read()}", flush=True)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--rehearse", action="store_true")
    args, passed_on = parser.parse_known_args()
    start, seconds = time.time(), 60 * args.minutes
    outcomes = run_side_by_side(checks(args.rehearse), _TESTS_SHARE * seconds)
    print("== benchmark", flush=True)
    with ExitStack() as stack:
        if args.rehearse:
            from tests.support.emulator import Emulator

            stack.enter_context(Emulator(Path(stack.enter_context(TemporaryDirectory()))).installed())
        left = f"--seconds={start + seconds - _SPARE_SECONDS - time.time()}"
        status = gpu.main([*(_REHEARSED if args.rehearse else ["--rounds=3", "--kernels=3"]), left, *passed_on])
    outcomes["benchmark"] = "failed, or did not reach everything" if status else "passed"
    print(f"== After {time.time() - start:.0f} s", *(f"{name}: {each}" for name, each in outcomes.items()), sep="\n")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
