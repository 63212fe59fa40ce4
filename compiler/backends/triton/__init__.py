"""The backend that has Triton build a CUDA device's products, attention and norms.

Fusion and layouts stop at the edge of a region. So this backend also takes the calls around those kernels, which are
likely to become their epilogues. A stage that is left over and suits none of its schedules gets one of our own CUDA
kernels, and the report says so.
"""

from dataclasses import replace

from compiler.backends.gpu import GpuBackend, has_float64
from compiler.backends.triton.building import why_missing
from compiler.ir.graph import Call, Function
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import Launch, Program, Step, Steps, stages, with_blocks
from compiler.lower.contraction import contraction_of
from compiler.placement import Device, Options, Refusal
from compiler.target import CudaAttrs

NAME = "triton"

_OLDEST = 80
_MISSED = "Without it, products have no asynchronous copies or wgmma, and attention stores its scores"
_NOTHING_TO_GAIN = "it is a part of no product, attention or group of rows"


class Triton(GpuBackend):
    share_of_peak = 0.7

    def __init__(self, hardware: Device) -> None:
        super().__init__(replace(hardware, target=replace(hardware.target, uses_triton=True)))
        self.name, self._missing = NAME, why_missing()

    def obstacle(self, call: Call) -> Refusal | None:
        attrs, own = self.hardware.target.attrs, stages(call.definition.steps)
        assert isinstance(attrs, CudaAttrs)
        if refusal := super().obstacle(call):
            return refusal
        if attrs.capability < _OLDEST:
            return Refusal("arch", f"Triton uses tensor cores from sm_{_OLDEST} on, and the device is {attrs.arch}")
        if self._missing:
            return Refusal("unavailable", f"{self._missing} {_MISSED}")
        if any(map(has_float64, own)):
            return Refusal("dtype", "it computes in float64, which our Triton kernels do not")
        if any(not stage.compute for stage in own) and not any(map(contraction_of, own)):
            return Refusal("loops", "it is defined by plain loops, and Triton works on whole tiles")
        return None

    def compile(self, region: Function, options: Options) -> Program:
        program = super().compile(region, options)
        return replace(program, steps=self._attributed(program.steps))

    def _attributed(self, steps: Steps) -> Steps:
        """Marks the launches of our own kernels, each with the reason."""

        def marked(step: Step) -> Step:
            if not (isinstance(step, Launch) and isinstance(step.kernel, LoopFunction)) or step.kernel.block_program:
                return with_blocks(step, self._attributed)
            left = self.hardware.target.kind, next(iter(step.facts.declined), _NOTHING_TO_GAIN)
            return replace(step, facts=replace(step.facts, left_to=left))

        return tuple(map(marked, steps))
