"""Joins the regions' programs into one library: it places the weights and buffers, and prints the C."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from textwrap import indent

from compiler.codegen.device import print_device_kernel
from compiler.codegen.dialects import DIALECTS
from compiler.codegen.helpers import device_header, helper_header
from compiler.codegen.kernel import ALIGNMENT, SIGNATURE, print_kernel
from compiler.codegen.text import c_comment, c_identifier
from compiler.codegen.triton import print_triton_kernel
from compiler.ir.dtypes import DType
from compiler.ir.expr import HOST
from compiler.ir.graph import Module
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, Size
from compiler.ir.state import BLOCKS
from compiler.ir.steps import Foreign, Kernel, Launch, Program, Steps, data_dependent_dims, launches, with_blocks
from compiler.ir.types import Signature
from compiler.link.blocks import plan_device_blocks
from compiler.link.host import HostPrinter
from compiler.link.host_memory import plan_host_memory
from compiler.link.levels import Level
from compiler.link.linked import Linked, LinkedDevice, backend_folder
from compiler.link.memory import place_weights, plan_memory
from compiler.link.residents import plan_residents
from compiler.link.state import plan_state
from compiler.link.waits import plan_waits
from compiler.placement import Device, Library

_FILE_CHARACTERS = 100_000  # Files are compiled in parallel, and each costs a start of the compiler.
_INCLUDE = '#include "helpers.h"\n'
_DEVICE_ALIGNMENT = 256
_RESERVED_BYTES = 256  # A device's arena starts with this much room for the fault word.


def number_kernels(programs: Sequence[Program], first: int = 0) -> list[Program]:
    """Gives each distinct kernel its name in the library, as in `k3_conv_relu`, and each launch its `region`."""
    named: dict[object, Kernel] = {}

    def rename(launch: Launch, region: int) -> Launch:
        kernel = launch.kernel
        key = launch.device, _identity(kernel)
        if key not in named:
            named[key] = replace(kernel, name=f"k{first + len(named)}_{c_identifier(kernel.name)}")
        return replace(launch, kernel=named[key], region=region)

    def numbered(steps: Steps, region: int) -> Steps:
        inner = partial(numbered, region=region)
        return tuple(rename(step, region) if isinstance(step, Launch) else with_blocks(step, inner) for step in steps)

    return [replace(program, steps=numbered(program.steps, region)) for region, program in enumerate(programs)]


def _identity(kernel: Kernel) -> object:
    """Returns a key that is equal for two kernels of one device if they can share their code."""
    if isinstance(kernel, Foreign):
        return kernel.outputs, kernel.body, kernel.backend, kernel.inputs, kernel.sizes, kernel.kept_bytes
    return (kernel.outputs, kernel.body) if isinstance(kernel, LoopFunction) else (kernel.inputs, kernel.outputs)


def link(
    module: Module,
    levels: Mapping[Level, Sequence[Program]],
    libraries: Mapping[str, Library],
    devices: Sequence[Device],
) -> Linked:
    """Links the programs of all `levels`, the best first. Libraries and devices that no kernel needs are left out."""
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
    """Links one level's programs, which are in the order in which they run. They refer to each other's buffers by name,
    and all programs of one device share one arena."""
    signature = module.signature
    steps = tuple(step for program in programs for step in program.steps)
    growths = {name: growth for program in programs for name, growth in program.growths.items()}
    card = next((x.name for x in devices if x.has_addresses and x.name in {y.device for y in launches(steps)}), None)
    residents = plan_residents(module, steps, card) if card else ()
    state, later_dims = plan_state(module, growths, residents), (*data_dependent_dims(steps), *[BLOCKS] * bool(growths))
    slots = {dim: slot for slot, dim in enumerate((*signature.dims, *later_dims))}
    first: dict[str, dict[Kernel, Launch]] = {HOST: {}}  # This has the first launch of each kernel, by device.
    for launch in launches(steps):
        first.setdefault(launch.device, {}).setdefault(launch.kernel, launch)

    own = first[HOST]
    kernels = {k: print_kernel(k, k.name, slots) for k in own if isinstance(k, LoopFunction)}
    waits, weights = plan_waits(steps), place_weights(programs, HOST, ALIGNMENT)
    memory = plan_host_memory(module, steps, weights, waits.held, {k: x.scratch_ends for k, x in kernels.items()})
    on_devices = [_link_device(each, programs, first[each.name], signature) for each in devices if each.name in first]
    on_devices = [replace(each, residents=residents) if each.name == card else each for each in on_devices]
    slots |= {dim: slot for slot, dim in enumerate((x for each in on_devices for x in each.starts), len(slots))}
    host = HostPrinter(steps, slots, memory, on_devices, waits.before, state)
    program = host.program(symbol, signature, any(source.uses.has_amx_tiles for source in kernels.values()))

    declarations = "".join(f"{SIGNATURE.format(kernel.name)};\n" for kernel in kernels)
    declarations += "".join(f"kiln_routine {kernel.name};\n" for kernel in own if isinstance(kernel, Foreign))
    includes = f'#include "kiln_device.h"\n{_INCLUDE}' if on_devices else _INCLUDE
    sources = {"program.c": f"{includes}\n{declarations}\n{program}"}
    sources |= _kernel_files([f"{_comment_on(own[kernel])}\n{source.text}" for kernel, source in kernels.items()])
    sources["helpers.h"] = helper_header([host.uses, *(source.uses for source in kernels.values())])
    kept = sum(launch.kernel.kept_bytes for launch in launches(steps) if isinstance(launch.kernel, Foreign))
    arena, scratch = memory.arena_bytes, memory.scratch_bytes
    return Linked(
        signature, sources, [*weights.values()], arena, scratch, state.bytes, backend_bytes=kept, devices=on_devices
    )


def _link_device(
    device: Device, programs: Sequence[Program], first: Mapping[Kernel, Launch], signature: Signature
) -> LinkedDevice:
    """Plans the device's memory and prints its kernels. `first` has the first launch of each kernel."""
    steps, kind = tuple(step for program in programs for step in program.steps), device.target.kind
    weights = place_weights(programs, device.name, _DEVICE_ALIGNMENT)
    blocks, starts, offsets = None, list[Dim](), dict[str, Size]()
    if signature.is_open:
        blocks = plan_device_blocks(steps, weights, device.name, set(signature.dims))
        starts = [Dim(f"{device.name}~start{n}", 0, 1 << 62, 0) for n in range(len(blocks.typical_bytes) + 1)]
        arena_bytes, offsets = sum(blocks.typical_bytes), {name: starts[n] for name, n in blocks.block_of.items()}
    else:
        arena = plan_memory(steps, weights, device.name, _DEVICE_ALIGNMENT)
        arena_bytes, offsets = arena.bytes, {name: _RESERVED_BYTES + offset for name, offset in arena.offsets.items()}
    kernels = {
        k: print_triton_kernel(k, k.name, _remarks(launch)) if k.block_program else print_device_kernel(k, k.name, kind)
        for k, launch in first.items()
        if isinstance(k, LoopFunction)
    }
    texts = [f"{_comment_on(first[k])}\n{printed.text}" for k, printed in kernels.items() if not k.block_program]
    uses = [printed.uses for printed in kernels.values()]
    return LinkedDevice(
        device,
        source="\n".join([device_header(uses, DIALECTS[kind]), *texts]),
        kernels=kernels,
        needs_float64=any((DType.FLOAT64, 1) in each.types for each in uses),
        weights=list(weights.values()),
        arena_bytes=_RESERVED_BYTES + arena_bytes,
        offsets=offsets | {name: weight.offset for name, weight in weights.items()},
        blocks=blocks,
        starts=starts,
    )


def _backend_sources(backend: str, library: Library, first: Mapping[Foreign, Launch]) -> dict[str, str]:
    texts = [f"{_comment_on(launch)}\n{_routine(each)}" for each, launch in first.items() if each.backend == backend]
    own = "\n".join(['#include "kiln_backend.h"\n', library.header, *texts])
    files = {**library.sources, "kiln_routines.c": own}
    return {f"{backend_folder(backend)}/{name}": text for name, text in files.items()}


def _remarks(launch: Launch) -> list[str]:
    nodes = ", ".join(map(str, launch.origins[:6])) or "a copy"
    return [f"First used for {nodes}.", launch.facts.description]


def _comment_on(launch: Launch) -> str:
    return "\n".join(map(c_comment, _remarks(launch)))


def _routine(kernel: Foreign) -> str:
    body = indent(f"{kernel.body}\nreturn NULL;", "    ")
    return f"const char *{kernel.name}(const kiln_call *call) {{\n{body}\n}}\n"


def _kernel_files(kernels: Sequence[str]) -> dict[str, str]:
    files: list[str] = []
    for text in kernels:
        if not files or len(files[-1]) > _FILE_CHARACTERS:
            files.append(_INCLUDE)
        files[-1] += f"\n{text}"
    return {f"kernels{number}.c": text for number, text in enumerate(files)}
