"""Joins the regions' programs into one: places weights and buffers, and prints the C."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from compiler.bundle.linked import Linked, Weight
from compiler.codegen.helpers import helper_header
from compiler.codegen.host import print_host
from compiler.codegen.kernel import ALIGNMENT, SIGNATURE, print_kernel
from compiler.codegen.text import c_comment, c_identifier
from compiler.ir.dtypes import Array
from compiler.ir.expr import Buffer
from compiler.ir.graph import Module, origins_of
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import Launch, Program, Step, Steps, all_steps, learnt_by, reads, with_blocks
from compiler.lower.memory import plan_memory

_FILE_CHARACTERS = 100_000  # Files are compiled in parallel, and each costs a start of the compiler.
_INCLUDE = '#include "helpers.h"\n\n'


def number_kernels(programs: Sequence[Program]) -> list[Program]:
    """Gives each distinct kernel its name in the library: `k3_conv_relu`."""
    named: dict[object, LoopFunction] = {}

    def one(step: Step) -> Step:
        if not isinstance(step, Launch):
            return with_blocks(step, lambda block: tuple(map(one, block)))
        key = step.kernel.outputs, step.kernel.body
        if key not in named:
            named[key] = replace(step.kernel, name=f"k{len(named)}_{c_identifier(step.kernel.name)}")
        return replace(step, kernel=named[key])

    return [replace(program, steps=tuple(map(one, program.steps))) for program in programs]


def link(module: Module, programs: Sequence[Program]) -> Linked:
    """The programs are in the order in which they run. They know each other's buffers by name."""
    signature, main = module.signature, module.main
    steps = tuple(step for program in programs for step in program.steps)
    slots = {dim: slot for slot, dim in enumerate((*signature.dims, *learnt_by(steps)))}

    weights = _place_weights(steps, {b.name: (b, make) for program in programs for b, make in program.weights.items()})
    addresses = {name: f"(void *)(frame->weights + {weight.offset})" for name, weight in weights.items()}
    addresses |= {buffer.name: f"frame->inputs[{position}]" for position, buffer in enumerate(main.inputs)}
    addresses |= {buffer.name: f"frame->outputs[{position}]" for position, buffer in enumerate(main.outputs)}
    memory = plan_memory(steps, addresses)
    addresses |= {name: f"frame->arena + {offset}" for name, offset in memory.offsets.items()}

    launches = {step.kernel: step for step in reversed(list(all_steps(steps))) if isinstance(step, Launch)}
    kernels = {kernel: print_kernel(kernel, kernel.name, slots) for kernel in reversed(launches)}
    scratch = max((source.scratch_bytes for source in kernels.values()), default=0)
    host = print_host(steps, signature, slots, lambda buffer: addresses[buffer.name], memory.bytes, scratch)

    declarations = "".join(f"{SIGNATURE.format(kernel.name)};\n" for kernel in kernels)
    sources = {"program.c": f"{_INCLUDE}{declarations}\n{host}"}
    sources |= _in_files([f"{_heading(launches[kernel])}\n{source.text}" for kernel, source in kernels.items()])
    sources["helpers.h"] = helper_header(sources.values())
    return Linked(signature, sources, list(weights.values()), memory.bytes, scratch)


def _place_weights(steps: Steps, known: Mapping[str, tuple[Buffer, Callable[[], Array]]]) -> dict[str, Weight]:
    """Those that are read, in the order in which a run reads them."""
    placed: dict[str, Weight] = {}
    end = 0
    for name in (buffer.name for step in all_steps(steps) for buffer in reads(step)):
        if name in known and name not in placed:
            buffer, make = known[name]
            placed[name] = Weight(end + -end % ALIGNMENT, buffer.type.max_bytes, make)
            end = placed[name].offset + placed[name].bytes
    return placed


def _heading(launch: Launch) -> str:
    nodes = ", ".join(map(str, origins_of(launch)[:6])) or "a copy"
    return f"{c_comment(f'First used for {nodes}.')}\n{c_comment(launch.kernel.get_attr('schedule', ''))}"


def _in_files(kernels: Sequence[str]) -> dict[str, str]:
    files: list[str] = []
    for text in kernels:
        if not files or len(files[-1]) > _FILE_CHARACTERS:
            files.append(_INCLUDE.rstrip() + "\n")
        files[-1] += f"\n{text}"
    return {f"kernels{number}.c": text for number, text in enumerate(files)}
