"""Asks the drivers which devices this machine has, and numbers them as a bundle does.

A driver may crash, and is of no use to the process's forks afterwards, so call this only in a fork.
"""

import ctypes
import os
from collections.abc import Iterator
from typing import Any, Literal

from compiler.spec import AttachedDevice

_MOST = 64

# These are from OpenCL's cl.h and CUDA's cuda.h.
_CL_DEVICE_TYPE, _CL_DEVICE_NAME, _CL_PLATFORM_NAME = 0x1000, 0x102B, 0x0902
_CL_CPU, _CL_GPU, _CL_ACCELERATOR = 1 << 1, 1 << 2, 1 << 3
_CU_CAPABILITY_MAJOR, _CU_CAPABILITY_MINOR = 75, 76


def cuda_cards() -> list[AttachedDevice]:
    driver, count = _library(os.environ.get("KILN_CUDA_DRIVER") or "libcuda.so.1"), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    cards = []
    for index in range(count.value):
        card, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        if not (
            driver.cuDeviceGet(ctypes.byref(card), index)
            or driver.cuDeviceGetName(name, len(name) - 1, card)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _CU_CAPABILITY_MAJOR, card)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CU_CAPABILITY_MINOR, card)
        ):
            capability, text = 10 * major.value + minor.value, name.value.decode(errors="replace")
            cards.append(AttachedDevice(kind="cuda", index=index, name=text, type="gpu", capability=capability))
    return cards


def opencl_devices() -> list[AttachedDevice]:
    """The index counts the GPUs and accelerators of all platforms, and then their CPUs."""
    driver = _library("libOpenCL.so.1")
    found = sorted(_opencl_devices(driver), key=lambda it: it[1] == "cpu") if driver else []
    return [AttachedDevice(kind="opencl", index=n, name=name, type=type) for n, (name, type) in enumerate(found)]


def _opencl_devices(driver: ctypes.CDLL) -> Iterator[tuple[str, Literal["gpu", "accelerator", "cpu"]]]:
    for platform in _handles(driver.clGetPlatformIDs):
        for device in _handles(driver.clGetDeviceIDs, platform, ctypes.c_uint64(_CL_CPU | _CL_GPU | _CL_ACCELERATOR)):
            bits = ctypes.c_uint64.from_buffer(_info(driver.clGetDeviceInfo, device, _CL_DEVICE_TYPE)).value
            own = _info(driver.clGetDeviceInfo, device, _CL_DEVICE_NAME).value.decode(errors="replace")
            maker = _info(driver.clGetPlatformInfo, platform, _CL_PLATFORM_NAME).value.decode(errors="replace")
            yield f"{own} ({maker})", "gpu" if bits & _CL_GPU else "accelerator" if bits & _CL_ACCELERATOR else "cpu"


def _handles(function: Any, *arguments: object) -> list[ctypes.c_void_p]:
    handles, count = (ctypes.c_void_p * _MOST)(), ctypes.c_uint32()
    if function(*arguments, _MOST, handles, ctypes.byref(count)):
        return []
    return list(map(ctypes.c_void_p, handles[: count.value]))


def _info(function: Any, handle: ctypes.c_void_p, what: int) -> "ctypes.Array[ctypes.c_char]":
    value = ctypes.create_string_buffer(256)
    function(handle, what, ctypes.c_size_t(len(value) - 1), value, None)
    return value


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
