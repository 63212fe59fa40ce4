"""The emulated card finds what it claims to find. What it says of instructions is held against a real card too."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import ml_dtypes
import numpy as np
import pytest

from compiler.backends.cuda import Cuda
from compiler.target.card import open_driver
from compiler.target.devices import resolve_device

LAUNCH_FAILED = 719

REVERSAL = """
    __shared__ unsigned held[64];
    held[threadIdx.x] = x[i];
    BARRIER;
    x[i] = held[63 - threadIdx.x];
"""


def launch(device, body, words):
    """Runs a thread for each of the words `x[i]`, in blocks of 64. Returns the status of the wait, and the words."""
    source = f"""extern "C" __global__ void kernel(char *arena) {{
        unsigned *x = (unsigned *)arena, i = blockIdx.x * 64 + threadIdx.x;
        {body}
    }}"""
    image = Cuda("gpu", resolve_device(device["devices"]["gpu"])).images(source)["ptx"]
    driver, words = open_driver(), words.astype(np.uint32)
    context, module, function, stream, memory = (c_void_p() for _ in range(5))
    host, size = c_void_p(words.ctypes.data), c_size_t(words.nbytes)
    parameters = (c_void_p * 1)(ctypes.addressof(memory))

    def call(name, *arguments):
        assert driver[name](*arguments) == 0, name

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    try:
        call("cuModuleLoadData", byref(module), image)
        call("cuModuleGetFunction", byref(function), module, b"kernel")
        call("cuStreamCreate", byref(stream), 1)
        call("cuMemAlloc_v2", byref(memory), size)
        call("cuMemcpyAsync", memory, host, size, stream)
        call("cuLaunchKernel", function, len(words) // 64, 1, 1, 64, 1, 1, 0, stream, parameters, None)
        call("cuMemcpyAsync", host, memory, size, stream)
        return driver.cuStreamSynchronize(stream), words
    finally:
        driver.cuMemFree_v2(memory), driver.cuStreamDestroy_v2(stream), driver.cuModuleUnload(module)
        driver.cuCtxPopCurrent_v2(byref(context)), driver.cuDevicePrimaryCtxRelease_v2(0)


def hard_floats():
    """Every sign, exponent and top of a fraction, followed by a tie or a neighbour of one. None is NaN."""
    words = (np.arange(1 << 20, dtype=np.uint32)[::7, None] << 12 | np.uint32([0, 1, 0xFFF])).ravel()
    words = np.concatenate([np.float32([np.inf, -np.inf, 65520, 65519.99, 2**-25]).view(np.uint32), words])
    words = words[~np.isnan(words.view(np.float32))]
    return words[: len(words) // 64 * 64].view(np.float32)


def nearest_tf32(x):
    """It keeps 11 bits, and a tie goes away from zero."""
    step = 2.0 ** (np.maximum(np.frexp(x)[1], -125) - 11)
    return np.copysign(np.floor(np.abs(x) / step + 0.5) * step, x).astype(np.float32).view(np.uint32)


@pytest.mark.parametrize(
    ("statement", "want"),
    [
        (
            'unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); x[i] = h;',
            lambda x: x.astype(np.float16).view(np.uint16),
        ),
        (
            'asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(x[i]) : "f"(f), "f"(2.0f));',
            lambda x: x.astype(ml_dtypes.bfloat16).view(np.uint16) | np.uint32(0x4000_0000),
        ),
        ('asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x[i]) : "f"(f)); x[i] &= ~0x1FFFu;', nearest_tf32),
    ],
    ids=["f16", "bf16", "tf32"],
)
def test_floats_are_rounded_as_ptx_says(cuda, statement, want):
    if "f16.f32" not in statement and cuda["devices"]["gpu"]["arch"] == "sm_75":
        pytest.skip("The card has no such instruction.")
    x = hard_floats()
    status, got = launch(cuda, f"float f = ((float *)x)[i]; {statement}", x.view(np.uint32))
    with np.errstate(over="ignore"):
        assert status == 0 and np.array_equal(got, want(x))


def test_every_f16_is_widened_exactly(cuda):
    body = 'unsigned short h = x[i]; asm("cvt.f32.f16 %0, %1;" : "=f"(((float *)x)[i]) : "h"(h));'
    halves = np.arange(1 << 16).astype(np.uint16)
    status, got = launch(cuda, body, halves)
    assert status == 0 and np.array_equal(got.view(np.float32), halves.view(np.float16), equal_nan=True)


@pytest.mark.parametrize(("barrier", "is_right"), [("__syncthreads()", True), ("", False)])
def test_a_missing_barrier_gives_wrong_results(emulated_cuda, barrier, is_right):
    status, got = launch(emulated_cuda, REVERSAL.replace("BARRIER", barrier), np.arange(64))
    assert (status, np.array_equal(got, np.arange(64)[::-1])) == (0, is_right)


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("__syncthreads();", "only some threads of a block"),
        (
            """float c = 0; asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 \
{%0, %0, %0, %0}, {%1, %1, %1, %1}, {%1, %1}, {%0, %0, %0, %0};" : "+f"(c) : "r"(i));""",
            "only some lanes of a warp",
        ),
    ],
    ids=["barrier", "mma"],
)
def test_threads_that_part_ways_are_a_misuse(emulator, emulated_cuda, capfd, statement, complaint):
    assert launch(emulated_cuda, f"if (i < 40) {{ {statement} }}", np.arange(64))[0] == LAUNCH_FAILED
    assert complaint in capfd.readouterr().err
    emulator.card.misuses -= 1
