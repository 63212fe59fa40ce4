"""A backend that hands its regions to a library, through C that it writes itself."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from textwrap import dedent

import numpy as np
from pydantic.dataclasses import dataclass as checked_dataclass

from compiler.ir.dtypes import Array
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Size
from compiler.ir.steps import Foreign, KernelFacts, Launch, Program, Step, is_size_check
from compiler.lower.work import bytes_of
from compiler.placement.backend import READS_DATA, Backend, Options, Refusal
from compiler.placement.work import work_of
from compiler.target import Target


class Unavailable(Exception):
    """The backend cannot be used here, or for this target. The message says why, and what to do."""


@checked_dataclass(frozen=True, kw_only=True)
class Library:
    """What a backend's routines need in order to be built and run."""

    header: str = ""
    """C that is placed before the routines."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """C files and headers, by their paths in a folder that is searched for includes."""
    links: Sequence[Path] = ()
    """Shared libraries to link with, each after those that it needs. Each file's name must be its soname."""
    carries: Sequence[Path] = ()
    """Further files to put beside those: licences, and libraries that they find through their own `$ORIGIN`."""
    needs: Sequence[str] = ()
    """The sonames that the system must supply, beyond glibc's."""
    openmp: bool = False
    """Whether the library uses GNU OpenMP. Its threads are then set to the context's count, and run all kernels."""


@dataclass(frozen=True, kw_only=True)
class Routine:
    """A kernel in C. `code` is the body of a function that takes `const kiln_call *call`, and may return a message.

    Buffers that are not the region's own may be made up freely, and get room in the arena. The routine is skipped in
    a run in which all its outputs are empty."""

    name: str
    code: str
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    calls: Sequence[Call] = ()
    """The region's calls that the routine computes. A routine that only moves data has none."""
    sizes: Sequence[Size] = ()
    constants: Mapping[Buffer, Array] = field(default_factory=dict)
    """The data of inputs that the backend worked out itself."""
    keeps_bytes: int = 0
    """The bytes that the routine allocates and keeps, with one context. They count for `require.max_memory_bytes`."""
    description: str = ""


class LibraryBackend(Backend):
    @abstractmethod
    def library(self, target: Target) -> Library:
        """Returns what the backend's routines need. Raises `Unavailable` if the backend cannot serve the target."""

    @abstractmethod
    def routines(self, region: Function, target: Target) -> Iterable[Routine]:
        """Returns the routines that fill the region's outputs from its inputs and constants, in running order."""

    def obstacle(self, call: Call) -> Refusal | None:
        is_plain = all(isinstance(step, LoopFunction) or is_size_check(step) for step in call.definition.steps)
        return None if is_plain else READS_DATA

    def compile(self, region: Function, options: Options) -> Program:
        with self.answering(f"the region that gives {', '.join(repr(y.name) for y in region.outputs)}"):
            return self._program(region, list(self.routines(region, options.target)))

    def _program(self, region: Function, routines: Sequence[Routine]) -> Program:
        if fault := next(_faults(region, routines), None):
            raise ValueError(fault)
        outside = {*region.inputs, *region.outputs, *region.constants}

        def scoped(buffer: Buffer) -> Buffer:
            return buffer if buffer in outside else Buffer(f"~{region.name}~{buffer.name}", buffer.dtype, buffer.shape)

        steps: list[Step] = [
            replace(step, origins=step.origins + call.origins)
            for call in region.calls
            for step in call.definition.steps
            if is_size_check(step)
        ]
        for routine in routines:
            buffers = (*routine.inputs, *routine.outputs)
            flops = sum(work_of(call).flops for call in routine.calls)
            facts = KernelFacts(
                routine.description or f"{self.name} computes it.", flops=flops, bytes=bytes_of(buffers)
            )
            origins = tuple(origin for call in routine.calls for origin in call.origins)
            steps.append(Launch(self._kernel(routine), tuple(map(scoped, buffers)), facts, origins=origins))
        constants = {**region.constants, **{x: data for each in routines for x, data in each.constants.items()}}
        return Program(tuple(steps), {scoped(x): partial(np.asarray, data) for x, data in constants.items()})

    def _kernel(self, routine: Routine) -> Foreign:
        def numbered(letter: str, buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
            return tuple(Buffer(f"{letter}{n}", x.dtype, x.shape) for n, x in enumerate(buffers))

        inputs, outputs = numbered("x", routine.inputs), numbered("y", routine.outputs)
        code = dedent(routine.code).strip()
        return Foreign(routine.name, self.name, inputs, outputs, tuple(routine.sizes), code, routine.keeps_bytes)


def _faults(region: Function, routines: Sequence[Routine]) -> Iterator[str]:
    """Yields a message for each way in which the routines misuse their buffers."""
    given = {*region.inputs, *region.constants}
    written: set[Buffer] = set()
    for routine in routines:
        who = f"the routine {routine.name!r}"
        for x, data in routine.constants.items():
            if (data.dtype, data.size) != (x.dtype.numpy, x.size):
                yield f"{who} gives {data.dtype}{list(data.shape)} as the data of {x.name!r}, which is {x.type}"
            given.add(x)
        unknown = (x for x in routine.inputs if x not in given and x not in written)
        yield from (f"{who} reads {x.name!r}, which nothing has written" for x in unknown)
        yield from (f"{who} writes {y.name!r}, which is an input or a constant" for y in routine.outputs if y in given)
        written.update(routine.outputs)
    yield from (f"no routine writes the region's output {y.name!r}" for y in region.outputs if y not in written)
