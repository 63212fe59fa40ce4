"""Times decoders of 4 bits beside onnxruntime-genai on the same file, and beside llama.cpp if it is on the PATH.

    python -m benchmarks.chat FOLDER [NAME ...] [--threads 2] [--rounds 5] [--target T] [--peer-python PYTHON]

`export_chat.py` writes FOLDER. The sides take turns, each in a process of its own, and a ratio is the median over the
rounds. `llama-bench` picks no tokens, and the other two do. A step of decoding is taken to read weights.bin and the
cache once, and that is given as a share of the measured bandwidth. The command exits with 1 if a bar is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.chat_turns import DECODED, LONG, MEASURES, PROMPT, SHORT
from benchmarks.machine import cpu_name, measure_roofline
from benchmarks.turns import PAUSE_SECONDS, median_ratio
from compiler.pipeline import compile_model
from compiler.spec import parse_spec
from compiler.target import probe_host

OURS, GENAI = "tensorkiln", "onnxruntime-genai"
LEAST_RATIOS = dict(zip(MEASURES, (1.5, 1.25, 1.25)))

Turn = Callable[[], dict[str, float]]


@contextmanager
def in_process(python: str, side: str, folder: Path, threads: int) -> Iterator[Turn]:
    command = [python, "-m", "benchmarks.chat_turns", side, folder, str(threads)]
    pipes, environment = (
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
        os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:

        def turn() -> dict[str, float]:
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        turn()
        yield turn


def llama_bench(file: Path, threads: int) -> dict[str, float]:
    common = ["llama-bench", "-m", file, "-t", str(threads), "-r", "1", "-o", "json"]
    tests = ["-p", str(PROMPT), "-n", "0"], ["-p", "0", "-n", str(DECODED), "-d", f"{SHORT},{LONG}"]
    printed = (subprocess.run([*common, *test], capture_output=True, check=True).stdout for test in tests)
    return dict(zip(MEASURES, (result["avg_ts"] for text in printed for result in json.loads(text)), strict=True))


def step_bytes(bundle: Path, length: int) -> int:
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    per_token = sum(4 * pair["input"]["shape"][1] * pair["input"]["shape"][3] for pair in manifest["state"])
    return manifest["memory"]["weights_bytes"] + per_token * (length + DECODED // 2)


def race(folder: Path, bundle: Path, args: argparse.Namespace, bandwidth: float) -> bool:
    compile_model(folder / "model.onnx", parse_spec({"target": args.target, "generate": True, "verify": False}), bundle)
    with ExitStack() as stack:
        sides = {
            OURS: stack.enter_context(in_process(sys.executable, OURS, bundle, args.threads)),
            GENAI: stack.enter_context(in_process(args.peer_python, GENAI, folder, args.threads)),
        }
        if shutil.which("llama-bench"):
            sides["llama.cpp"] = partial(llama_bench, folder / "model.gguf", args.threads)
        rounds: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
        for side in [*sides] * args.rounds:
            time.sleep(PAUSE_SECONDS)
            rounds[side].append(sides[side]())

    ours_mib, their_mib = (rounds[side][-1]["MiB"] for side in (OURS, GENAI))
    print(f"{folder.name}: the peak is {ours_mib:.0f} MiB, and {GENAI}'s is {their_mib:.0f}")
    meets_bars = ours_mib < their_mib
    for measure, length in zip(MEASURES, (None, SHORT, LONG)):
        rates = {side: [turn[measure] for turn in turns] for side, turns in rounds.items()}
        ours = rates.pop(OURS)
        peers = (f"{side} {median(theirs):.1f} ({median_ratio(ours, theirs):.2f}x)" for side, theirs in rates.items())
        share = f"; {median(ours) * step_bytes(bundle, length) / bandwidth:.0%} of the bandwidth" if length else ""
        print(f"    {measure}: {median(ours):.1f} tokens a second; {', '.join(peers)}{share}", flush=True)
        meets_bars &= median_ratio(ours, rates[GENAI]) >= LEAST_RATIOS[measure]
    return meets_bars


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["smollm2_int4", "qwen_seeded_int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default=probe_host().describe(), help="a preset; by default, this machine")
    parser.add_argument("--peer-python", default="build/zoo-env/bin/python")
    args, results = parser.parse_args(), []
    bandwidth = measure_roofline(args.threads).bytes_per_second
    print(f"{cpu_name()}; {args.threads} threads read {bandwidth / 1e9:.1f} GB/s")
    for name in args.names:
        with TemporaryDirectory() as bundle:
            results.append(race(args.folder / name, Path(bundle), args, bandwidth))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
