"""What the host's C needs to know to queue work on a device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from compiler.codegen.device import DeviceKernel
from compiler.codegen.kernel import task_count
from compiler.ir.expr import HOST
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, variables
from compiler.ir.steps import Launch, Step, Steps, is_transfer


@dataclass(frozen=True)
class DeviceQueue:
    """The runtime knows the device by its `number`, and a kernel by its place in `kernels`."""

    number: int
    kernels: Mapping[LoopFunction, DeviceKernel]
    offsets: Mapping[str, int]
    """Of each buffer, in the arena or the weights."""


@dataclass(frozen=True)
class LaunchBatch:
    """Launches on one device with no other step between them. While `dims` stay the same, so do the launches, and a
    driver may replay them as one."""

    queue: DeviceQueue
    launches: Steps

    @property
    def dims(self) -> set[Dim]:
        kernels = {step.kernel for step in self.launches if isinstance(step, Launch)}
        used = {kernel: printed for kernel, printed in self.queue.kernels.items() if kernel in kernels}
        counted = (var for kernel in used for var in variables(task_count(kernel)) if isinstance(var, Dim))
        return {*counted, *(dim for printed in used.values() for dim in printed.dims)}


def in_batches(steps: Steps, queues: Mapping[str, DeviceQueue]) -> Iterator[Step | LaunchBatch]:
    """The steps, with each run of several launches on a device as one."""

    for name, grouped in groupby(
        steps, lambda step: step.device if isinstance(step, Launch) and not is_transfer(step) else HOST
    ):
        group = tuple(grouped)
        yield from [LaunchBatch(queues[name], group)] if name in queues and len(group) > 1 else group
