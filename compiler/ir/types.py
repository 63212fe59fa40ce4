"""The type of a tensor, and the signature of a library."""

from dataclasses import dataclass
from typing import Literal

from compiler.ir.dtypes import DType
from compiler.ir.sizes import Dim, Shape, largest, product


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
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dims: tuple[Dim, ...]
    data_dims: tuple[Dim, ...] = ()
