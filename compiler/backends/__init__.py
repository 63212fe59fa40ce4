"""The backends, one folder each."""

from collections.abc import Sequence

from compiler.backends.native import NATIVE
from compiler.errors import InvalidSpec, did_you_mean
from compiler.placement import Backend

__all__ = ["BACKENDS", "NATIVE", "in_priority_order"]

BACKENDS: dict[str, Backend] = {NATIVE.name: NATIVE}


def in_priority_order(names: Sequence[str]) -> list[Backend]:
    """The named backends, and `native` last."""
    for name in names:
        if name not in BACKENDS:
            raise InvalidSpec(f"backends: there is no backend {name!r}. {did_you_mean(name, BACKENDS)}")
    return [*(BACKENDS[name] for name in dict.fromkeys(names) if name != NATIVE.name), NATIVE]
