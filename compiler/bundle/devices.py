"""A device's part of a bundle: its source, the images that are made of it, and the C that embeds them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from compiler.bundle.weights import section_bytes
from compiler.codegen.text import Lines, c_string
from compiler.link.linked import DEVICE_TABLE, LinkedDevice


def runtime_files(devices: Sequence[LinkedDevice]) -> list[str]:
    """The C files and headers of the runtime that these devices add."""
    drivers = sorted({name for each in devices for name in each.device.runtime_files})
    return ["kiln_device.h", "device.c", "lineage.c", *drivers] if devices else []


def write_device_sources(devices: Sequence[LinkedDevice], src: Path) -> list[str]:
    """Returns the files that `DEVICE_TABLE` embeds. A source that is its own image is there once."""
    (src / "devices").mkdir(exist_ok=True)
    images = [device.device.images(device.source) for device in devices]
    for device, made in zip(devices, images):
        for suffix, data in {device.device.source_suffix: device.source.encode(), **made}.items():
            (src / _path(device, suffix)).write_bytes(data)
    (src / DEVICE_TABLE).write_text(_table(devices, images), encoding="utf-8")
    return [_path(device, suffix) for device, made in zip(devices, images) for suffix in made]


def _path(device: LinkedDevice, suffix: str) -> str:
    return f"devices/{device.name}.{suffix}"


def _table(devices: Sequence[LinkedDevice], images: Sequence[Mapping[str, bytes]]) -> str:
    lines = Lines()
    lines.add("/* The devices, with their images and kernels. */")
    lines.add('#include "kiln_device.h"')
    lines.add()
    for number, (device, made) in enumerate(zip(devices, images)):
        for place, suffix in enumerate(made):
            lines.add(f"KILN_EMBED({_symbol(number, place)}, {c_string(_path(device, suffix))});")
    lines.add()
    with lines.block("const kiln_device kiln_compiled_device_table[] =", "};"):
        for number, (device, made) in enumerate(zip(devices, images)):
            with lines.block(f"[{number}] =", "},"):
                _describe(lines, device, {suffix: _symbol(number, place) for place, suffix in enumerate(made)})
    return str(lines)


def _symbol(device: int, image: int) -> str:
    return f"kiln_image_{device}_{image}"


def _describe(lines: Lines, device: LinkedDevice, symbols: Mapping[str, str]) -> None:
    lines.add(f".name = {c_string(device.name)},")
    lines.add(f".driver = &kiln_{device.kind}_driver,")
    lines.add(f".index = {device.device.target.attrs.index},")
    lines.add(f".needs_float64 = {int(device.needs_float64)},")
    lines.add(f".refuses_cpu = {int(device.device.target.refuses_cpu)},")
    lines.add(f".weights_bytes = {section_bytes(device.weights)},")
    lines.add(f".arena_bytes = {device.arena_bytes},")
    lines.add(f".image_count = {len(symbols)},")
    with lines.block(".images = (const kiln_image[])", "},"):
        for suffix, symbol in symbols.items():
            lines.add(f"{{{c_string(suffix)}, {symbol}}},")
    lines.add(f".kernel_count = {len(device.kernels)},")
    if device.kernels:
        with lines.block(".kernels = (const kiln_device_kernel[])", "},"):
            for kernel, printed in device.kernels.items():
                numbers = 1 + len(kernel.params) + len(printed.dims)
                lines.add(f"{{{c_string(kernel.name)}, {printed.threads}, {numbers}, {int(bool(printed.faults))}}},")
