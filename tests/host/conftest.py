import numpy as np
import pytest

from tests.host.hosting import Host
from tests.support.graphs import normal, parse
from tests.support.running import bundle

# `n` may be 0. `outer` grows with the square of the input, `filled` with a value, and `total` takes `trips` steps.
MODEL = """(float[n, 3] x, int64 trips, int64[1] size) => (float[n, 2] y, float[n, n] outer, float total, filled) {
    y = MatMul(x, w)  turned = Transpose(x)  outer = MatMul(x, turned)  filled = ConstantOfShape(size)
    total = Loop(trips, "", zero) <body = step (int64 i, bool go, float sum) => (bool more, float next) {
        more = Identity(go)  next = Cos(sum)
    }>
}"""


@pytest.fixture(scope="package")
def model():
    return parse(MODEL, w=normal(3, 2), zero=np.float32(0))


@pytest.fixture(scope="package")
def folder(model):
    with bundle(model) as out:
        yield out


@pytest.fixture(scope="package")
def host(folder, tmp_path_factory):
    flags = "--max-request-bytes", "1MiB", "--max-output-bytes", "32MiB", "--threads", 1, "--concurrency", 4
    with Host(tmp_path_factory.mktemp("host"), folder, *flags) as server:
        yield server
