"""Drives NVRTC, NVIDIA's compiler as a library. It needs no GPU, driver or toolkit.

The library is opened by its path in the extra's package, so another NVRTC in the process or on the machine is never
taken for it. It is CUDA 12's, since a cubin loads on any driver of its major release or later: 525 for 12, 580 for 13.
"""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

from compiler.errors import CompilerBug
from compiler.extras import how_to_add
from compiler.placement import Unavailable

_PACKAGE = "nvidia-cuda-nvrtc-cu12"
_OPTIONS = (
    "--no-cache",  # The cache is the driver's, which NVRTC would load and start in this process.
    "--fmad=false",  # Kernels say themselves where a product is fused into a sum.
    "--frandom-seed=0",
    "--ptxas-options=--verbose",
)


@dataclass(frozen=True)
class Build:
    cubin: bytes
    ptx: bytes
    log: str
    """The compiler's output, which gives each kernel's registers, shared memory and spills."""


def archs() -> list[str]:
    """Returns the architectures that the installed NVRTC can build for."""
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    capabilities = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", capabilities)
    return [f"sm_{capability}" for capability in capabilities]


def build(source: str, arch: str) -> Build:
    program = c_void_p()
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        options = [option.encode() for option in (f"--gpu-architecture={arch}", *_OPTIONS)]
        status = _library().nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))
        log = _read_output(program, "ProgramLog").removesuffix(b"\0").decode(errors="replace")
        if status:
            raise CompilerBug(f"NVRTC failed for {arch} with {_error_name(status)}:\n{log[:4000]}")
        return Build(_read_output(program, "CUBIN"), _read_output(program, "PTX").removesuffix(b"\0"), log)
    finally:
        _call("nvrtcDestroyProgram", byref(program))


def _read_output(program: c_void_p, name: str) -> bytes:
    size = c_size_t()
    _call(f"nvrtcGet{name}Size", program, byref(size))
    data = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{name}", program, data)
    return data.raw


def _call(function: str, *arguments: Any) -> None:
    if status := _library()[function](*arguments):
        raise CompilerBug(f"{function} failed with {_error_name(status)}.")


def _error_name(status: int) -> str:
    name_of: Callable[[int], bytes] = ctypes.CFUNCTYPE(c_char_p, c_int)(("nvrtcGetErrorString", _library()))
    return name_of(status).decode()


@cache
def _library() -> ctypes.CDLL:
    try:
        path = metadata.distribution(_PACKAGE).locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
        return ctypes.CDLL(str(path))
    except metadata.PackageNotFoundError:
        raise Unavailable(f"It needs the package {_PACKAGE}, which is not installed. {how_to_add('cuda')}") from None
    except OSError as error:
        raise Unavailable(f"The NVRTC of the package {_PACKAGE} cannot be loaded: {error}. Reinstall it.") from None
