import pytest

from tests.app.harness import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`kiln serve` with nothing set up. A new one costs less than an idle one does over the whole session."""
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """The API with no worker, where jobs stay queued."""
    with Server(tmp_path_factory.mktemp("api"), "--no-worker", KILN_MAX_UPLOAD_BYTES="4MiB") as server:
        yield server
