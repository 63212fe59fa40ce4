"""Limits that keep every size, stride and offset of a library far from overflowing 64 bits."""

import math

from compiler.errors import LimitExceeded
from compiler.ir.types import TensorType

MOST_BYTES = 1 << 40

OPEN = 1 << 29
"""Stands for any larger number. A run-time size that can come near it has no bound."""


def require_room(tensor: TensorType, who: str) -> None:
    """An empty tensor has strides too, so a size of 0 does not excuse the others."""
    if math.prod(max(extent, 1) for extent in tensor.max_shape) * tensor.dtype.bytes > MOST_BYTES:
        raise LimitExceeded(
            f"{who} can need {tensor.dtype}{list(tensor.max_shape)}, and a tensor can take at most {MOST_BYTES} "
            "bytes. Lower the largest sizes in `dims`, `shapes` or `bounds`."
        )


def require_below_open(largest: int, what: str) -> None:
    if largest >= OPEN:
        raise LimitExceeded(f"{what} can be {largest}, and a size that varies must stay below {OPEN}. Lower it.")
