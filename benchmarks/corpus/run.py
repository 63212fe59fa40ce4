"""Compiles each file of the corpus with no spec, and compares its library with onnxruntime on realistic inputs.

    python -m benchmarks.corpus.run FOLDER [NAME ...] [--spec FILE]

FOLDER is one that `gather.py` wrote. A file passes if its verdict is `passed` and every case matches. Unless all of its
sizes are fixed, at least two cases must have sizes that verification did not try. The compile never sees the cases.
The memory is the peak of the compile's processes together, and the error is the largest of any output in any case.
A spec can name a device for all the files.
"""

import argparse
import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.corpus.entry import Measure
from benchmarks.others import Feeds, samples_in
from benchmarks.published import run_compile
from compiler.bundle.load import load_model

LEAST_NEW_SIZES = 2


def open_oracle(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3  # Several files declare shapes that their outputs do not have, which is a warning.
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, its products would saturate.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def distance(got: Any, want: Any, measure: Measure) -> float:
    """Returns how far one output is from onnxruntime's. Another shape, type or label is infinitely far."""
    if isinstance(want, list):  # ZipMap gives a dictionary of scores for each row.
        if not isinstance(got, list) or list(map(sorted, got)) != list(map(sorted, want)):
            return math.inf
        got, want = (np.array([[row[label] for label in sorted(row)] for row in rows]) for rows in (got, want))
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return math.inf
    if want.dtype.kind != "f":
        return 0 if np.array_equal(got, want) else math.inf
    return measure.distance(got, want) if np.isfinite(got).all() else math.inf


def compare(folder: Path, bundle: Path, cases: Sequence[Feeds], measure: Measure) -> tuple[float, list[str]]:
    """Returns the largest error, and a sentence for each case that the library refuses or gets wrong."""
    oracle, worst, faults = open_oracle(folder / "model.onnx"), 0.0, []
    names = [output.name for output in oracle.get_outputs()]
    with load_model(bundle) as library:
        for number, feeds in enumerate(cases):
            try:
                results = library.run(names, feeds)
            except (ValueError, RuntimeError, MemoryError) as error:
                faults.append(f"Case {number} is refused: {error}")
                continue
            pairs = zip(names, results, oracle.run(names, feeds), strict=True)
            error, name = max((distance(got, want, measure), name) for name, got, want in pairs)
            if error > measure.limit:
                faults.append(f"In case {number}, {name!r} is off by {error:.2g}. The limit is {measure.limit}.")
            worst = max(worst, error)
    return worst, faults


def by_kernels(folder: Path, manifest: Mapping[str, Any], options: Sequence[str]) -> list[str]:
    """Builds the same library again and verifies it on the cases. Returns what is wrong."""
    with TemporaryDirectory() as temporary:
        again = Path(temporary, "bundle")
        if error := run_compile(folder / "model.onnx", again, *options, "--samples", folder / "samples.npz")[2]:
            return [error]
        second, report = (json.loads((again / f"{name}.json").read_bytes()) for name in ("manifest", "verification"))
    faults = [] if second["files"] == manifest["files"] else ["The second compile gave another library."]
    return faults + [f"{case['name']} is {case['status']}." for case in report["cases"] if case["status"] != "passed"]


def open_sizes(manifest: Mapping[str, Any], feeds: Feeds) -> dict[str, int]:
    """Returns the value that the feeds give to each size of the library's inputs that may vary."""
    varying = {name for name, dim in manifest["dims"].items() if dim["min"] != dim.get("max")}
    axes = (axis for port in manifest["inputs"] for axis in zip(port["shape"], feeds[port["name"]].shape))
    return {name: size for name, size in axes if name in varying}


def check(folder: Path, bundle: Path, options: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the rest of the file's line in the table, and what is wrong."""
    seconds, peak, error = run_compile(folder / "model.onnx", bundle, *options)
    cost = f"{seconds:8.1f}{peak / 1e9:7.2f}"
    if error:
        return f"{'none':9}{cost}", [error]
    manifest, report = (json.loads((bundle / f"{name}.json").read_bytes()) for name in ("manifest", "verification"))
    cases, measure = samples_in(folder / "samples.npz"), Measure((folder / "measure.txt").read_text())
    is_by_kernels = measure == Measure.KERNELS
    worst, faults = (
        (math.nan, by_kernels(folder, manifest, options)) if is_by_kernels else compare(folder, bundle, cases, measure)
    )
    if report["status"] != "passed":
        faults.append(f"The verdict is {report['status']}: {report['reason']}")

    sizes = {frozenset(open_sizes(manifest, feeds).items()) for feeds in cases}
    new = sum(not any(each.issubset(tried["dims"].items()) for tried in report["cases"]) for each in sizes)
    if any(sizes) and new < LEAST_NEW_SIZES:
        faults.append(f"Verification tried all but {new} of the cases' sizes. Give the entry others.")
    return (
        f"{report['status']:9}{cost}{len(cases):7}{new if any(sizes) else 'fixed':>11}{worst:9.1e}  {measure}",
        faults,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--spec")
    args = parser.parse_intermixed_args()
    found = sorted(path.parent.name for path in args.folder.glob("*/measure.txt"))
    if not found or set(args.names) - set(found):
        parser.error(f"{args.folder} holds the files {found}. Gather them with benchmarks/corpus/gather.py.")

    names, failed = args.names or found, []
    print(f"{'file':27}verdict   seconds     GB  cases  new sizes    error  measure")
    for name in names:
        with TemporaryDirectory() as temporary:
            line, faults = check(
                args.folder / name, Path(temporary, "bundle"), ["--spec", args.spec] if args.spec else []
            )
        print(f"{name:27}{line}", *(indent(f"FAILED: {fault}", "    ") for fault in faults), sep="\n", flush=True)
        if faults:
            failed.append(name)
    print(f"{len(names) - len(failed)} of {len(names)} files pass.", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
