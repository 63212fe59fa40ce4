"""Our own code generator for devices. Like `native`, it needs only an operator's definition."""

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.loops import LoopFunction, expressions
from compiler.ir.sizes import OpenInputDim, Size, is_open, is_unbounded, typical, variables
from compiler.ir.steps import Program, Repeat, Step, Steps, all_steps, blocks, reads, stages
from compiler.ir.traverse import walk
from compiler.lower.work import flops
from compiler.placement import Backend, Device, Options, Refusal, work_of
from compiler.placement.backend import EVERY_OP, READS_DATA
from compiler.schedule.kernels import lower_region
from compiler.target import Target

_LAUNCH_SECONDS = 3e-6
_THREADS_AT_PEAK = 1 << 14
_MOST_OPERANDS = 64  # OpenCL promises a kernel 128 parameters, and sizes need some of them.


class GpuBackend(Backend):
    """Each device of a spec has its own instance, named after the device's kind. `target` is always the host's."""

    share_of_peak = 0.5

    def __init__(self, hardware: Device) -> None:
        super().__init__(hardware.target.kind)
        self.device, self.hardware = hardware.name, hardware
        self.supports(EVERY_OP)

    def obstacle(self, call: Call) -> Refusal | None:
        own = stages(call.definition.steps)
        if call.host_duty:
            return Refusal("shape", f"it {call.host_duty}, which is the host's work")
        if any(reads(step) for step in all_steps(call.definition.steps) if not isinstance(step, LoopFunction)):
            return READS_DATA
        if any(_grows_within_a_run(size) for x in call.definition.buffers for size in x.shape):
            return Refusal("shape", "data decides an open size of it, and a device's memory is set as a run begins")
        if (most := max((len(stage.params) for stage in own), default=0)) > _MOST_OPERANDS:
            return Refusal("operands", f"it touches {most} tensors at once; a kernel takes {_MOST_OPERANDS}")
        if not self.hardware.target.attrs.float64 and any(map(has_float64, own)):
            return Refusal("dtype", f"it computes in float64, which the device {self.device!r} lacks")
        return None

    def estimate(self, call: Call, target: Target) -> float:
        attrs, steps = self.hardware.target.attrs, call.definition.steps
        slowed = sum(flops(stage.body) * max(_THREADS_AT_PEAK / _parallelism(stage), 1) for stage in stages(steps))
        computing = slowed / (attrs.gflops * 1e9 * self.share_of_peak)
        launching = _LAUNCH_SECONDS * (1 + _launches_in_loops(steps))
        return launching + max(computing, work_of(call).bytes / (attrs.memory_gb_per_second * 1e9))

    def crossing(self, tensor: Buffer, target: Target) -> float:
        return self.hardware.copy_seconds(tensor)

    def compile(self, region: Function, options: Options) -> Program:
        return lower_region(region, self.hardware.target, options.precision, self.device, choices=options.choices)


def _grows_within_a_run(size: Size) -> bool:
    return is_unbounded(size) and any(not isinstance(var, OpenInputDim) and is_open(var) for var in variables(size))


def _launches_in_loops(steps: Steps, trips: int = 0) -> int:
    """Counts the launches inside loops at typical sizes. Stages outside loops are left out, as likely to be fused."""

    def within(step: Step) -> int:
        inner = max(trips, 1) * step.dim.typical if isinstance(step, Repeat) else trips
        return sum(_launches_in_loops(block, inner) for block in blocks(step))

    return sum(trips if isinstance(step, LoopFunction) else within(step) for step in steps)


def has_float64(stage: LoopFunction) -> bool:
    return any(node.dtype == DType.FLOAT64 for node in walk(*expressions(stage.body)))


def _parallelism(stage: LoopFunction) -> int:
    """Returns how many threads the stage can keep busy. A stage of plain loops has one thread for each task."""
    loop = stage.task_loop
    return max(stage.compute.steps if stage.compute else typical(loop.axis.extent) if loop else 1, 1)
