"""Checks for what is not simply a program on PATH. Each skips the test on a user's machine, and fails it in CI."""

import ctypes

from compiler.backends import BACKENDS
from compiler.backends.triton.building import why_missing
from compiler.placement import Unavailable
from compiler.target import PRESETS, probe_host
from compiler.verify.running.emulation import glibc_root
from tests.bundle.programs import lacking, need

_CROSS_GLIBC = {"aarch64": "libc6-arm64-cross", "riscv64": "libc6-riscv64-cross"}


def emulator_for(preset):
    """The name of the program that runs the preset's self-test, which also needs the target's glibc if it uses one."""
    target = PRESETS[preset]
    need(emulator := {"wasi": "node", "windows": "wine"}.get(target.system, f"qemu-{target.attrs.arch}"))
    if target.attrs.libc == "glibc" and not glibc_root(target):
        lacking(_CROSS_GLIBC[target.attrs.arch])
    return emulator


def need_opencl():
    try:
        loader = ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        lacking("ocl-icd-libopencl1")
    count, platforms, every_type = ctypes.c_uint(), (ctypes.c_void_p * 16)(), ctypes.c_uint64(0xFFFFFFFF)
    loader.clGetPlatformIDs(len(platforms), platforms, None)
    found = (ctypes.c_void_p(platform) for platform in platforms if platform)
    if not any(loader.clGetDeviceIDs(platform, every_type, 0, None, ctypes.byref(count)) == 0 for platform in found):
        lacking("pocl-opencl-icd")


def need_triton():
    if why_missing():
        lacking("tensorkiln[triton]")


def need_dnnl():
    try:
        BACKENDS["dnnl"].library(probe_host())
        ctypes.CDLL("libgomp.so.1")
    except Unavailable:
        lacking("tensorkiln[dnnl]")
    except OSError:
        lacking("libgomp1")
