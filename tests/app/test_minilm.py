"""A published model, as it was published, along the whole path."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from tests.app.harness import lacking
from tests.app.models import HOST, assert_computes


@pytest.fixture
def minilm():
    try:
        return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        lacking(f"MiniLM from Hugging Face ({error})")


def test_minilm_is_posted_polled_downloaded_and_run(server, minilm, tmp_path):
    spec = {"target": HOST, "dims": {"batch_size": 1, "sequence_length": 128}}
    job = server.wait(server.submit(Path(minilm), spec=spec))
    bundle = server.download(job, tmp_path)
    assert job["verification"]["status"] == "passed"

    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    mask = (np.arange(128) < 96).astype(np.int64)[None]
    assert_computes(bundle, minilm, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})

    # The weights are too large to go inline, and do not crowd the library out.
    result = server.get(f"/v1/jobs/{job['id']}/result", inline=True)
    assert {it["name"] for it in result["artifacts"] if "content_base64" not in it} == {"weights.bin", "bundle.tar"}
