"""Compiles the files of `export_chat.py` as a user would, and holds them against onnxruntime on real text.

    python -m benchmarks.decoders FOLDER [NAME ...]

A decoder gets `--generate` and no other spec, and an encoder gets none. Each must verify, and its weights.bin must be
at most 1.15 times its file. A decoder's perplexity on 512 tokens of Python's manual, fed one at a time, must be within
1% of onnxruntime's with its default settings. That bar does not hold for dynamic int8, whose outputs rounding alone can
move by their whole size. In float32, 64 greedy tokens must be the same too.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime

from app.cli.chat import Chat
from benchmarks.published import run_compile
from compiler.bundle.load import load_model

MOST_GROWTH, MOST_PERPLEXITY_CHANGE = 1.15, 0.01
TOKENS, GREEDY = 512, 64
HEADS, HEAD_SIZE = 3, 64  # These are SmolLM2's.

Step = Callable[[Sequence[int]], np.ndarray]
"""Feeds further tokens, and returns the last one's logits."""


def in_onnxruntime(model: Path) -> Step:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, its products would saturate.
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    types = {x.name: np.float16 if "16" in x.type else np.float32 for x in session.get_inputs()}
    cache = {name: np.zeros((1, HEADS, 0, HEAD_SIZE), dtype) for name, dtype in types.items() if "past" in name}
    presents = [name.replace("past_key_values", "present") for name in cache]

    def step(ids: Sequence[int]) -> np.ndarray:
        past = next(iter(cache.values())).shape[2]
        given = {
            "input_ids": ids,
            "attention_mask": [1] * (past + len(ids)),
            "position_ids": range(past, past + len(ids)),
        }
        feeds = {name: np.array([value], np.int64) for name, value in given.items() if name in types}
        logits, *new = session.run(["logits", *presents], feeds | cache)
        cache.update(zip(cache, new))
        return logits[0, -1]

    return step


def in_bundle(bundle: Path) -> Step:
    model = load_model(bundle)
    return lambda ids: model.run(None, {"input_ids": [ids]})[0][0, -1]


def perplexity(step: Step, ids: Sequence[int]) -> float:
    logits = ((step([token]).astype(np.float64), after) for token, after in pairwise(ids))
    return float(np.exp(np.mean([np.logaddexp.reduce(row) - row[after] for row, after in logits])))


def greedy(step: Step, prompt: Sequence[int]) -> list[int]:
    tokens: list[int] = []
    while len(tokens) < GREEDY:
        tokens.append(int(step(tokens[-1:] or prompt).argmax()))
    return tokens


def reads_alike(model: Path, bundle: Path, chat: Chat) -> bool:
    text = chat.encode(" ".join(topics["objects"].split()), None, is_raw=True)[:TOKENS]
    ours, theirs = perplexity(in_bundle(bundle), text), perplexity(in_onnxruntime(model), text)
    prompt = chat.encode("Explain how a compiler works.", None, is_raw=False)
    pairs = zip(greedy(in_bundle(bundle), prompt), greedy(in_onnxruntime(model), prompt))
    equal = next((n for n, (a, b) in enumerate(pairs) if a != b), GREEDY)
    print(f"    perplexity {ours:.3f}, and {theirs:.3f} in onnxruntime; the first {equal} greedy tokens are equal")
    is_near = abs(ours / theirs - 1) <= MOST_PERPLEXITY_CHANGE or "int8" in model.parent.name
    return is_near and (equal == GREEDY or "float32" not in model.parent.name)


def check(folder: Path, bundle: Path) -> bool:
    model, is_decoder = folder / "model.onnx", not folder.name.startswith("minilm")
    seconds, peak, error = run_compile(model, bundle, *["--generate"] * is_decoder)
    if error:
        print(f"{folder.name}: FAILED. {error}", flush=True)
        return False
    report = json.loads((bundle / "verification.json").read_bytes())
    stored, given = (bundle / "weights.bin").stat().st_size, sum(x.stat().st_size for x in folder.glob("model.onnx*"))
    weights = f"weights.bin has {stored / 1e6:.0f} MB, {stored / given:.2f} times the file"
    print(f"{folder.name}: {report['status']} in {seconds:.0f} s and {peak / 1e9:.2f} GB; {weights}")
    print("   ", *report["summary"], flush=True)
    is_alike = not is_decoder or reads_alike(model, bundle, Chat(folder.with_name("smollm2_int4")))
    return report["status"] == "passed" and stored <= MOST_GROWTH * given and is_alike


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    args, results = parser.parse_args(), []
    for name in args.names or sorted(path.name for path in args.folder.iterdir() if "seeded" not in path.name):
        with TemporaryDirectory() as temporary:
            results.append(check(args.folder / name, Path(temporary, "bundle")))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
