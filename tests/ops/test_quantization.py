import numpy as np

from compiler.errors import InvalidModel
from compiler.verify.compare import Limits
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.quantised import codes, scales
from tests.support.ranges import assert_right_at

EXACT = Limits(rtol=0, atol=0)


def test_halves_go_to_even_before_the_zero_point_and_extremes_saturate():
    cases, one = Cases(23), np.float32(1)
    x = np.tile(np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e20, -1e20, np.inf, -np.inf, np.nan]), 4)
    for dtype in (np.uint8, np.int8, np.uint16, np.int16):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        want = np.tile(np.array([3, 5, 5, 3, 1, high, low, high, low, low], dtype), 4)
        cases.expect(want, "QuantizeLinear", [x], one, dtype(3))
        cases.expect(want, "QuantizeLinear", x, one, dtype(3))
    cases.expect(np.uint8([0, 2, 2, 0, 0]), "QuantizeLinear", [x[:5]], one)
    cases.expect(np.int8([0, 2, 2, 0, -2]), "QuantizeLinear", [x[:5]], one, output_dtype=3)
    cases.expect(np.uint8([2, 4]), "QuantizeLinear", [np.int32([5, 7])], np.int32(2))
    cases.expect(np.uint8([3, 255]), "QuantizeLinear", [np.float16([1.5, 60000])], np.float16(0.5))
    cases.expect(np.float32([-255, 0]), "DequantizeLinear", [np.int8([-128, 127])], one, np.int8(127))
    cases.expect(np.float32([-(2**30), 3]), "DequantizeLinear", [np.int32([-(2**31), 6])], one / 2)
    cases.expect(np.float16([32768]), "DequantizeLinear", [np.uint16([65535])], one / 2, output_dtype=10)
    cases.check(limits=EXACT)


def test_one_scale_for_a_tensor_an_axis_or_a_block():
    graph = Graph()
    x = graph.input(3 * normal(4, 3, 10), ["N", 3, 10])
    for dtype, shape, options in [
        (np.uint8, (), {}),
        (np.int8, (1,), {}),
        (np.int8, (3,), {}),
        (np.uint16, (10,), {"axis": -1}),
    ]:
        grid = scales(*shape), codes(dtype, *shape)
        graph.node("DequantizeLinear", graph.node("QuantizeLinear", x, *grid, **options), *grid, **options)
    grid = graph.input(scales(4, 3, 3), ["N", 3, 3]), graph.input(codes(np.int8, 4, 3, 3), ["N", 3, 3])
    blocks = {"axis": 2, "block_size": 4}
    graph.node("DequantizeLinear", graph.node("QuantizeLinear", x, *grid, **blocks), *grid, **blocks)
    assert_right_at(graph, {"N": [1, 4]}, limits=EXACT)


def test_a_dynamic_range_includes_zero():
    graph, x = Graph(), normal(5, 37)
    for data in (x, abs(x), -abs(x), 0 * x):
        graph.node("DynamicQuantizeLinear", graph.input(data, ["N", 37]), outputs=3)
    graph.node("DynamicQuantizeLinear", graph.input(np.float32(-3)), outputs=3)
    assert_right_at(graph, {"N": [1, 5]}, limits=EXACT)


def test_refusals():
    x = [normal(2, 6)]
    assert_refused(InvalidModel, r"along axis 1, the scale must have shape \[6\]", "QuantizeLinear", x, scales(2))
    assert_refused(InvalidModel, r"must have shape \[2, 2\]", "QuantizeLinear", x, scales(2, 3), block_size=4)
    assert_refused(
        InvalidModel, "must be int8, but one is uint8", "QuantizeLinear", x, scales(), np.uint8(0), output_dtype=3
    )
