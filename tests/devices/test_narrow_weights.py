import pytest

from tests.lower.test_narrow_weights import COMPOSITIONS, assert_stays_narrow


@pytest.mark.parametrize("compose", COMPOSITIONS)
def test_a_product_reads_the_narrow_weight(compose, opencl):
    assert_stays_narrow(compose, [1, 20], **opencl)
