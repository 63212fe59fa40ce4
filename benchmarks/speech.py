"""Transcribes an utterance with Whisper-tiny.en, and times its encoder and its decoder beside onnxruntime.

    python -m benchmarks.speech [--threads 2] [--rounds 7]

The decoder is the merged file, compiled with `state` and no sizes. The command exits with 1 if the tokens differ, if
onnxruntime is faster on either model, or if a weights.bin is over 1.15 times its file.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from benchmarks.decoders import MOST_GROWTH
from benchmarks.machine import cpu_name
from benchmarks.trees import open_onnxruntime
from benchmarks.turns import median_ratio, turn
from compiler.bundle.load import load_model
from compiler.pipeline import compile_model
from compiler.spec import duration, parse_spec
from compiler.target import probe_host
from examples.transcribe import decode, spectrogram
from tests.support.speech import DECODER_SPEC, utterance, whisper_file

SPECS = {"encoder_model": {}, "decoder_model_merged": DECODER_SPEC}


class WithCache:
    """Hands onnxruntime's cache on from step to step. The encoder's part of it comes only from the first step."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self.reset()

    def reset(self) -> None:
        self._cache = {
            x.name: np.zeros((1, 6, 0, 64), np.float32) for x in self._session.get_inputs() if "past" in x.name
        }

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[np.ndarray]:
        presents = [name.replace("past_key_values", "present") for name in self._cache]
        results = self._session.run([*names, *presents], {**feeds, **self._cache})
        self._cache |= {name: new for name, new in zip(self._cache, results[len(names) :]) if new.size}
        return results[: len(names)]


def tokens_of(decoder: Any, heard: np.ndarray) -> list[int]:
    decoder.reset()
    return list(decode(decoder, heard))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args, meets_bars, ours, theirs = parser.parse_args(), True, [], []
    print(f"{cpu_name()}; {args.threads} threads")
    with TemporaryDirectory() as temporary:
        for name, spec in SPECS.items():
            (bundle := Path(temporary, name)).mkdir()
            model, verified = whisper_file(f"onnx/{name}.onnx"), {"require": {"verified": "native"}}
            compile_model(model, parse_spec({"target": probe_host().describe(), **verified, **spec}), bundle)
            growth = (bundle / "weights.bin").stat().st_size / model.stat().st_size
            print(f"{name} is verified, and its weights.bin is {growth:.2f} times the file", flush=True)
            meets_bars &= growth <= MOST_GROWTH
            ours.append(load_model(bundle, args.threads))
            theirs.append(open_onnxruntime(model, args.threads))
        feeds = {"input_features": spectrogram(utterance())}
        encoders = [partial(side[0].run, ["last_hidden_state"], feeds) for side in (ours, theirs)]
        decoders = [partial(tokens_of, x, encode()[0]) for x, encode in zip((ours[1], WithCache(theirs[1])), encoders)]
        got, want = (run() for run in decoders)
        text = Tokenizer.from_file(whisper_file("tokenizer.json")).compile().decode(got)
        print(f"{len(got)} tokens, which are {'' if got == want else 'not '}onnxruntime's:{text}")
        for name, runs in ("encoder", encoders), ("decoder", decoders):
            own, peers = zip(*([turn(run) for run in runs] for _ in range(args.rounds)))
            print(f"The {name} takes {duration(median(own))}, {median_ratio(peers, own):.2f}x onnxruntime")
            meets_bars &= median_ratio(peers, own) > 1
    return int(not (meets_bars and got == want))


if __name__ == "__main__":
    sys.exit(main())
