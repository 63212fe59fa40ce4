import pytest

from benchmarks.card import NoCard, first_card
from tests.support.emulator import ARCH, Emulator
from tests.support.needs import need_opencl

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
    need_opencl()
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
