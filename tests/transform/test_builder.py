"""Dead code, copies and common subexpressions."""

import numpy as np
import pytest

from tests.support.graphs import normal, parse
from tests.support.rewriting import assert_becomes, assert_stays, fates_of, simplified


def test_dead_code_goes_with_its_weights():
    model = parse(
        """(float[2,3] x) => (float[] y) {
            unused = Mul(x, w)
            measured = Add(x, w)
            shape = Shape(measured)
            sized = ConstantOfShape<value = float[1] {2}>(shape)
            y = Div(x, sized) }""",
        w=normal(3),
    )
    module = assert_becomes(model, "y = Div(x, sized)")
    assert [x.name for x in module.main.constants] == ["sized"]
    assert fates_of(module) == {
        "unused": "removed",
        "measured": "removed",
        "shape": "folded",
        "sized": "folded",
        "y": "placed",
    }


def test_a_call_stays_for_one_result_or_for_a_size_that_it_learns():
    assert_stays(parse("(float[4] x) => (float[] b) { a, b = Split<num_outputs=2>(x) }"))
    assert_stays(parse("(float[4] x) => (int64 y) { found = NonZero(x) y = Size(found) }"))


def test_calls_that_only_copy_are_skipped():
    model = parse(
        """(float[N,3] x) => (float[] y) {
            a = Identity(x)
            b = Cast<to=1>(a)
            c = Reshape(b, same)
            d = Dropout(c)
            e = Transpose<perm=[0,1]>(d)
            f = Slice(e, start, end)
            y = Neg(f) }""",
        same=[0, -1],
        start=[0],
        end=[2**63 - 1],
    )
    assert_becomes(model, "y = Neg(x)", dims={"N": 4})


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Transpose(x)",
        "a = Slice(x, last, before, zero, last)",
        "h = Cast<to=10>(x) a = Cast<to=1>(h)",
        "n = Cast<to=6>(x) a = Cast<to=1>(n)",
    ],
)
def test_calls_that_keep_the_type_but_not_the_values_stay(nodes):
    assert_stays(parse(f"(float[3,3] x) => (float[] y) {{ {nodes} y = Neg(a) }}", last=[-1], before=[-9], zero=[0]))


def test_repeats_are_shared_through_equal_constants_and_default_attributes():
    model = parse(
        """(float[2,3] x) => (float[] y) {
            a = Add(x, one)
            b = Add(x, unit)
            c = Softmax(a)
            d = Softmax(b)
            e = LeakyRelu(c)
            f = LeakyRelu(d)
            y = Mul(e, f) }""",
        one=np.float32(1),
        unit=np.float32(1),
    )
    module = assert_becomes(model, "a = Add(x, one)", "c = Softmax(a)", "e = LeakyRelu(c)", "y = Mul(e, e)")
    assert module.fates[module.nodes[1]].reason == "It repeats Add (node 0)."


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Softmax<axis=0>(x) b = Softmax<axis=1>(x)",
        "a = Sub(x, z) b = Sub(z, x)",
        "a = Div(x, zero) b = Div(x, minus_zero)",
        'a = Clip(x, zero) b = Clip(x, "", zero)',
        "a = ReduceSum(x, first) b = ReduceSum(x, second)",
        "a = LeakyRelu<alpha=0.0>(x) b = LeakyRelu<alpha=-0.0>(x)",
    ],
)
def test_calls_that_only_look_alike_stay_apart(nodes):
    weights = {"zero": np.float32(0), "minus_zero": np.float32(-0.0), "first": [0], "second": [1]}
    assert_stays(parse(f"(float[3,3] x, float[3,3] z) => (float[] a, float[] b) {{ {nodes} }}", **weights))


def test_calls_that_learn_the_same_size_share_it_unless_their_bounds_differ():
    model = parse("(float[5] x) => (int64[] y) { a = NonZero(x) b = NonZero(x) y = Concat<axis=1>(a, b) }")
    assert len(assert_becomes(model, "a = NonZero(x)", "y = Concat(a, a)").signature.data_dims) == 1
    assert len(simplified(model, bounds={"a": 2}).signature.data_dims) == 2


def test_random_calls_are_neither_shared_nor_folded():
    model = parse(
        """() => (float[] a, float[] b, float[] c) {
            a = RandomUniform<shape=[4]>()
            b = RandomUniform<shape=[4]>()
            c = Dropout(w, half, training) }""",
        w=normal(4),
        half=np.float32(0.5),
        training=True,
    )
    assert [call.op for call in simplified(model).main.calls] == ["RandomUniform", "RandomUniform", "Dropout"]


def test_a_repeat_keeps_what_is_known_of_its_result():
    model = parse(
        """(float[N] x) => (float[] y) {
            shape = Shape(x)
            a = Equal(shape, minus)
            b = Equal(shape, minus)
            first = Where(a, one, shape)
            second = Where(b, shape, one)
            wide = Expand(x, first)
            y = Tile(wide, second) }""",
        minus=[-1],
        one=[1],
    )
    (output,) = simplified(model, dims={"N": {"min": 1, "max": 8}}).signature.outputs
    assert str(output.type) == "float32[N]"
