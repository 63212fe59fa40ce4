"""The assumed speed of a target, for the choices that depend on estimated time."""

from dataclasses import dataclass
from typing import Self

from compiler.target.kinds import Target

_HERTZ = 3e9


@dataclass(frozen=True)
class Rates:
    """The speed of a nominal core. It follows from the target's attrs alone, so a plan is the same on any worker."""

    flops_per_second: float
    """The peak in float32: two vector multiply-adds a cycle, or without them two vector operations."""
    bytes_per_second: float
    """The bandwidth for data that is not in the core's own caches."""

    @classmethod
    def of(cls, target: Target) -> Self:
        has_fma = not {"avx2", "neon"}.isdisjoint(target.keys)
        return cls(_HERTZ * target.vector_bytes / 4 * (4 if has_fma else 2), _HERTZ * 4)
