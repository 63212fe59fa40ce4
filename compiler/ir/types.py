"""The type of a tensor, and the signature of a library."""

from dataclasses import dataclass
from typing import Literal

from compiler.ir.dtypes import DType
from compiler.ir.sizes import Dim, Shape, Size, is_open, largest, product, variables


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def max_shape(self) -> tuple[int, ...]:
        return tuple(max(largest(extent), 0) for extent in self.shape)

    @property
    def max_bytes(self) -> int:
        return largest(product(self.max_shape)) * self.dtype.bytes

    @property
    def is_open(self) -> bool:
        return any(map(is_open, self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Labels:
    """What an output's tensor stands for. For "strings", each element is the position of a string in `values`. For
    "maps", each row is a map, and `values` has the key of each column."""

    kind: Literal["strings", "maps"]
    values: tuple[int | str, ...]


@dataclass(frozen=True)
class Port:
    """An input or output of a library, under its ONNX name."""

    name: str
    type: TensorType
    labels: Labels | None = None


@dataclass(frozen=True)
class Signature:
    """What a library takes and gives.

    Each of `dims` stands alone as some dimension of some input, which is where a run reads it. Other dimensions
    of inputs are numbers or formulas over `dims`. Those of outputs may also use the data-dependent `data_dims`.

    A library that `is_open` has sizes without a maximum, so it takes its memory for the sizes of each run. `presumed`
    pairs a dimension with the size that its label suggests. The library does not rely on those, but the model may.

    The last `state_count` inputs are kept by the library, and each is fed by the output that is as far from the end.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dims: tuple[Dim, ...]
    data_dims: tuple[Dim, ...] = ()
    is_open: bool = False
    presumed: tuple[tuple[Dim, Size], ...] = ()
    state_count: int = 0

    def is_lent(self, output: Port) -> bool:
        """Whether only a run can tell how much memory the output needs, so that the library has to provide it."""
        open_sizes = (size for size in output.type.shape if is_open(size))
        return self.is_open and any(not variables(size) <= set(self.dims) for size in open_sizes)
