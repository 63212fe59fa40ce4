import numpy as np
from onnx import TensorProto, helper

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_faults, assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right, imported

NAN, INF = np.nan, np.inf


class FoldedAndRun(Cases):
    """Each case is given once as constants and once as inputs, since both must follow the same rules."""

    def both(self, want, op, *operands, **attributes):
        self.expect(want, op, *operands, **attributes)
        self.expect(want, op, *([x] for x in operands), **attributes)


def test_integer_signs_and_all_64_bits():
    cases = FoldedAndRun(opset=28)
    for dtype in (np.int8, np.int64):
        lowest = np.iinfo(dtype).min
        a, b = np.array([7, -7, 7, -7, 6, lowest], dtype), np.array([2, 2, -2, -2, -3, -1], dtype)
        cases.both(np.array([3, -3, -3, 3, -2, lowest], dtype), "Div", a, b)
        cases.both(np.array([1, 1, -1, -1, 0, 0], dtype), "Mod", a, b)
        cases.both(np.array([1, -1, 1, -1, 0, 0], dtype), "Mod", a, b, fmod=1)
    odd = ints(2**62 + 1, -(2**62) - 1)
    cases.both(odd + 2, "Add", odd, ints(2))
    cases.both(ints(2**61, -(2**61)), "Div", odd, ints(2))
    cases.both(np.array([False, False]), "Equal", odd, odd - 1)
    cases.both(ints(2**62, -(2**62) - 1), "Clip", odd, np.array(-(2**63)), np.array(2**62))
    cases.both(np.array([2**63 - 1], np.uint64), "Div", np.array([2**64 - 1], np.uint64), np.uint64(2))
    cases.both(np.uint8([0, 1]), "Sign", np.uint8([0, 200]))
    cases.both(ints(3**39, -(7**21), 1, 0, -1, 1), "Pow", ints(3, -7, 0, 5, -1, -1), ints(39, 21, 0, -1, -3, 2**40))
    cases.both(np.int32([-1, -1, 0]), "BitShift", np.int32([-2, -9, 9]), np.int32([1, 40, -1]), direction="RIGHT")
    cases.both(np.int8([-1, 5]), "BitCast", np.uint8([255, 5]), to=TensorProto.INT8)
    cases.check()


def test_casts_and_float16():
    cases = FoldedAndRun()
    cases.both(np.int32([2, -2, 0]), "Cast", np.float32([2.9, -2.9, -0.5]), to=TensorProto.INT32)
    cases.both(np.int8([44, -1]), "Cast", ints(300, 2**40 - 1), to=TensorProto.INT8)
    cases.both(np.array([True, False, True]), "Cast", np.float32([NAN, -0.0, 0.1]), to=TensorProto.BOOL)
    cases.both(np.array([True]), "Cast", ints(2**32), to=TensorProto.BOOL)
    cases.both(np.float16([2048, 2052, INF]), "Cast", np.float32([2049, 2051, 70000]), to=TensorProto.FLOAT16)
    cases.both(np.float16([2048]), "Add", np.float16([2048]), np.float16([1]))
    cases.both(np.float32([0, 2, -2]), "Round", np.float32([0.5, 1.5, -2.5]))
    cases.both(np.float32([1, -1, -0.0]), "Mod", np.float32([-5, 5, 6]), np.float32([3, -3, -3]))
    stored = helper.make_tensor("halves", TensorProto.FLOAT16, [2], [1.5, -0.25])
    assert list(stored.int32_data) == [0x3E00, 0xB400]
    halves = cases.node("Constant", value=stored, keep=False)
    cases.expect(np.float16([3, -0.5]), "Mul", halves, [np.float16(2)])
    cases.check()


def test_nan_passes_through_whatever_takes_a_larger_or_smaller_value():
    cases = FoldedAndRun(opset=29)
    x, other = np.tile(np.float32([NAN, -4, 4]), 7), np.tile(np.float32([0, NAN, 0]), 7)
    cases.both(np.maximum(x, other), "Max", x, other)
    cases.both(np.minimum(x, other), "Min", x, other)
    cases.both(np.clip(x, -1, 1), "Clip", x, np.float32(-1), np.float32(1))
    cases.expect(np.minimum(x, 1), "Clip", [x], None, np.float32(1))
    cases.expect(np.minimum(x, 1), "Clip", [x], normal(0), np.float32(1))
    for op, (low, high) in {"Relu": (0, 4), "Sign": (-1, 1), "HardSigmoid": (0, 1), "HardSwish": (0, 4)}.items():
        cases.both(np.tile(np.float32([NAN, low, high]), 7), op, x)
    cases.both(np.float32([NAN, 0, 200, INF]), "Softplus", np.float32([NAN, -200, 200, INF]))
    cases.both(np.float32([NAN, 0, 1]), "Sigmoid", np.float32([NAN, -INF, INF]))
    for op in ("Expm1", "Log1p"):
        cases.both(np.float32([1e-9, -1e-9, NAN]), op, np.float32([1e-9, -1e-9, NAN]))
    cases.check()


def test_activations_agree_with_the_oracle():
    graph = Graph(opset=22)
    x = graph.input(normal(3, 19) * 4)
    for op in ("Softsign", "Mish", "Gelu", "Selu", "Shrink", "Softplus", "Erf", "Tanh"):
        graph.node(op, x)
    for op in ("LeakyRelu", "Elu", "ThresholdedRelu", "HardSigmoid"):
        graph.node(op, x, alpha=0.3)
    graph.node("Gelu", x, approximate="tanh")
    graph.node("PRelu", x, normal(3, 1))
    assert_right(graph.model(), graph.feeds)


def test_integer_division_by_zero_ends_the_run():
    graph = Graph()
    divisor, modulus = graph.input(ints(1, 2)), graph.input(np.uint8([3]))
    graph.node("Div", ints(4, 4), divisor)
    graph.node("Mod", np.uint8([4]), modulus)
    assert_faults(graph, ("division by zero", {divisor: ints(1, 0)}), ("division by zero", {modulus: np.uint8([0])}))


def test_a_bit_cast_keeps_the_width():
    message = "one width, but are int64 and int32"
    assert_refused(InvalidModel, message, "BitCast", [ints(1)], opset=26, to=TensorProto.INT32)


def test_sizes_that_only_a_run_can_broadcast_keep_one_formula():
    graph = Graph()
    operands = [graph.input(normal(5, seed=seed), [name]) for seed, name in enumerate("ABC")]
    total = graph.node("Sum", *operands)
    for operand in operands * 2:
        total = graph.node("Sub", operand, total)
    graph.node("Add", graph.node("Mul", operands[2], operands[0], keep=False), operands[1])
    for least in (0, 1):
        dims = {name: {"min": least, "max": 5} for name in "ABC"}
        assert len({port.type.shape for port in imported(graph.model(), dims=dims).signature.outputs}) == 1
    assert_right_at(graph, {"A": [5, 1, 1, 0, 1, 1], "B": [5, 4, 1, 1, 1, 0], "C": [5, 1, 3, 1, 1, 0]})
