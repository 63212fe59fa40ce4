"""A published model, as it was published."""

import numpy as np
import pytest

from compiler.bundle.load import load_model
from tests.app.harness import wheel_of
from tests.app.models import HOST, assert_computes
from tests.support.minilm import download_minilm, tokens


@pytest.fixture
def minilm():
    return download_minilm()


def test_minilm_is_posted_polled_downloaded_and_run(server, minilm, tmp_path):
    spec = {"target": HOST, "dims": {"batch_size": 1, "sequence_length": 128}}
    job = server.wait(server.submit(minilm, spec=spec))
    bundle = server.download(job, tmp_path)
    assert job["verification"]["status"] == "passed"

    assert_computes(bundle, minilm, tokens(1, 128))

    # The weights are too large to go inline, and do not crowd the library out.
    result = server.get(f"/v1/jobs/{job['id']}/result", inline=True)
    left_out = [it["name"] for it in result["artifacts"] if "content_base64" not in it]
    assert left_out == ["bundle.tar", wheel_of(job)["name"], "weights.bin"]


@pytest.mark.parametrize("more", [{}, {"backends": ["dnnl"], "require": {"min_offload": 0.95}}], ids=["native", "dnnl"])
def test_one_library_serves_a_range_of_sizes(server, minilm, tmp_path, more):
    dims = {"batch_size": {"min": 1, "max": 8}, "sequence_length": {"min": 1, "max": 256}}
    job = server.wait(server.submit(minilm, spec={"target": HOST, "dims": dims, **more}))
    bundle = server.download(job, tmp_path)
    assert job["verification"]["status"] == "passed"
    for shape in (1, 1), (3, 67), (8, 256):
        assert_computes(bundle, minilm, tokens(*shape))

    with load_model(bundle) as library:
        with pytest.raises(ValueError, match="257"):
            library.run(None, tokens(1, 257))
        with pytest.raises(ValueError, match="out of bounds"):
            library.run(None, tokens(1, 8) | {"input_ids": np.full((1, 8), 30522)})
