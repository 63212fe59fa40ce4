"""One side of `chat.py`, in a process of its own. For each line that it is sent, it takes a turn and prints JSON.

python -m benchmarks.chat_turns tensorkiln|onnxruntime-genai FOLDER THREADS
"""

import json
import re
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

PROMPT, SHORT, LONG, DECODED = 256, 16, 1000, 32
MEASURES = f"prompt of {PROMPT}", f"decoding after {SHORT}", f"decoding after {LONG:,}"

Generate = Callable[[list[int]], Iterator[int]]


def tensorkiln(folder: Path, threads: int) -> Generate:
    return runpy.run_path(str(folder / "model.py"))["Model"](folder, threads).generate


def onnxruntime_genai(folder: Path, threads: int) -> Generate:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def generate(ids: list[int]) -> Iterator[int]:
        """Its cache gets just the room that the turn needs, and no token ends the turn early."""
        settings, length = genai.GeneratorParams(model), len(ids) + DECODED + 2
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, settings)
        generator.append_tokens(ids)
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return generate


def take_turn(generate: Generate) -> dict[str, float]:
    """Returns tokens a second. A prompt is timed from its ids to the first new token."""
    ids, rates = np.random.default_rng(0).integers(10, 40_000, LONG).tolist(), []
    for length in PROMPT, SHORT, LONG:
        start, tokens = time.perf_counter(), generate(ids[:length])
        next(tokens)
        middle = time.perf_counter()
        count = 0 if length == PROMPT else len(list(islice(tokens, DECODED)))
        rates.append(count / (time.perf_counter() - middle) if count else length / (middle - start))
        del tokens
    return dict(zip(MEASURES, rates))


if __name__ == "__main__":
    side, folder, threads = sys.argv[1:]
    generate = {"tensorkiln": tensorkiln, "onnxruntime-genai": onnxruntime_genai}[side](Path(folder), int(threads))
    for _ in sys.stdin:
        rates, status = take_turn(generate), Path("/proc/self/status").read_text()
        print(json.dumps(rates | {"MiB": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024}), flush=True)
