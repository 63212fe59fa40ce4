"""Compiles and verifies the models from outside the zoo, and prints a line for each.

    python -m benchmarks.others FOLDER [NAME ...]

FOLDER is one that `export_others.py` wrote. The error is the largest of any output, as a share of that output's
largest value. A decoder also generates tokens from its own past keys and values, and they must be onnxruntime's.
"""

import argparse
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

import numpy as np
import onnxruntime

from compiler.bundle.load import load_model
from compiler.errors import KilnError, VerificationFailed
from compiler.ir.dtypes import Array
from compiler.pipeline import compile_model
from compiler.runtime import Model
from compiler.spec import parse_spec
from compiler.target import probe_host

TOKENS = 20

Feeds = Mapping[str, Array]
Session: TypeAlias = Model | onnxruntime.InferenceSession


def samples_in(path: Path) -> list[Feeds]:
    cases: dict[str, dict[str, Array]] = {}
    for key, array in np.load(path).items():
        number, _, name = key.partition("/")
        cases.setdefault(number, {})[name] = array
    return list(cases.values())


def open_original(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def greedy_tokens(decoder: Session, feeds: Feeds) -> list[int]:
    """Each step takes the likeliest token, and each output `present.X` as its input `past.X`."""
    tokens: list[int] = []
    names = [output.name for output in decoder.get_outputs()]
    while len(tokens) < TOKENS:
        results = dict(zip(names, decoder.run(names, feeds), strict=True))
        tokens.append(int(results.pop("logits")[0, -1].argmax()))
        seen = feeds["attention_mask"].shape[1]
        feeds = {
            "input_ids": np.array([tokens[-1:]]),
            "attention_mask": np.ones((1, seen + 1), np.int64),
            "position_ids": np.array([[seen]]),
            **{name.replace("present.", "past."): array for name, array in results.items()},
        }
    return tokens


def check(folder: Path, out: Path) -> str:
    """The rest of the model's line. Any failure is a `KilnError`."""
    model, samples = folder / "model.onnx", folder / "samples.npz"
    spec = parse_spec({"target": probe_host().describe(), **json.loads((folder / "spec.json").read_bytes())})
    started = time.perf_counter()
    compile_model(model, spec, out, samples=samples if samples.exists() else None)
    seconds = time.perf_counter() - started

    report = json.loads((out / "verification.json").read_bytes())
    errors = [output["max_scaled_error"] for output in report["outputs"] if output["status"] == "passed"]
    left_out = [output["name"] for output in report["outputs"] if output["status"] != "passed"]
    notes = [f"{report['inputs']} inputs"]
    if refused := [case for case in report["cases"] if case["status"] == "oracle_refused"]:
        raise VerificationFailed(f"onnxruntime refuses the case {refused[0]['name']!r}. {refused[0]['reason']}")
    if report["status"] != "passed" or left_out:
        raise VerificationFailed(report["reason"] or f"The outputs {left_out} were not compared.")
    first = samples_in(samples)[0] if samples.exists() else {}
    if any(name.startswith("past.") for name in first):
        with load_model(out) as ours:
            got, want = greedy_tokens(ours, first), greedy_tokens(open_original(model), first)
        if got != want:
            raise VerificationFailed(f"It generates the tokens {got}, and onnxruntime {want}.")
        notes.append(f"the same {TOKENS} greedy tokens")
    return f"passed  {max(errors):7.1e}  {seconds:5.1f} s  {', '.join(notes)}"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args(arguments)
    found = sorted(path.parent.name for path in options.folder.glob("*/spec.json"))
    if not found or (set(options.names) - set(found)):
        parser.error(f"{options.folder} holds the models {found}. Write others with export_others.py.")

    failures = 0
    print(f"{'model':24}status    error  compile")
    for name in options.names or found:
        try:
            with TemporaryDirectory() as out:
                line = check(options.folder / name, Path(out))
        except KilnError as error:
            line, failures = f"FAILED  {error.code}: {error.detail}", failures + 1
        print(f"{name:24}{line}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
