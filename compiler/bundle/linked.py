"""A whole model as C and constants, ready to be built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from compiler.ir.dtypes import Array
from compiler.ir.types import Signature


@dataclass(frozen=True)
class Weight:
    """A constant at its offset from `kiln_frame.weights`. It is computed when it is written, one at a time."""

    offset: int
    bytes: int
    compute: Callable[[], Array]


@dataclass(frozen=True)
class Linked:
    """`sources` holds C files and headers by name. Together they define `kiln_compiled_program`."""

    signature: Signature
    sources: Mapping[str, str]
    weights: Sequence[Weight]
    arena_bytes: int
    scratch_bytes: int
