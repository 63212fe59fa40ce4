"""The builder that a CPU's schedules write with."""

from compiler.ir import sizes
from compiler.ir.sizes import Size
from compiler.schedule.common.builder import KernelBuilder
from compiler.target import Target

_FEWEST_LANES = 4


class CpuBuilder(KernelBuilder):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def lanes(self, extent: Size) -> int:
        return lanes_for(self.target, extent)


def lanes_for(target: Target, extent: Size) -> int:
    """How many elements of a loop are taken at once: a register of float32, or fewer if the loop is shorter."""
    fitting = 1 << max(sizes.largest(extent), 1).bit_length() - 1
    lanes = min(target.vector_bytes // 4, fitting)
    return lanes if lanes >= _FEWEST_LANES else 1
