"""One side's turn in a race. It needs nothing installed, so that a peer in another environment is timed alike."""

import statistics
import time
from collections.abc import Callable, Sequence

PAUSE_SECONDS = 0.15
TURN_SECONDS = 0.2


def turn(
    run: Callable[[], object],
    pause: float = PAUSE_SECONDS,
    seconds: float = TURN_SECONDS,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    time.sleep(pause)
    run()
    times: list[float] = []
    while sum(times) < seconds:
        start = clock()
        run()
        times.append(clock() - start)
    return statistics.median(times)


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Of times that were taken in the same rounds."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))
