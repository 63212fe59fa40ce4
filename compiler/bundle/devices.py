"""Writes a device's part of a bundle: its source, the images that are built from it, and the C that embeds them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from compiler.bundle.weights import section_bytes
from compiler.codegen.text import Lines, c_string
from compiler.link.linked import DEVICE_TABLE, LinkedDevice
from compiler.placement.device import KernelModule

_TABLE_HEAD = '/* This table has the devices, with their modules and kernels. */\n#include "kiln_device.h"\n'


def runtime_files(devices: Sequence[LinkedDevice]) -> list[str]:
    """Returns the C files and headers of the runtime that these devices need."""
    drivers = sorted({name for each in devices for name in each.device.runtime_files})
    return ["kiln_device.h", "device.c", "lineage.c", *drivers] if devices else []


def write_device_sources(devices: Sequence[LinkedDevice], src: Path) -> list[str]:
    """Writes each module's source and images, and `DEVICE_TABLE`. Returns the paths of the images, which it embeds."""
    (src / "devices").mkdir(exist_ok=True)
    symbols: dict[str, str] = {}  # This maps each image's path to its symbol.
    table = Lines()
    with table.block("const kiln_device kiln_compiled_device_table[] =", "};"):
        for number, device in enumerate(devices):
            modules = device.device.modules(device.source, {x.name: printed for x, printed in device.kernels.items()})
            for module in modules:
                suffix, text = module.source
                (src / _path(module, suffix)).write_text(text, encoding="utf-8")
                for suffix, data in module.images.items():
                    (src / _path(module, suffix)).write_bytes(data)
                    symbols[_path(module, suffix)] = f"kiln_image_{len(symbols)}"
            with table.block(f"[{number}] =", "},"):
                _add_fields(table, device, modules, symbols)
    embeds = "".join(f"KILN_EMBED({symbol}, {c_string(path)});\n" for path, symbol in symbols.items())
    (src / DEVICE_TABLE).write_text(f"{_TABLE_HEAD}\n{embeds}\n{table}", encoding="utf-8")
    return list(symbols)


def _path(module: KernelModule, suffix: str) -> str:
    return f"devices/{module.stem}.{suffix}"


def _add_fields(
    lines: Lines, device: LinkedDevice, modules: Sequence[KernelModule], symbols: Mapping[str, str]
) -> None:
    """Adds the fields of a `kiln_device`."""

    def images(module: KernelModule) -> str:
        each = (f"{{{c_string(suffix)}, {symbols[_path(module, suffix)]}}}" for suffix in module.images)
        return f"(const kiln_image[]){{{', '.join(each)}}}"

    target = device.device.target
    homes = {name: (number, module.shared_bytes) for number, module in enumerate(modules) for name in module.kernels}
    kernels = []
    for x, text in device.kernels.items():
        numbers, flags = 1 + len(x.params) + len(text.dims), (int(bool(text.faults)), int(text.starts_early))
        kernels.append((c_string(x.name), *homes[x.name], text.threads, numbers, *flags))
    lines.fields(name=c_string(device.name), driver=f"&kiln_{target.kind}_driver", index=target.attrs.index)
    lines.fields(needs_float64=int(device.needs_float64), refuses_cpu=int(target.refuses_cpu))
    arena_bytes = 0 if device.blocks else device.arena_bytes
    lines.fields(weights_bytes=section_bytes(device.weights), arena_bytes=arena_bytes, module_count=len(modules))
    lines.array_field("modules", "kiln_module", [(len(module.images), images(module)) for module in modules])
    lines.fields(kernel_count=len(kernels))
    lines.array_field("kernels", "kiln_device_kernel", kernels)
