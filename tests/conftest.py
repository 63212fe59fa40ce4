import os
from unittest.mock import patch

import pytest
from hypothesis import settings

from compiler.schedule.intrinsics.registry import REGISTRY
from tests.support import object_cache
from tests.support.configs import recorded
from tests.support.garbage import collect_less

pytest_plugins = ["tests.service.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-intrinsics", action="store_true", help="empty the registry, as for `pytest tests/ops`")
    parser.addoption("--api-examples", default="10", help="how many requests schemathesis makes up for each route")
    parser.addoption("--require-gpu", action="store_true", help="fail the `gpu` tests if there is no NVIDIA card")


def pytest_configure(config):
    """PoCL keeps every kernel that it has built. Those of the tests stay out of the user's own cache."""
    os.environ.setdefault("POCL_CACHE_DIR", str(config.rootpath / "build/pocl"))
    object_cache.install()
    if not hasattr(config, "workerinput"):  # The workers of xdist leave this to the process that starts them.
        object_cache.trim()


def pytest_collection_finish():
    collect_less()


@pytest.fixture
def no_intrinsics():
    """The registry's order settles ties between tiles. `patch.dict` restores it, and `monkeypatch` would reverse it."""
    with patch.dict(REGISTRY, clear=True):
        yield


@pytest.fixture
def recording():
    with recorded() as found:
        yield found


@pytest.fixture(autouse=True)
def _registry_as_asked(request):
    if request.config.getoption("--no-intrinsics"):
        request.getfixturevalue("no_intrinsics")
