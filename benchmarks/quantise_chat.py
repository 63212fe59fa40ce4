"""Quantises SmolLM2's float32 file to int4, and holds it against the int4 file of onnxruntime-genai's builder.

    python -m benchmarks.quantise_chat FOLDER [--threads 2] [--rounds 5] [--target T] [--bundles FOLDER]

`export_chat.py` writes FOLDER. Tensorkiln compiles both files, and is given no samples. Perplexity is on 512 tokens
each of four topics of Python's manual, fed one at a time. The command exits with 1 if ours is worse on any topic, or if
its weights are larger or its speed is lower by more than a tenth.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from tempfile import TemporaryDirectory

from app.cli.chat import Chat
from benchmarks.chat import OURS, in_process
from benchmarks.chat_turns import MEASURES
from benchmarks.decoders import TOKENS, in_bundle, perplexity
from benchmarks.turns import median_ratio
from compiler.pipeline import compile_model
from compiler.spec import parse_spec
from compiler.target import probe_host

TOPICS = "objects", "execmodel", "formatstrings", "debugger"
FILES = {"smollm2_float32": {"precision": "int4"}, "smollm2_int4": {"verify": False}}
SLACK = 1.1


def compare(ours: Path, theirs: Path, chat: Chat, args: argparse.Namespace) -> bool:
    sizes = [(bundle / "weights.bin").stat().st_size / 1e6 for bundle in (ours, theirs)]
    print("Ours, and then the builder's.\nweights, MB: {:.1f}, {:.1f}".format(*sizes))
    is_met = sizes[0] <= SLACK * sizes[1]
    for topic in TOPICS:
        text = chat.encode(" ".join(topics[topic].split()), None, is_raw=True)[:TOKENS]
        found = [perplexity(in_bundle(bundle), text) for bundle in (ours, theirs)]
        print("perplexity on {}: {:.2f}, {:.2f}".format(topic, *found), flush=True)
        is_met &= found[0] <= found[1]
    with ExitStack() as stack:
        sides = [stack.enter_context(in_process(sys.executable, OURS, x, args.threads)) for x in (ours, theirs)]
        rounds = [[side() for side in sides] for _ in range(args.rounds)]
    for measure in MEASURES:
        rates = [[turn[measure] for turn in turns] for turns in zip(*rounds)]
        print(
            "{}, tokens a second: {:.0f}, {:.0f} ({:.2f}x)".format(measure, *map(median, rates), median_ratio(*rates))
        )
        is_met &= SLACK * median_ratio(*rates) >= 1
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default=probe_host().describe(), help="a preset; by default, this machine")
    parser.add_argument("--bundles", type=Path, help="keep the bundles in this folder, and use those that it has")
    args = parser.parse_args()
    with TemporaryDirectory() as temporary:
        ours, theirs = bundles = [(args.bundles or Path(temporary)) / name for name in FILES]
        for bundle, (name, fields) in zip(bundles, FILES.items()):
            if not (bundle / "manifest.json").exists():
                bundle.mkdir(parents=True)
                spec = parse_spec({"target": args.target, "generate": True, **fields})
                compile_model(args.folder / name / "model.onnx", spec, bundle)
        return int(not compare(ours, theirs, Chat(args.folder / "smollm2_int4"), args))


if __name__ == "__main__":
    sys.exit(main())
