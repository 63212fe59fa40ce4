"""Work that a process of the service does again and again, whatever fails meanwhile."""

import logging
import threading
from collections.abc import Callable

from workers.errors import Unavailable
from workers.records import OUTAGES
from workers.store import FAULTS

log = logging.getLogger(__name__)

TRANSIENT_ERRORS = (*OUTAGES, *FAULTS, Unavailable)


def repeat(name: str, seconds: float, chore: Callable[[], None], until: threading.Event, delay: float = 0) -> None:
    """Runs `chore` in a thread of its own: first after `delay`, and then with a pause of `seconds` between runs."""

    def loop() -> None:
        pause = delay
        while not until.wait(pause):
            pause = seconds
            try:
                chore()
            except TRANSIENT_ERRORS as error:
                log.warning("The %s must wait: %s", name, error)
            except Exception:
                log.exception("The %s failed, and will be tried again.", name)

    threading.Thread(target=loop, name=name, daemon=True).start()
