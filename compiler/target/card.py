"""Asks NVIDIA's driver about one of this machine's cards. A compile never does, since it opens no driver."""

import ctypes
import os
from dataclasses import dataclass
from enum import IntEnum
from typing import get_args

from compiler.errors import InvalidSpec
from compiler.target.devices import MOST_SHARED_BYTES, CudaArch, GpuTarget, resolve_device


class _Attribute(IntEnum):
    """These have the numbers of `CU_DEVICE_ATTRIBUTE_*` in cuda.h. Clocks are in kHz."""

    CLOCK_RATE = 13
    MULTIPROCESSOR_COUNT = 16
    MEMORY_CLOCK_RATE = 36
    GLOBAL_MEMORY_BUS_WIDTH = 37
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class NoCard(InvalidSpec):
    pass


@dataclass(frozen=True)
class Card:
    """The arch of `target` is the latest that a spec can name and the card can run."""

    name: str
    target: GpuTarget
    cuda_version: str


def open_driver() -> ctypes.CDLL:
    """The library that a bundle would open."""
    try:
        return ctypes.CDLL(os.environ.get("KILN_CUDA_DRIVER") or "libcuda.so.1")
    except OSError as error:
        raise NoCard(f"NVIDIA's driver cannot be loaded: {error}.") from None


def probe_card(index: int = 0) -> Card:
    driver = open_driver()

    def call(function: str, *arguments: object) -> None:
        if result := driver[function](*arguments):
            raise NoCard(f"NVIDIA's driver offers no card {index}: {function} gave the error {result}.")

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *arguments)
        return value.value

    call("cuInit", 0)
    if index >= (count := number("cuDeviceGetCount")):
        raise NoCard(f"There is no card {index}: NVIDIA's driver finds {count}.")
    device, version, text = number("cuDeviceGet", index), number("cuDriverGetVersion"), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", text, len(text), device)
    name, has = text.value.decode(errors="replace"), {x: number("cuDeviceGetAttribute", x, device) for x in _Attribute}
    capability = has[_Attribute.COMPUTE_CAPABILITY_MAJOR] * 10 + has[_Attribute.COMPUTE_CAPABILITY_MINOR]
    archs = [arch for arch in get_args(CudaArch) if int(arch.removeprefix("sm_")) <= capability]
    if not archs:
        raise NoCard(f"{name} is sm_{capability}, and the oldest arch is {get_args(CudaArch)[0]}.")
    multiprocessors, lanes = has[_Attribute.MULTIPROCESSOR_COUNT], 64 if capability <= 80 else 128
    transfers = 2 * has[_Attribute.MEMORY_CLOCK_RATE]
    attrs = {
        "kind": "cuda",
        "arch": archs[-1],
        "index": index,
        "multiprocessors": multiprocessors,
        "shared_bytes": min(has[_Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN], MOST_SHARED_BYTES[archs[-1]]),
        "gflops": round(multiprocessors * lanes * 2 * has[_Attribute.CLOCK_RATE] / 1e6),
        "memory_gb_per_second": round(transfers * has[_Attribute.GLOBAL_MEMORY_BUS_WIDTH] / 8 / 1e6),
        "triton": capability < 90 or archs[-1] == f"sm_{capability}",  # From sm_90 on, its code suits one arch alone.
    }
    # A card whose memory is the host's reports no rate for it.
    target = resolve_device({key: value for key, value in attrs.items() if value or not key.endswith("second")})
    return Card(name, target, f"{version // 1000}.{version % 1000 // 10}")
