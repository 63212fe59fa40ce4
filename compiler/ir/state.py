"""State: tensors that a library keeps in its context, and passes from an output of one run to an input of the next.

A state is usually dense, and a run writes the new one into spare memory, which takes its place if the run succeeds.
A state that a run only extends, as a decoder does its cache, instead has room to grow along one axis:

    [outer axes][capacity / lanes][inner axes][lanes]

With 1 lane that is row-major order with a longer axis. With more, neighbouring positions lie side by side, as a product
wants its columns.
"""

from dataclasses import dataclass

from compiler.ir.expr import Buffer, Load
from compiler.ir.offsets import flatten
from compiler.ir.sizes import OpenDim, Shape, product, variables
from compiler.limits import OPEN

BLOCK = 64
"""A capacity is a multiple of this many positions."""

BLOCKS = OpenDim("~state_blocks", 0, OPEN // BLOCK, 4)
"""The capacity in blocks. All the growing states of a context have the same, so that their layers can share kernels."""


@dataclass(frozen=True)
class Growth:
    """How a state lies that grows along `axis`. `lanes` is 1 or `BLOCK`."""

    axis: int
    lanes: int

    def memory(self, tensor: Buffer) -> Buffer:
        """The buffer that holds the dense `tensor`. It has the same name."""
        outer, inner = product(tensor.shape[: self.axis]), product(tensor.shape[self.axis + 1 :])
        return Buffer(tensor.name, tensor.dtype, (outer, BLOCKS * (BLOCK // self.lanes), inner, self.lanes))

    def element(self, tensor: Buffer, indices: Shape) -> Load:
        before, at, after = indices[: self.axis], indices[self.axis], indices[self.axis + 1 :]
        outer, inner = flatten(before, tensor.shape[: self.axis]), flatten(after, tensor.shape[self.axis + 1 :])
        return self.memory(tensor)[outer, at // self.lanes, inner, at % self.lanes]


def is_growing(buffer: Buffer) -> bool:
    """Whether the buffer is the memory of a growing state. Up to `BLOCK` elements past any of its own may be read."""
    return BLOCKS in variables(buffer.size)
