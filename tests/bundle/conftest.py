import pytest

from compiler.bundle.load import load_model
from tests.bundle import toy


@pytest.fixture(scope="session")
def toy_bundle(tmp_path_factory):
    """A verified bundle for this machine. Tests that change files build their own."""
    out = toy.build(tmp_path_factory.mktemp("toy") / "bundle")
    toy.verify(out)
    return out


@pytest.fixture
def toy_model(toy_bundle):
    with load_model(toy_bundle, threads=2) as model:
        yield model
