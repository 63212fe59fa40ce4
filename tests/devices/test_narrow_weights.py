import json

import pytest

from tests.lower.test_narrow_weights import COMPOSITIONS, assert_stays_narrow
from tests.support import decoders
from tests.support.running import bundle


@pytest.mark.parametrize("compose", COMPOSITIONS)
def test_a_product_reads_the_narrow_weight(compose, opencl):
    assert_stays_narrow(compose, [1, 20], **opencl)


def test_a_decoder_of_4_bits_keeps_its_state_with_a_device(opencl):
    """The cache is then dense, and lies on the host."""
    spec = {"generate": True, "verify": True, "require": {"verified": "any", "min_offload": 0.9}}
    with bundle(decoders.fused(accuracy_level=4), **spec, **opencl) as out:
        cases = json.loads((out / "verification.json").read_text())["cases"]
    assert [case["status"] for case in cases if case["name"].startswith("step")] == ["passed"] * 3
