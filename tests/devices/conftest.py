import ctypes

import pytest

from benchmarks.card import NoCard, first_card
from tests.bundle.programs import lacking
from tests.support.emulator import ARCH, Emulator

CUDA = ["emulated_cuda", pytest.param("real_cuda", marks=pytest.mark.gpu)]


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:The device .* is a CPU:RuntimeWarning")  # That is what PoCL is.


@pytest.fixture(params=["opencl", *CUDA])
def device(request):
    """The fields of a spec that put a model on a device, for each kind that can run here."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=CUDA)
def cuda(request):
    """As `device`, for what only CUDA has."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def opencl():
    try:
        loader = ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        lacking("ocl-icd-libopencl1")
    count, platforms, every_type = ctypes.c_uint(), (ctypes.c_void_p * 16)(), ctypes.c_uint64(0xFFFFFFFF)
    loader.clGetPlatformIDs(len(platforms), platforms, None)
    found = (ctypes.c_void_p(platform) for platform in platforms if platform)
    if not any(loader.clGetDeviceIDs(platform, every_type, 0, None, ctypes.byref(count)) == 0 for platform in found):
        lacking("pocl-opencl-icd")
    return {"devices": {"gpu": {"kind": "opencl"}}}


@pytest.fixture
def emulated_cuda(emulator):
    return {"devices": {"gpu": {"kind": "cuda", "arch": ARCH}}}


@pytest.fixture
def real_cuda(request):
    """The one thing that CI may lack."""
    try:
        card = first_card()
    except NoCard as error:
        if not request.config.getoption("--require-gpu"):
            pytest.skip(str(error))
        raise
    return {"devices": {"gpu": {"kind": "cuda", "arch": card.arch}}}


@pytest.fixture
def emulator(_built_emulator):
    with _built_emulator.installed():
        yield _built_emulator


@pytest.fixture(scope="session")
def _built_emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))
