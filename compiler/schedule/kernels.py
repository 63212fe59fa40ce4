"""Compiles a region into launches. Stages that differ only in their buffers share one kernel, scheduled once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, cast

from compiler.ir.dtypes import DType
from compiler.ir.expr import HOST, Buffer, Scope
from compiler.ir.graph import Function
from compiler.ir.loops import Block, Compute, LoopFunction, Store, statements
from compiler.ir.printer import digest
from compiler.ir.steps import (
    Embedding,
    KernelFacts,
    Launch,
    Layout,
    Program,
    Step,
    Steps,
    all_steps,
    reads,
    with_blocks,
)
from compiler.ir.traverse import renaming
from compiler.ir.verify import verify, verify_device_kernel
from compiler.lower.axes import normalised
from compiler.lower.choices import Choices
from compiler.lower.constants import Constants, fold_constants
from compiler.lower.fusion.unchain import unchained_for_one_token
from compiler.lower.in_place.state import grow_in_place
from compiler.lower.op_patterns import OpPattern, pattern_of
from compiler.lower.passes import fuse
from compiler.lower.segments import Segment, map_segments, without_dead_stages
from compiler.lower.storage.halves import store_rounded_weights
from compiler.lower.storage.weights import merge_views, narrow_exact_weights, read_packed_copies
from compiler.lower.work import bytes_of, flops, tasks_of
from compiler.schedule import choice
from compiler.schedule.common.config import Config
from compiler.schedule.cpu.builder import CpuBuilder
from compiler.schedule.cpu.preferences import preferences
from compiler.schedule.gpu.builder import GpuBuilder
from compiler.schedule.gpu.preferences import device_preferences
from compiler.spec import Precision
from compiler.target import GpuTarget, Target

_MOST_OPS_IN_NAME = 4
_VIEW_OPS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class Scheduled:
    """A stage's kernel, and the stages that its schedule wants around it. The kernel may have an empty body."""

    before: tuple[Compute, ...]
    kernel: LoopFunction
    facts: KernelFacts
    after: tuple[Compute, ...]


def schedule(stage: LoopFunction, target: Target | GpuTarget, precision: Precision = "float32") -> Scheduled:
    """The stage's kernel under the config that the cost model prefers."""
    declined: list[str] = []
    config = choice.choose(choice.candidates(stage, target, precision, declined))
    scheduled = emit(stage, target, config, [f"Not tensorized: {why}." for why in dict.fromkeys(declined)])
    return replace(scheduled, facts=replace(scheduled.facts, declined=tuple(declined)))


def emit(stage: LoopFunction, target: Target | GpuTarget, config: Config[Any], remarks: Sequence[str]) -> Scheduled:
    """`remarks` are sentences for the report."""
    s = CpuBuilder(target) if isinstance(target, Target) else GpuBuilder(target)
    config.emit(s, stage)

    stored = dict.fromkeys(stmt.target.buffer for stmt in statements(s.body) if isinstance(stmt, Store))
    outputs = tuple(y for y in stored if y.scope == Scope.GLOBAL) if s.after else stage.outputs
    outputs += tuple(y for y in stored if y.scope == Scope.GLOBAL and y not in outputs)
    kernel = replace(stage, outputs=outputs, body=s.body, rounds_to=s.rounds_to or stage.rounds_to)
    verify(kernel, after="schedule")
    if isinstance(target, GpuTarget) and kernel.body:
        verify_device_kernel(kernel, target.attrs.max_threads, target.static_shared_bytes)

    sentences = [config.describe(stage), *s.notes, *remarks]
    sentences += [f"It is a step of {stage.algorithm}."] if stage.algorithm else []
    counted = kernel if s.after and not kernel.block_program else stage
    work = flops(counted.body), bytes_of(counted.params)
    tasks = tasks_of(kernel) if isinstance(target, Target) else None
    facts = KernelFacts(" ".join(sentences), pattern_of(stage), *work, tuple(s.intrinsics), config, tasks)
    return Scheduled(tuple(s.before), kernel, facts, tuple(s.after))


def lower_region(
    region: Function,
    target: Target | GpuTarget,
    precision: Precision,
    device: str = HOST,
    winograd: bool = False,
    halves: Sequence[DType] = (),
    choices: Choices | None = None,
) -> Program:
    """`halves` are the types in which a float32 weight is stored if that loses nothing."""
    definition = region.expand()
    verify(definition, after="expand")
    definition, growths = grow_in_place(without_dead_stages(definition), region.state if device == HOST else ())
    constants, layouts = Constants(definition.constants), dict[str, Layout | None].fromkeys(growths)
    choices = (choices or Choices()).on(target, precision)
    launcher = _Launcher(target, precision, device, constants, choices)
    cpu = preferences(target, precision, winograd, choices) if isinstance(target, Target) else None
    gpu = device_preferences(target, precision) if isinstance(target, GpuTarget) else None

    embeddings: dict[str, Embedding] = {}

    def fused(segment: Segment) -> Steps:
        segment = fuse(segment, cpu, gpu)
        layouts.update(segment.layouts)
        embeddings.update(segment.embeddings)
        return tuple(map(unchained_for_one_token, segment.stages))

    steps = map_segments(fold_constants(definition, constants), constants, fused)
    steps = narrow_exact_weights(merge_views(steps, constants), constants, halves)
    steps = store_rounded_weights(steps, constants) if gpu and gpu.half else steps
    steps = launcher.launched(read_packed_copies(steps, constants, launcher.packings))
    weights = (buffer for step in all_steps(steps) for buffer in reads(step) if buffer in constants)
    values = {x: partial(constants.value, x) for x in weights}
    return Program(steps, values, layouts=layouts, growths=growths, embeddings=embeddings)


class _Launcher:
    def __init__(
        self, target: Target | GpuTarget, precision: Precision, device: str, constants: Constants, choices: Choices
    ) -> None:
        self._target, self._precision, self._device = target, precision, device
        self._constants, self._choices = constants, choices
        self._scheduled: dict[tuple[tuple[Buffer, ...], Block], dict[object, Scheduled]] = {}
        """The kernels of each stage by their config, the default first."""

    def launched(self, steps: Steps) -> Steps:
        """The steps, with launches in the place of each stage."""
        result: list[Step] = []
        for step in steps:
            if isinstance(step, LoopFunction):
                result += self._launches(step, _name(step))
            else:
                result.append(with_blocks(step, self.launched))
        return tuple(result)

    def packings(self, stage: LoopFunction) -> list[Compute]:
        """How each weight is computed that the stage's schedule wants packed."""
        scheduled, args = self._scheduled_for(stage, _name(stage))
        return [self._packed(x, args) for x in scheduled.before if x.output.scope == Scope.WEIGHTS]

    def _scheduled_for(self, stage: LoopFunction, name: str) -> tuple[Scheduled, dict[Buffer, Buffer]]:
        """Also returns the stage's buffer for each of the kernel's parameters."""
        params = _parameters(stage, self._constants)
        plain = replace(stage.rewritten(renaming(params)), name=name)
        if not (known := self._scheduled.setdefault((plain.outputs, plain.body), {})):
            default = schedule(plain, self._target, self._precision)
            known[default.facts.config] = default

        def configs() -> list[Any]:
            return choice.in_order_of_promise(choice.candidates(plain, self._target, self._precision))

        if (config := self._choices.pick("schedule", plain, next(iter(known)), configs)) not in known:
            known[config] = emit(plain, self._target, cast(Config[Any], config), ["Tuning chose this."])
        return known[config], {param: buffer for buffer, param in params.items()}

    def _packed(self, compute: Compute, args: dict[Buffer, Buffer]) -> Compute:
        """Adds a packed weight to the constants and to `args`. It is named after its contents, so kernels that want the
        same layout share one copy."""
        contents = digest(f"{compute.axes} {compute.shape} {renaming(args).expr(compute.value)}")
        args[compute.output] = Buffer(f"packed~{contents}", compute.output.dtype, compute.output.shape)
        packing = compute.rewritten(renaming(args))
        self._constants.derive(LoopFunction("pack", (packing.output,), (packing,)))
        return packing

    def _launches(self, stage: LoopFunction, name: str, depth: int = 0) -> Iterator[Launch]:
        """`depth` counts the schedules that have handed this stage on. It keeps their workspaces' names apart."""
        scheduled, args = self._scheduled_for(stage, name)

        def with_workspaces(function: LoopFunction) -> LoopFunction:
            for y in function.outputs:
                args.setdefault(y, replace(y, name=f"{stage.outputs[0].name}~{y.name}~{depth}"))
            return function

        def run(compute: Compute, name: str) -> Iterator[Launch]:
            if compute.output.scope == Scope.WEIGHTS:
                self._packed(compute, args)
            else:
                extra = LoopFunction(name, (compute.output,), (compute,), origins=stage.origins)
                extra = with_workspaces(extra).computing(normalised(compute)).rewritten(renaming(args))
                pattern = OpPattern.INJECTIVE if compute.reduction is None else OpPattern.REDUCTION
                yield from self._launches(extra.with_attr("op_pattern", pattern), name, depth + 1)

        for compute in scheduled.before:
            yield from run(compute, "pack" if stage.group else name)
        if (kernel := with_workspaces(scheduled.kernel)).body:
            buffers = tuple(args[param].on(self._device) for param in kernel.params)
            yield Launch(kernel, buffers, scheduled.facts, origins=stage.origins)
        for compute in scheduled.after:
            yield from run(compute, name)


def _parameters(stage: LoopFunction, constants: Constants) -> dict[Buffer, Buffer]:
    """Operands become x0, x1 and so on, weights w0, and results y0."""
    numbers = {letter: count() for letter in "xwy"}
    letters = {x: "y" if x in stage.outputs else "w" if x in constants else "x" for x in stage.params}
    scopes = {"x": Scope.GLOBAL, "w": Scope.WEIGHTS, "y": Scope.GLOBAL}
    return {x: Buffer(f"{c}{next(numbers[c])}", x.dtype, x.shape, scope=scopes[c]) for x, c in letters.items()}


def _name(stage: LoopFunction) -> str:
    ops = dict.fromkeys(origin.op.lower() for origin in stage.origins if origin.op not in _VIEW_OPS)
    return "_".join(list(ops)[:_MOST_OPS_IN_NAME]) or "copy"
