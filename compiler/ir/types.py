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
    They begin as zeros. `initial` has the first value of each dimension that only they have. If one of the outputs in
    `optional_state` is empty, its state stays as it was.

    A decoder that is compiled to `generate` can take so many tokens of `context` in all, if it has a limit.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dims: tuple[Dim, ...]
    data_dims: tuple[Dim, ...] = ()
    is_open: bool = False
    presumed: tuple[tuple[Dim, Size], ...] = ()
    state_count: int = 0
    initial: tuple[tuple[Dim, Size], ...] = ()
    optional_state: frozenset[str] = frozenset()
    context: int | None = None

    @property
    def visible(self) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        """The inputs and the outputs that are not state."""
        end = -self.state_count or None
        return self.inputs[:end], self.outputs[:end]

    @property
    def state(self) -> list[tuple[Port, Port]]:
        inputs, outputs = map(len, self.visible)
        return list(zip(self.inputs[inputs:], self.outputs[outputs:], strict=True))

    def is_lent(self, output: Port) -> bool:
        """Whether only a run can tell how much memory the output needs, so that the library has to provide it."""
        open_sizes = (size for size in output.type.shape if is_open(size))
        return self.is_open and any(not variables(size) <= set(self.dims) for size in open_sizes)
