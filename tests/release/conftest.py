import pytest

from tests.app.harness import Server
from tests.release import released


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Today's `kiln serve`, on the release's data folder."""
    folder = tmp_path_factory.mktemp("upgraded")
    released.write_data_folder(folder / "kiln-data")
    with Server(folder) as server:
        yield server


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.onnx").write_bytes(released.model())
    return tmp_path / "model.onnx"
