"""Building for NVIDIA's cards, which takes no card."""

import sys
from importlib import metadata
from typing import get_args

import pytest

from compiler.backends.cuda import Cuda, nvrtc
from compiler.errors import CompilerBug
from compiler.placement import Unavailable
from compiler.target.devices import CudaArch, resolve_device
from tests.bundle.programs import run

KERNEL = 'extern "C" __global__ void grow(float *x) { x[threadIdx.x] = expf(x[threadIdx.x]); }'


def backend(arch="sm_80"):
    return Cuda("gpu", resolve_device({"kind": "cuda", "arch": arch}))


@pytest.mark.parametrize("arch", get_args(CudaArch))
def test_each_arch_of_a_spec_gets_a_cubin_and_then_ptx(arch):
    backend(arch).require_tools()
    (first, cubin), (second, ptx) = backend(arch).images(KERNEL).items()
    assert (first, second) == ("cubin", "ptx")
    assert cubin.startswith(b"\x7fELF") and b".text.grow" in cubin
    assert f".target {arch}\n".encode() in ptx and b"\0" not in ptx


def test_the_ptx_is_one_that_the_driver_of_cuda_12_9_takes():
    """The manual and the runtime's messages name the oldest drivers."""
    assert b".version 8.8\n" in backend().images(KERNEL)["ptx"]


def test_another_process_builds_the_same_bytes(tmp_path):
    script = f"from compiler.backends.cuda.nvrtc import build; b = build({KERNEL!r}, 'sm_80'); print((b.cubin, b.ptx))"
    assert run(sys.executable, "-c", script, cwd=tmp_path) == f"{tuple(backend().images(KERNEL).values())}\n"


def test_source_that_does_not_compile_is_our_bug_and_comes_with_the_log():
    with pytest.raises(CompilerBug, match=r'(?s)sm_80 with NVRTC_ERROR_COMPILATION.*"missing" is undefined'):
        backend().images(KERNEL.replace("expf", "missing"))


def test_without_the_extra_it_is_unavailable(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    nvrtc._library.cache_clear()
    monkeypatch.setattr(metadata, "distribution", absent)
    with pytest.raises(Unavailable, match=r'not installed.*tensorkiln\[cuda\].*pip install "nvidia-cuda-nvrtc'):
        backend().require_tools()
