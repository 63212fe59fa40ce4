"""Compiles published models with sizes alone, and prints what each verdict says, what it took, and the peak memory.

    python -m benchmarks.published FOLDER [NAME ...]

FOLDER is one that `export_published.py` wrote. Each compile is `kiln compile` in a process of its own. The memory is
that of the process and all its children together, with a page that they share counted once, read every 50 ms.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from textwrap import indent
from typing import NamedTuple

MOST_BYTES = 3e9


def memory_of(pid: int) -> int:
    """Of a process and its descendants. One that ends meanwhile counts as nothing."""
    total = 0
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        total += int(next(line for line in lines if line.startswith("Pss:")).split()[1]) << 10
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(memory_of(int(child)) for child in children.read_text().split())
    return total


class Compile(NamedTuple):
    """What one `kiln compile` cost. `error` is what it printed if it failed, and None otherwise."""

    seconds: float
    peak_bytes: int
    error: str | None


def run_compile(model: Path, out: Path, *options: str | Path) -> Compile:
    command = [Path(sys.executable).with_name("kiln"), "compile", model, "--out", out, *options]
    started, peak = time.perf_counter(), 0
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process:
        while process.poll() is None:
            peak = max(peak, memory_of(process.pid))
            time.sleep(0.05)
        log.seek(0)
        error = f"{log.read()}The exit status is {process.returncode}." if process.returncode else None
        return Compile(time.perf_counter() - started, peak, error)


def check(folder: Path, out: Path) -> bool:
    seconds, peak, error = run_compile(folder / "model.onnx", out, "--spec", folder / "spec.json")
    if error:
        print(f"{folder.name:<18}FAILED\n{indent(error, '    ')}", flush=True)
        return False
    report = json.loads((out / "verification.json").read_bytes())
    selftest = subprocess.run([out / "selftest"], capture_output=True, text=True)
    print(f"{folder.name:<18}{report['status']:<9}{seconds:6.0f} s{peak / 1e9:7.2f} GB")
    for line in filter(None, [report["reason"], *report["summary"], f"selftest: {selftest.stdout.splitlines()[-1]}"]):
        print(f"    {line}", flush=True)
    return report["status"] == "passed" and peak < MOST_BYTES and not selftest.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    if not (names := args.names or sorted(path.parent.name for path in args.folder.glob("*/spec.json"))):
        parser.error(f"{args.folder} holds no models; write them with benchmarks/export_published.py")
    results = []
    for name in names:
        with TemporaryDirectory() as temporary:
            results.append(check(args.folder / name, Path(temporary, "bundle")))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
