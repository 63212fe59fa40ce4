"""Plants faults in real and random models, and counts how many of those that matter default verification catches.

    python -m benchmarks.planted ZOO PUBLISHED [NAME ...] [--first SEED] [--workers N]

A fault matters if it moves an output by over 1% of that output's largest value, beside the same library without the
fault, on any of a few inputs that are made here and that verification never sees. Every model is also compiled without
a fault, and a failure then is a false alarm. The search for the node inside a faulty kernel is left out, since it
follows the verdict and takes longest.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnx

from benchmarks.peers import Feeds
from compiler.bundle.load import load_model
from compiler.errors import VerificationFailed
from compiler.pipeline import compile_model
from compiler.verify.compare import distance, largest_finite
from compiler.verify.inspection import Inspector
from tests.support import networks
from tests.support.graphs import normal
from tests.support.planting import KINDS, Unsuitable, planted
from tests.support.random_graphs import N, RandomGraphs
from tests.support.running import spec_of

MATTERS = 0.01
RANDOM_MODELS = 48
_MASK = 60_000  # A value from here on masks a logit, and is not the output's largest.


class Subject(NamedTuple):
    """`faults` is how many to plant."""

    name: str
    model: Path | onnx.ModelProto
    spec: dict
    cases: list[Feeds]
    faults: int


def between(low: int, high: int) -> dict[str, int]:
    return {"min": low, "max": high}


def sentences(*shapes: tuple[int, int]) -> Iterator[Feeds]:
    for batch, length in shapes:
        ids = np.random.default_rng(length).integers(1000, 20_000, (batch, length))
        ids[:, 0], ids[:, -1] = 101, 102
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def page(height: int, width: int) -> Feeds:
    """Lines of dark strokes on white, which a detector takes for text."""
    strokes = np.random.default_rng(height).random((height // 3, width // 2)) < 0.45
    ink = strokes.repeat(3, 0).repeat(2, 1) & (np.arange(height // 3 * 3) % 32 > 18)[:, None]
    return {"x": np.broadcast_to(np.resize(np.where(ink, -1, 1), (height, width)), (1, 3, height, width)).astype("f4")}


def sound(rate: int, length: int) -> Feeds:
    time = np.arange(length) / rate
    voice = sum(np.sin(2 * np.pi * 140 * k * time) / k for k in range(1, 12)) / 8
    return {"input": voice[None].astype("f4"), "state": normal(2, 1, 128) / 4, "sr": np.array(rate)}


def speech(length: int) -> Feeds:
    ids = np.random.default_rng(length).integers(14, 60, (1, length)) * (np.arange(length) % 2 == 0)
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0.667, 1, 0.8])}


def real_models(zoo: Path, published: Path) -> Iterator[Subject]:
    for name, faults in ("minilm", 5), ("mobilenetv2", 5), ("resnet50", 5):
        feeds = dict(np.load(zoo / name / "inputs.npz"))
        spec = {"shapes": {key: list(array.shape) for key, array in feeds.items()}}
        yield Subject(name, zoo / name / "model.onnx", spec, [feeds], faults)
    text = {"dims": {"batch_size": between(1, 2), "sequence_length": between(1, 64)}}
    audio = {"shapes": {"input": [1, between(288, 576)], "state": [2, 1, 128]}}
    image = {"shapes": {"x": [1, 3, between(32, 160), between(32, 160)]}}
    phonemes = {"dims": {"batch_size": 1, "phonemes": between(3, 24)}, "bounds": {"/Range_output_0": 256}}
    for name, spec, cases, faults in [
        ("minilm_quantised", text, list(sentences((1, 9), (2, 40))), 10),
        ("silero_vad", audio, [sound(16_000, 576), sound(8000, 288)], 15),
        ("ppocr_detector", image, [page(96, 160)], 5),
        ("piper", phonemes, [speech(19)], 5),
    ]:
        yield Subject(name, published / name / "model.onnx", spec, cases, faults)


def made_models(first: int) -> Iterator[Subject]:
    for make in (*networks.NETWORKS, *networks.UNRULY):
        yield Subject(make.__name__, *make(), 20)
    for seed in range(first, first + RANDOM_MODELS):
        graphs = RandomGraphs(seed)
        model = graphs.model(graphs=2, length=12)
        yield Subject(f"random {seed}", model, {"dims": {N: between(1, 19)}}, list(map(graphs.feeds, (2, 6, 13))), 5)


def compiled(subject: Subject, model: Path, out: Path, *, verify: bool) -> tuple[bool, list[list[np.ndarray] | None]]:
    """Whether the library passed, and its outputs on each case that it takes."""
    out.mkdir()
    try:
        compile_model(model, spec_of(**subject.spec, verify=verify), out)
        passed = json.loads((out / "verification.json").read_bytes())["status"] == "passed"
    except VerificationFailed:
        passed = False

    def run(feeds: Feeds) -> list[np.ndarray] | None:
        with load_model(out) as library:
            names = [port.name for port in library.get_inputs()]
            try:
                return library.run(None, {name: feeds[name] for name in names})
            except ValueError:
                return None

    return passed, list(map(run, subject.cases))


def movement(right: list[np.ndarray] | None, found: list[np.ndarray] | None) -> float:
    assert right is not None
    if found is None or [y.shape for y in right] != [y.shape for y in found]:
        return np.inf
    peaks = [largest_finite(x[np.abs(x) < _MASK]) or 1 for x in right]
    return max(float(distance(x, y).max(initial=0)) / peak for x, y, peak in zip(right, found, peaks))


def campaign(subject: Subject, first: int) -> Counter[str]:
    counts: Counter[str] = Counter(models=1)
    with TemporaryDirectory() as temporary, patch.object(Inspector, "_narrowed", lambda _, case, found: found):
        model = subject.model
        if not isinstance(model, Path):
            onnx.save(subject.model, model := Path(temporary, "model.onnx"))
        passed, right = compiled(subject, model, Path(temporary, "right"), verify=True)
        counts["false alarms"] += not passed
        for number in range(subject.faults):
            kind, seed = KINDS[number % len(KINDS)], first + number
            try:
                with planted(kind, seed), TemporaryDirectory() as out:
                    passed, found = compiled(subject, model, Path(out, "faulty"), verify=True)
            except Unsuitable:
                continue
            moved = max(map(movement, right, found))
            size = "large" if moved > MATTERS else "small"
            counts.update(
                ["planted", size, f"{kind}: {size}", *[f"{size} caught", f"{kind}: {size} caught"] * (not passed)]
            )
            if passed and size == "large":
                print(
                    f"Missed in {subject.name}: {kind}, seed {seed}, which moves an output by {moved:.1%}.", flush=True
                )
    print(f"{subject.name:<18}{_line(counts)}", flush=True)
    return counts


def _line(counts: Counter[str]) -> str:
    caught = "{large caught} of {large} that matter caught, and {small caught} of {small} that do not".format_map(
        counts
    )
    return f"{counts['planted']:>4} planted; {caught}; {counts['false alarms']} false alarms"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("published", type=Path)
    parser.add_argument("names", nargs="*", help="take only the models whose names begin so")
    parser.add_argument("--first", type=int, default=0, help="the first seed of the faults and the random models")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    everything = [*real_models(args.zoo, args.published), *made_models(args.first)]
    subjects = [each for each in everything if each.name.startswith(tuple(args.names) or "")]
    run: Callable[[Subject], Counter[str]] = partial(campaign, first=args.first)
    with ProcessPoolExecutor(args.workers) as pool:
        total = sum(pool.map(run, subjects), Counter())
    for kind in KINDS:
        print(f"{kind:<18}{total[f'{kind}: large caught']} of {total[f'{kind}: large']} that matter caught")
    print(f"{total['models']} models: {_line(total)}")
    return int(total["large caught"] < 0.99 * total["large"] or total["false alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main())
