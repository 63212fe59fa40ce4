"""Every pass, in order."""

from collections.abc import Callable
from pathlib import Path

from compiler.spec import Spec

Progress = Callable[[str, float], None]


def compile_model(
    model: Path, spec: Spec, out: Path, *, samples: Path | None = None, progress: Progress = lambda stage, done: None
) -> None:
    """Writes the bundle into the empty folder `out`. A failure leaves the reports that were reached."""
    raise NotImplementedError
