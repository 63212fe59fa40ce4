"""Our own code generator for CPUs. It takes every operator, since it needs only the operator's definition."""

from compiler.backends.native import estimates
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.steps import Program
from compiler.placement.backend import EVERY_OP, Backend, Options
from compiler.schedule.kernels import lower_region
from compiler.target import Target


class Native(Backend):
    def estimate(self, call: Call, target: Target) -> float:
        return estimates.estimate(call, target)

    def crossing(self, tensor: Buffer, target: Target) -> float:
        return estimates.crossing(tensor, target)

    def compile(self, region: Function, options: Options) -> Program:
        return lower_region(region, options.target, options.precision, allows_winograd=options.allows_winograd)


NATIVE = Native("native")
NATIVE.supports(EVERY_OP)
