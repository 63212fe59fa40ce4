"""The cases of `trees.py`, and how they are timed. As a program, it times TL2cgen on each case that it is sent.

python -m benchmarks.tree_cases LIBRARY THREADS
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import turn

SINGLE_ROWS = 1000
PAUSE_SECONDS, TURN_SECONDS = 0.1, 0.1


def cases(rows: np.ndarray) -> dict[str, list[np.ndarray]]:
    """Returns, for each case, the input of each of its calls."""
    return {
        "1 row, the same": [rows[:1]] * SINGLE_ROWS,
        "1 row, a new one": list(rows[:SINGLE_ROWS, None]),
        f"{len(rows):,} rows": [rows],
    }


def seconds_per_call(call: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """Many calls are timed together, since reading the clock takes a noticeable share of one."""

    def call_on_all() -> None:
        for each in inputs:
            call(each)

    return turn(call_on_all, PAUSE_SECONDS, TURN_SECONDS) / len(inputs)


def time_tl2cgen(library: Path, threads: int) -> None:
    import tl2cgen

    predictor = tl2cgen.Predictor(library, nthread=threads)
    known = cases(np.load(library.with_name("rows.npy")).astype(predictor.threshold_type))  # This is not timed.

    def predict(rows: np.ndarray) -> object:
        return predictor.predict(tl2cgen.DMatrix(rows))

    for case in sys.stdin:
        print(seconds_per_call(predict, known[case.strip()]), flush=True)


if __name__ == "__main__":
    time_tl2cgen(Path(sys.argv[1]), int(sys.argv[2]))
