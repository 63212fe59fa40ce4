"""Python's garbage collector would take a tenth of the time of the tests that compile."""

import gc


def collect_less():
    """What exists by now, such as the imported modules, is never visited again, and the rest seldom."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
