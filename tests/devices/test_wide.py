from tests.support.running import assert_right
from tests.support.wide import LENGTH, wide_operators


def test_kernels_that_write_parts_of_one_result_are_right(opencl):
    model, cases = wide_operators()
    placement = assert_right(model, *cases, **LENGTH, **opencl, default_device="gpu", policy="priority")
    assert {node.device for node in placement.nodes if node.fate == "placed"} == {"gpu"}
