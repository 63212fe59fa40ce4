"""A whole model on OpenCL, through the service."""

import pytest

from tests.app.harness import Server
from tests.app.models import HOST, assert_computes
from tests.support.minilm import download_minilm, tokens
from tests.support.opencl_log import copies, logged, reported_copies
from tests.support.running import placement_in

DIMS = {"batch_size": {"min": 1, "max": 2, "typical": 1}, "sequence_length": {"min": 1, "max": 64, "typical": 32}}


@pytest.fixture
def compile_minilm(opencl, tmp_path):
    def compile(**more):
        spec = {"target": HOST, "dims": DIMS, "require": {"verified": "native"}, **opencl, **more}
        with Server(tmp_path) as server:
            return server.download(server.wait(server.submit(download_minilm(), spec=spec)), tmp_path / "bundle")

    return compile


def copies_made(bundle):
    with logged(bundle) as (model, log):
        model.run(None, tokens(1, 32))
        log.take()
        model.run(None, tokens(1, 32))
        return copies(log.take())


def test_minilm_runs_with_boundary_copies_only(compile_minilm):
    bundle = compile_minilm()
    placement = placement_in(bundle)
    assert [region.device for region in placement.regions] == ["gpu"]
    assert (len(placement.copies), placement.inner_copies) == (4, 0)
    assert copies_made(bundle) == reported_copies(placement)
    assert_computes(bundle, download_minilm(), tokens(2, 37))


def test_with_a_layer_on_the_cpu_the_report_lists_the_copies_that_are_made(compile_minilm):
    bundle = compile_minilm(on_device=[{"scope": "encoder.layer.3", "device": "cpu"}], verify=False, require={})
    assert_computes(bundle, download_minilm(), tokens(1, 32))
    placement = placement_in(bundle)
    for node in placement.nodes:
        is_pinned = f"{node.scope}.".startswith("encoder.layer.3.")
        assert node.device in (None, "cpu" if is_pinned else "gpu"), node
    assert {(each.tensor, each.to) for each in placement.copies if not each.boundary} == {
        ("/encoder/layer.2/output/LayerNorm/Add_1_output_0", "cpu"),
        ("/Mul_output_0", "cpu"),
        ("/encoder/layer.3/output/LayerNorm/Add_1_output_0", "gpu"),
    }
    assert copies_made(bundle) == reported_copies(placement)
