import pytest

from compiler.target.card import NoCard, probe_card
from tests.support.emulator import ARCH, Emulator
from tests.support.needs import need_opencl, need_triton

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


@pytest.fixture(params=["interpreted_triton", pytest.param("real_triton", marks=pytest.mark.gpu)])
def triton(request):
    """As `cuda`, with the `triton` backend, which `device` and `cuda` leave out."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def opencl():
    need_opencl()
    return {"devices": {"gpu": {"kind": "opencl"}}}


@pytest.fixture
def emulated_cuda(emulator):
    return {"devices": {"gpu": {"kind": "cuda", "arch": ARCH, "triton": False}}}


@pytest.fixture
def interpreted_triton(emulator):
    need_triton()
    return {"devices": {"gpu": {"kind": "cuda", "arch": ARCH}}}


@pytest.fixture
def real_cuda(real_card):
    return {"devices": {"gpu": real_card | {"triton": False}}}


@pytest.fixture
def real_triton(real_card):
    need_triton()
    return {"devices": {"gpu": real_card}}


@pytest.fixture
def real_card(request):
    """The one thing that CI may lack."""
    try:
        return probe_card().target.describe()
    except NoCard as error:
        if not request.config.getoption("--require-gpu"):
            pytest.skip(str(error))
        raise


@pytest.fixture
def emulator(_built_emulator):
    with _built_emulator.installed():
        yield _built_emulator


@pytest.fixture(scope="session")
def _built_emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))
