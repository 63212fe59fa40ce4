"""Constant folding, and shape arithmetic as formulas."""

import numpy as np
import pytest

from compiler.ir.evaluate import Fault
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal, parse
from tests.support.rewriting import assert_becomes, assert_stays, fates_of, simplified
from tests.support.running import assert_right, compiled, interpret


def test_a_chain_of_constants_becomes_one():
    model = parse(
        """(float[2,4] x) => (float[] y) {
            turned = Transpose(w)
            two = Constant<value_float=2.0>()
            doubled = Mul(turned, two)
            y = MatMul(x, doubled) }""",
        w=normal(3, 4),
    )
    module = assert_becomes(model, "y = MatMul(x, doubled)")
    assert [x.name for x in module.main.constants] == ["doubled"]
    assert fates_of(module) == {"turned": "folded", "two": "folded", "doubled": "folded", "y": "placed"}


def test_a_weight_that_has_another_user_is_left_as_it_was():
    model = parse(
        "(float[3,3] x) => (float[] a, float[] b) { minus = Neg(w) a = Add(x, minus) b = Add(x, w) }", w=normal(3, 3)
    )
    assert_becomes(model, "a = Add(x, minus)", "b = Add(x, w)")


def test_a_result_much_larger_than_its_operands_is_not_stored():
    model = parse(
        "(float x) => (float[] y) { wide = Expand(w, shape) y = Add(x, wide) }", w=normal(600), shape=[600, 1]
    )
    assert_stays(model)


@pytest.mark.parametrize(("node", "message"), [("Gather(w, five)", "index"), ("Div(five, w)", "zero")])
def test_a_call_that_faults_is_left_for_the_run(node, message):
    module = simplified(parse(f"() => (int64[] y) {{ y = {node} }}", w=[1, 0], five=5))
    with pytest.raises(Fault, match=message):
        interpret(module, {})


FLOATS = np.float32([0, -0.0, 0.5, 1.5, -2.5, 255.9, -129, 65520, 3e9, -1e19, 1e-40, np.inf, -np.inf, np.nan])
WHOLE = ints(0, 1, -1, 7, -7, 2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**63))
DIVISORS = ints(1, -1, 2, -3, 2**53 + 1)[:, None]
HALVES = np.float16([0.1, 1, 2048, 65504, -6e-8])

EXACT = [
    *(("Cast", [x], {"to": to}) for x in (FLOATS, WHOLE) for to in (1, 2, 3, 6, 7, 9, 10, 11, 13)),
    *((op, [WHOLE, DIVISORS], {}) for op in ("Div", "Mod", "Add", "Mul", "Max")),
    ("Mod", [WHOLE, DIVISORS], {"fmod": 1}),
    ("Pow", [ints(3, -3, 2), ints(39, 0, 63)[:, None]], {}),
    *((op, [WHOLE], {}) for op in ("Abs", "Neg", "Sign", "ReduceSum", "ReduceProd")),
    *((op, [FLOATS], {}) for op in ("Round", "Floor", "Relu", "Sign", "Sqrt", "ReduceMax", "ArgMin")),
    *((op, [FLOATS, FLOATS[:, None]], {}) for op in ("Min", "Div", "Less", "Equal")),
    *((op, [HALVES, HALVES[:, None]], {}) for op in ("Add", "Mul", "Div")),
    ("Add", [np.uint8([200, 255]), np.uint8(100)], {}),
    ("BitShift", [np.uint32(2**31 + 1), np.uint32([0, 1, 31, 32, 99])], {"direction": "LEFT"}),
]


def test_constants_are_folded_by_the_rules_of_a_run():
    fed, fixed = Graph(), Graph()
    for op, operands, attributes in EXACT:
        fed.node(op, *map(fed.input, operands), **attributes)
        fixed.node(op, *operands, **attributes)
    module = simplified(fixed.model())
    assert set(fates_of(module).values()) <= {"folded", "removed"}
    with compiled(fed.model()) as library:
        for (name, folded), computed in zip(interpret(module, {}).items(), library.run(None, fed.feeds), strict=True):
            np.testing.assert_array_equal(folded, computed, name, strict=True)


def test_shape_arithmetic_leaves_no_call():
    model = parse(
        """(float[B,S,6] x) => (float[] y) {
            shape = Shape(x)
            b = Gather(shape, zero)
            s = Gather(shape, one)
            rows = Mul(b, s)
            listed = Unsqueeze(rows, axes)
            wanted = Concat<axis=0>(listed, rest)
            y = Reshape(x, wanted) }""",
        zero=0,
        one=1,
        axes=[0],
        rest=[-1, 2],
    )
    module = simplified(model, dims={"B": {"min": 1, "max": 3}, "S": {"min": 1, "max": 5}})
    assert [(call.op, str(call.results[0].type)) for call in module.main.calls] == [("Reshape", "float32[B * S, 3, 2]")]
    assert {fate for name, fate in fates_of(module).items() if name != "y"} == {"folded"}


def test_sizes_that_pass_through_floats_signs_and_narrow_types():
    graph = Graph()
    n = graph.node("Shape", graph.input(normal(1), ["N"]), keep=False)

    def node(op, *operands, **attributes):
        return graph.node(op, *operands, keep=False, **attributes)

    real, below = node("Cast", n, to=1), node("Sub", n, ints(7))
    numbers = [
        node("Div", below, ints(2)),
        node("Div", below, ints(-2)),
        node("Mod", below, ints(3)),
        node("Mod", below, ints(3), fmod=1),
        node("Floor", node("Mul", real, np.float32(0.7))),
        node("Ceil", node("Div", real, np.float32(3))),
        node("Mul", node("Cast", below, to=1), np.float32(0.5)),
        node("Sqrt", real),
        node("Cast", node("Mul", n, ints(50)), to=3),
        node("Where", node("Less", n, ints(4)), below, n),
    ]
    bounds = {}
    for number in numbers:
        size = node("Abs", node("Cast", number, to=7))
        bounds[graph.node("ConstantOfShape", size)] = 128
    cases = ({"x0": normal(size)} for size in (1, 3, 4, 7, 10))
    assert_right(graph.model(), *cases, dims={"N": {"min": 1, "max": 10}}, bounds=bounds)
