import pytest

from tests.support.needs import need_dnnl


@pytest.fixture(scope="module", autouse=True)
def _onednn():
    need_dnnl()
