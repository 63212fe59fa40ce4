"""Runs a bundle in a process of its own.

A driver starts threads, installs signal handlers, may end the process, and is of no use to its forks afterwards. The
compiler is a library, so it opens none itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.verify.running.hosting import Hosted, hosted


@dataclass(frozen=True)
class ModelInChild:
    """A proxy with the methods of `Model` that the compiler calls. It raises what they raise in the child."""

    _model: Hosted

    def get_devices(self) -> dict[str, str]:
        return dict(self._model.call("get_devices"))

    def get_device_types(self) -> dict[str, str]:
        return dict(self._model.call("get_device_types"))

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        return list(self._model.call("run", output_names, dict(feeds)))

    def profile(self, feeds: Mapping[str, Any], runs: int) -> dict[str, Any]:
        return dict(self._model.call("profile", dict(feeds), runs))


@contextmanager
def load_in_child(bundle: Path) -> Iterator[ModelInChild]:
    with hosted(bundle / "model.py", "Model") as model:
        yield ModelInChild(model)
