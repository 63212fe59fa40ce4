"""Writes a device's part of a bundle: its source, the images that are built from it, and the C that embeds them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from compiler.bundle.weights import section_bytes
from compiler.codegen.text import Lines, c_string
from compiler.link.linked import DEVICE_TABLE, LinkedDevice

_TABLE_HEAD = '/* This table has the devices, with their images and kernels. */\n#include "kiln_device.h"\n'


def runtime_files(devices: Sequence[LinkedDevice]) -> list[str]:
    """Returns the C files and headers of the runtime that these devices need."""
    drivers = sorted({name for each in devices for name in each.device.runtime_files})
    return ["kiln_device.h", "device.c", "lineage.c", *drivers] if devices else []


def write_device_sources(devices: Sequence[LinkedDevice], src: Path) -> list[str]:
    """Writes each device's source and images, and `DEVICE_TABLE`. Returns the paths of the images, which it embeds."""
    (src / "devices").mkdir(exist_ok=True)
    embedded: dict[str, str] = {}  # This maps each image's path to its symbol.
    table = Lines()
    with table.block("const kiln_device kiln_compiled_device_table[] =", "};"):
        for number, device in enumerate(devices):
            images = device.device.images(device.source)
            for suffix, data in {device.device.source_suffix: device.source.encode(), **images}.items():
                (src / f"devices/{device.name}.{suffix}").write_bytes(data)
            symbols = {suffix: f"kiln_image_{number}_{position}" for position, suffix in enumerate(images)}
            embedded |= {f"devices/{device.name}.{suffix}": symbol for suffix, symbol in symbols.items()}
            with table.block(f"[{number}] =", "},"):
                _add_fields(table, device, symbols)
    embeds = "".join(f"KILN_EMBED({symbol}, {c_string(path)});\n" for path, symbol in embedded.items())
    (src / DEVICE_TABLE).write_text(f"{_TABLE_HEAD}\n{embeds}\n{table}", encoding="utf-8")
    return list(embedded)


def _add_fields(lines: Lines, device: LinkedDevice, symbols: Mapping[str, str]) -> None:
    """Adds the fields of a `kiln_device`. `symbols` has the name of each image's data, by its suffix."""
    target = device.device.target
    kernels = [
        (c_string(kernel.name), printed.threads, 1 + len(kernel.params) + len(printed.dims), int(bool(printed.faults)))
        for kernel, printed in device.kernels.items()
    ]
    lines.fields(name=c_string(device.name), driver=f"&kiln_{target.kind}_driver", index=target.attrs.index)
    lines.fields(needs_float64=int(device.needs_float64), refuses_cpu=int(target.refuses_cpu))
    arena_bytes = 0 if device.blocks else device.arena_bytes
    lines.fields(weights_bytes=section_bytes(device.weights), arena_bytes=arena_bytes, image_count=len(symbols))
    lines.array_field("images", "kiln_image", [(c_string(suffix), symbol) for suffix, symbol in symbols.items()])
    lines.fields(kernel_count=len(kernels))
    lines.array_field("kernels", "kiln_device_kernel", kernels)
