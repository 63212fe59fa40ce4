"""bfloat16 and the 8-bit floats. ml_dtypes, which shares no code with the generated C, says how each rounds."""

import ml_dtypes
import numpy as np
import pytest

from compiler.ir.dtypes import DType
from compiler.verify.compare import Limits
from tests.support.expecting import Cases, ints
from tests.support.graphs import Graph, normal, parse
from tests.support.narrow_floats import E8M0, FLOAT8, assert_casts_round_rightly, every_value
from tests.support.running import assert_right, bundle

BFLOAT16 = DType.BFLOAT16.numpy


def test_casts_of_every_value_and_around_every_tie():
    assert_casts_round_rightly()


def test_saturation_and_the_rounding_modes_are_those_of_onnxruntime():
    graph = Graph(opset=24)
    x = graph.input(np.float32([np.inf, -np.inf, np.nan, 1e9, -465, 464, 247, 248, 57345, 1e-9, 0.3, 0]))
    positive = graph.input(np.float32([0, 1e-45, 7e-39, 1e-38, 1, 1.4, 1.5, 2**127, 2e38, np.inf, np.nan]))
    for saturate in (0, 1):
        for dtype in FLOAT8:
            graph.node("Cast", x, to=dtype.code, saturate=saturate)
            graph.node("CastLike", x, np.zeros(1, dtype.numpy), saturate=saturate)
            graph.node("QuantizeLinear", x, np.float32(0.7), np.zeros((), dtype.numpy), saturate=saturate)
        for mode in ("up", "down", "nearest"):
            graph.node("Cast", positive, to=E8M0.code, saturate=saturate, round_mode=mode)
    assert_right(graph.model(), graph.feeds)


def test_operators_that_move_or_test_values():
    cases = Cases(opset=24)
    for dtype in (DType.BFLOAT16, DType.FLOAT8_E5M2, DType.FLOAT8_E4M3FNUZ):
        x = every_value(dtype)[:: 256 ** (dtype.bytes - 1)].reshape(16, 16)
        wide, fill = x.astype(np.float32), np.array(1.5, dtype.numpy)
        cases.expect(x.T, "Transpose", [x])
        cases.expect(np.pad(wide, 1, constant_values=1.5).astype(x.dtype), "Pad", [x], ints(1, 1, 1, 1), fill)
        cases.expect(np.isnan(wide), "IsNaN", [x])
        cases.expect(np.isinf(wide), "IsInf", [x])
        cases.expect(wide != 0, "Cast", [x], to=DType.BOOL.code)
    cases.check()


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT8_E4M3FN])
def test_a_weight_stays_narrow_inside_its_product(dtype):
    w, x = normal(256, 256, dtype=dtype.numpy), normal(5, 256)
    scales = (2.0 ** np.rint(normal(8, 256))).astype(E8M0.numpy)
    if dtype.is_float8:
        widening, wide = "DequantizeLinear<axis=0, block_size=32, output_dtype=1>(w, s)", np.repeat(scales, 32, 0)
    else:
        widening, wide = "Cast<to=1>(w)", np.ones(1)
    text = f"(float[5, 256] x) => (float[5, 256] y) {{ v = {widening} y = MatMul(x, v) }}"
    model = parse(text, opset=24, w=w, s=scales)
    assert_right(model, {"x": x}, want=[x @ (w.astype(np.float32) * wide.astype(np.float32))])
    with bundle(model) as out:
        assert w.nbytes <= (out / "weights.bin").stat().st_size < 1.25 * w.nbytes


def test_a_cast_rounds_also_where_it_is_folded():
    text = """(float[2] x) => (float[2] y) {
        a = Cast<to=16>(x)  b = Cast<to=1>(a)  c = Cast<to=19>(w)  d = Cast<to=1>(c)  y = Add(b, d) }"""
    x, w = np.float32([257, 1.00390625]), np.float32([9, 1e6])
    want = x.astype(BFLOAT16).astype(np.float32) + np.float32([8, ml_dtypes.finfo(ml_dtypes.float8_e5m2).max])
    assert want.tolist() == [264, 57345]
    assert_right(parse(text, w=w), {"x": x}, want=[want], limits=Limits(0, 0))
