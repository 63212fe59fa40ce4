"""Joins the regions' programs into one: places weights and buffers, and prints the C."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from textwrap import indent

from compiler.codegen.device import device_source, print_device_kernel
from compiler.codegen.helpers import helper_header
from compiler.codegen.kernel import ALIGNMENT, SIGNATURE, print_kernel
from compiler.codegen.text import c_comment, c_identifier
from compiler.ir.dtypes import DType
from compiler.ir.expr import HOST
from compiler.ir.graph import Module
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import (
    Foreign,
    Kernel,
    Launch,
    Program,
    Step,
    Steps,
    Transfer,
    data_dependent_dims,
    launches,
    with_blocks,
)
from compiler.link.host import print_host
from compiler.link.levels import Level
from compiler.link.linked import Linked, LinkedDevice, backend_folder
from compiler.link.places import Places, place_buffers
from compiler.link.queues import DeviceQueue
from compiler.link.waits import plan_waits
from compiler.placement import Device, Library

_FILE_CHARACTERS = 100_000  # Files are compiled in parallel, and each costs a start of the compiler.
_INCLUDE = '#include "helpers.h"\n\n'
_DEVICE_ALIGNMENT = 256
_RESERVED_BYTES = 256  # At the start of a device's arena, for the fault word.


def number_kernels(programs: Sequence[Program], first: int = 0) -> list[Program]:
    """Gives each distinct kernel its name in the library, as in `k3_conv_relu`, and each launch its `region`."""
    named: dict[object, Kernel] = {}

    def numbered(steps: Steps, region: int) -> Steps:
        return tuple(one(step, region) for step in steps)

    def one(step: Step, region: int) -> Step:
        if not isinstance(step, Launch):
            return with_blocks(step, lambda block: numbered(block, region))
        kernel = step.kernel
        key = step.device, _identity(kernel)
        if key not in named:
            named[key] = replace(kernel, name=f"k{first + len(named)}_{c_identifier(kernel.name)}")
        return replace(step, kernel=named[key], region=region)

    return [replace(program, steps=numbered(program.steps, region)) for region, program in enumerate(programs)]


def _identity(kernel: Kernel) -> object:
    """Two kernels of one device are the same if this is."""
    match kernel:
        case Transfer():
            return kernel.inputs, kernel.outputs
        case Foreign():
            return kernel.outputs, kernel.body, kernel.backend, kernel.inputs, kernel.sizes, kernel.kept_bytes
    return kernel.outputs, kernel.body


def link(
    module: Module,
    levels: Mapping[Level, Sequence[Program]],
    libraries: Mapping[str, Library],
    devices: Sequence[Device] = (),
) -> Linked:
    """`levels` has the best first. The backends' `libraries` and the `devices` that no kernel needs are left out."""
    each = {level: _link_level(module, programs, devices, level.symbol) for level, programs in levels.items()}
    sources = {level.folder + name: text for level, linked in each.items() for name, text in linked.sources.items()}
    routines: dict[Foreign, Launch] = {}
    for launch in launches(tuple(step for programs in levels.values() for p in programs for step in p.steps)):
        if isinstance(launch.kernel, Foreign):
            routines.setdefault(launch.kernel, launch)
    used = {routine.backend: libraries[routine.backend] for routine in routines}
    for name, library in used.items():
        sources |= _backend_sources(name, library, routines)
    best, *lower = each.values()
    return replace(best, sources=sources, libraries=used, lower=lower)


def _link_level(module: Module, programs: Sequence[Program], devices: Sequence[Device], symbol: str) -> Linked:
    """The programs are in the order in which they run. They know each other's buffers by name, and those of one device
    share one arena."""
    signature, main = module.signature, module.main
    steps = tuple(step for program in programs for step in program.steps)
    slots = {dim: slot for slot, dim in enumerate((*signature.dims, *data_dependent_dims(steps)))}
    first: dict[str, dict[Kernel, Launch]] = {HOST: {}}
    for launch in launches(steps):
        first.setdefault(launch.device, {}).setdefault(launch.kernel, launch)

    waits = plan_waits(steps)
    ports = {buffer.name: f"frame->inputs[{position}]" for position, buffer in enumerate(main.inputs)}
    ports |= {buffer.name: f"frame->outputs[{position}]" for position, buffer in enumerate(main.outputs)}
    places = place_buffers(programs, HOST, ALIGNMENT, ports, waits.held)
    addresses = {name: f"(void *)(frame->weights + {weight.offset})" for name, weight in places.weights.items()}
    addresses |= ports | {name: f"frame->arena + {offset}" for name, offset in places.arena.offsets.items()}

    linked_devices: list[LinkedDevice] = []
    queues: dict[str, DeviceQueue] = {}
    for device in (each for each in devices if each.name in first):
        there = place_buffers(programs, device.name, _DEVICE_ALIGNMENT)
        linked_devices.append(_link_device(device, first[device.name], there))
        queues[device.name] = DeviceQueue(len(queues), linked_devices[-1].kernels, _offsets(there))

    own = first[HOST]
    kernels = {k: print_kernel(k, k.name, slots) for k in own if isinstance(k, LoopFunction)}
    routines = [kernel for kernel in own if isinstance(kernel, Foreign)]
    arena, scratch = places.arena.bytes, max((source.scratch_bytes for source in kernels.values()), default=0)
    host, host_uses = print_host(
        steps, signature, slots, lambda x: addresses[x.name], arena, scratch, queues, waits.before, symbol
    )

    declarations = "".join(f"{SIGNATURE.format(kernel.name)};\n" for kernel in kernels)
    declarations += "".join(f"kiln_routine {routine.name};\n" for routine in routines)
    includes = '#include "kiln_device.h"\n' * bool(queues) + _INCLUDE
    sources = {"program.c": f"{includes}{declarations}\n{host}"}
    sources |= _in_files([f"{_heading(own[kernel])}\n{source.text}" for kernel, source in kernels.items()])
    sources["helpers.h"] = helper_header([host_uses, *(source.uses for source in kernels.values())])
    kept = sum(launch.kernel.kept_bytes for launch in launches(steps) if isinstance(launch.kernel, Foreign))
    return Linked(signature, sources, list(places.weights.values()), arena, scratch, {}, kept, devices=linked_devices)


def _link_device(device: Device, first: Mapping[Kernel, Launch], places: Places) -> LinkedDevice:
    kind = device.target.kind
    kernels = {k: print_device_kernel(k, k.name, kind) for k in first if isinstance(k, LoopFunction)}
    texts = [f"{_heading(first[kernel])}\n{printed.text}" for kernel, printed in kernels.items()]
    uses = [printed.uses for printed in kernels.values()]
    return LinkedDevice(
        device,
        source=device_source(texts, uses, kind),
        kernels=kernels,
        needs_float64=any((DType.FLOAT64, 1) in each.types for each in uses),
        weights=list(places.weights.values()),
        arena_bytes=_RESERVED_BYTES + places.arena.bytes,
    )


def _offsets(places: Places) -> dict[str, int]:
    """On a device, a kernel knows which of its buffers are weights, and is told only where they are."""
    offsets = {name: _RESERVED_BYTES + offset for name, offset in places.arena.offsets.items()}
    return offsets | {name: weight.offset for name, weight in places.weights.items()}


def _backend_sources(backend: str, library: Library, first: Mapping[Foreign, Launch]) -> dict[str, str]:
    texts = [f"{_heading(launch)}\n{_routine(each)}" for each, launch in first.items() if each.backend == backend]
    own = "\n".join(['#include "kiln_backend.h"\n', library.header, *texts])
    files = {**library.sources, "kiln_routines.c": own}
    return {f"{backend_folder(backend)}/{name}": text for name, text in files.items()}


def _heading(launch: Launch) -> str:
    nodes = ", ".join(map(str, launch.origins[:6])) or "a copy"
    return f"{c_comment(f'First used for {nodes}.')}\n{c_comment(launch.facts.description)}"


def _routine(kernel: Foreign) -> str:
    body = indent(f"{kernel.body}\nreturn NULL;", "    ")
    return f"const char *{kernel.name}(const kiln_call *call) {{\n{body}\n}}\n"


def _in_files(kernels: Sequence[str]) -> dict[str, str]:
    files: list[str] = []
    for text in kernels:
        if not files or len(files[-1]) > _FILE_CHARACTERS:
            files.append(_INCLUDE.rstrip() + "\n")
        files[-1] += f"\n{text}"
    return {f"kernels{number}.c": text for number, text in enumerate(files)}
