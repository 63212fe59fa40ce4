"""The builder that a device's schedules write with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compiler.ir.expr import below
from compiler.ir.loops import Barrier, Threads
from compiler.ir.offsets import unflatten
from compiler.ir.sizes import Axis, Size, Var, ceil_divide, largest, least
from compiler.schedule.common.builder import KernelBuilder
from compiler.target import GpuTarget


class GpuBuilder(KernelBuilder):
    """A kernel is `with s.tasks(...)` for its blocks, the shared memory that they `allocate`, and one `s.threads`."""

    def __init__(self, target: GpuTarget) -> None:
        super().__init__()
        self.target = target
        self.avoided: set[str] = set()
        """The names in loops that the kernel takes over as they are."""

    def fresh(self, name: str) -> str:
        found = super().fresh(name)
        return self.fresh(name) if found in self.avoided else found

    @contextmanager
    def threads(self, count: int) -> Iterator[Size]:
        axis = Axis(self.fresh("thread"), count)
        with self.capture() as body:
            yield axis.index
        self.add(Threads(axis, tuple(body)))

    def barrier(self) -> None:
        self.add(Barrier())

    @contextmanager
    def if_below(self, name: str, value: Size, extent: Size) -> Iterator[Size]:
        """Runs the body only in the threads where the value lies below the extent, and gives it as an index."""
        with self.only_if(below(value, extent)):
            yield self.let(name, value, extent)

    def clamped(self, name: str, value: Size, extent: Size) -> Size:
        """The value as an index, held below the extent. Threads beyond it repeat work, and so reach every barrier."""
        return self.let(name, least(value, extent - 1), extent)

    @contextmanager
    def in_turns(self, name: str, extent: Size, member: Size, members: int) -> Iterator[Size]:
        """A loop over one member's indices, where the members take turns, so that neighbours get neighbours."""
        with self.loop("turn", ceil_divide(extent - member, members)) as turn:
            yield self.let(name, turn * members + member, extent)

    def point(self, axes: Sequence[Axis], position: Size) -> dict[Var, Size]:
        """The index along each axis at a row-major position among them."""
        indices = unflatten(position, [axis.extent for axis in axes])
        return {axis: self.let("i", i, axis.extent) for axis, i in zip(axes, indices)}


def block_size(target: GpuTarget, wanted: Size) -> int:
    """The least power of two that is enough, or the most threads that the target takes."""
    return min(1 << max(largest(wanted) - 1, 0).bit_length(), target.attrs.max_threads)
