"""Ranks that vary inside the graph, after a Squeeze without axes or an If on sizes."""

import numpy as np
import pytest

from compiler.ir.steps import Branch, all_steps
from tests.support.graphs import normal, parse, with_functions
from tests.support.running import assert_right, assert_same, compiled, imported, interpret, oracle

with_and_without_spec = pytest.mark.parametrize(
    "spec", [{"dims": {"n": {"min": 1, "max": 8}}}, {}], ids=["bounded", "open"]
)

SQUEEZE_IF_ONE = """s = Shape<start=-1>(x)
    c = Equal(s, one)
    k = If(c) <then_branch = drop () => (float[] a) { a = Squeeze(x, last) },
               else_branch = keep () => (float[] b) { b = Identity(x) }>"""


def branches_in(module):
    return sum(isinstance(step, Branch) for step in all_steps(module.main.expand().steps))


def assert_evaluates_right(module, model, *cases):
    for feeds in cases:
        assert_same(interpret(module, feeds), oracle(model, feeds))


@with_and_without_spec
def test_a_reshape_after_a_squeeze_without_axes_costs_nothing(spec):
    model = parse("(float[n,2,1,1] x) => (float[] y) { r = Relu(x) s = Squeeze(r) y = Reshape(s, rows) }", rows=[-1, 2])
    placement = assert_right(model, *({"x": normal(n, 2, 1, 1)} for n in (1, 2, 8)), **spec)
    assert (placement.outputs[0].shape, len(placement.kernels)) == (["n", 2], 1)
    assert {node.fate for node in placement.nodes} == {"placed"}


@with_and_without_spec
def test_an_exported_squeeze_is_joined_where_the_ranks_agree(spec):
    model = parse(f"(float[2,n] x) => (float[] y) {{ {SQUEEZE_IF_ONE} y = Flatten(k) }}", one=[1], last=[-1])
    placement = assert_right(model, *({"x": normal(2, n)} for n in (1, 2, 8)), **spec)
    assert placement.outputs[0].shape == [2, "n"]
    assert branches_in(imported(model, **spec)) == 0


@with_and_without_spec
def test_each_case_computes_what_its_own_rank_means(spec):
    model = parse(
        """(float[n,3,1] x, float[m,1] z) => (float[] y, int64[] shape, float[] sum) {
            s = Squeeze(x)
            soft = Softmax<axis=0>(s)
            y = Reshape(soft, rows)
            shape = Shape(soft)
            t = Squeeze(z)
            scaled = Mul(s, t)
            sum = ReduceSum<keepdims=0>(scaled) }""",
        rows=[-1, 3],
    )
    assert_right(
        model, *({"x": normal(n, 3, 1), "z": normal(m, 1)} for n, m in [(1, 1), (1, 3), (5, 1), (8, 3)]), **spec
    )


def test_a_later_if_on_the_rank_follows_the_case():
    """PyTorch exports this for a recurrent cell, which takes its input with or without a batch axis."""
    model = parse(
        f"""(float[b,3,n] x) => (float[] y) {{
            {SQUEEZE_IF_ONE}
            shape = Shape(k)
            rank = Size(shape)
            is_batched = Equal(rank, two)
            rows = If(is_batched) <then_branch = f () => (float[] p) {{ p = Identity(k) }},
                                   else_branch = g () => (float[] q) {{ q = Unsqueeze(k, last) }}>
            y = Gemm(rows, w) }}""",
        one=[1],
        last=[-1],
        two=2,
        w=normal(3, 4),
    )
    module = imported(model)
    assert module.signature.inputs[0].type.shape[1:] == (3, 1)  # Gemm refuses every other case.
    assert_evaluates_right(module, model, {"x": normal(5, 3, 1)})
    ranged = imported(model, dims={"n": {"min": 1, "max": 4}})
    assert branches_in(ranged) == 0
    assert_evaluates_right(ranged, model, {"x": normal(5, 3, 1)})


def test_a_malformed_case_fails_only_the_runs_that_take_it():
    model = parse(
        "(float[a,b,3] x) => (float[] y) { s = Squeeze(x) t = ReduceMax<axes=[1]>(s) y = Reshape(t, flat) }",
        opset=17,
        flat=[-1],
    )
    with compiled(model) as library:
        for shape in (1, 4, 3), (2, 1, 3), (2, 4, 3):
            assert_same({"y": library.run(None, {"x": normal(*shape)})[0]}, oracle(model, {"x": normal(*shape)}))
        with pytest.raises(ValueError, match=r"ReduceMax.*axis 1 does not exist in rank 1"):
            library.run(None, {"x": normal(1, 1, 3)})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("k = Squeeze(x)", "rank of the result changes when n is 1"),
        (SQUEEZE_IF_ONE, "'y' would be float32 of rank 1, and the library can give only float32 of rank 2"),
    ],
    ids=["Squeeze", "If"],
)
def test_an_output_keeps_its_usual_rank(nodes, message):
    model = parse(f"(float[2,n] x) => (float[] y) {{ {nodes} y = Neg(k) }}", one=[1], last=[-1])
    with compiled(model, dims={"n": {"min": 1, "max": 8}}) as library:
        np.testing.assert_array_equal(library.run(None, {"x": normal(2, 3)})[0], -normal(2, 3))
        with pytest.raises(ValueError, match=message):
            library.run(None, {"x": normal(2, 1)})


def test_cases_pass_out_of_functions_and_known_branches_and_into_loops():
    model = with_functions(
        """(float[n,2] x, int64 trips) => (float[] y) {
            s = If(yes) <then_branch = f () => (float[] p) { p = my.Trim(x) },
                         else_branch = g () => (float[] q) { q = Identity(x) }>
            total = Loop(trips, "", s) <body = h (int64 i, bool c, float[] a) => (bool d, float[] b) {
                d = Identity(c) soft = Softmax<axis=0>(s) b = Add(a, soft) }>
            y = Reshape(total, rows) }""",
        "Trim (u) => (v) { v = Squeeze(u) }",
        yes=True,
        rows=[-1, 2],
    )
    assert_evaluates_right(imported(model), model, *({"x": normal(n, 2), "trips": np.array(2)} for n in (1, 3)))


def test_a_size_that_data_decides_may_be_squeezed():
    model = parse(
        "(float[n] x) => (float[] y) { at = NonZero(x) s = Squeeze(at) g = Gather(x, s) y = Reshape(g, flat) }",
        flat=[-1],
    )
    assert_right(model, *({"x": np.float32(x)} for x in ([0, 0], [0, 7, 0], [4, 0, 5, 6])))


def test_the_number_of_cases_is_bounded():
    """Twelve independent squeezes meet in one sum, which would be 4,096 cases."""
    inputs = ", ".join(f"float[n{n},1] x{n}" for n in range(12))
    squeezes = " ".join(f"s{n} = Squeeze(x{n})" for n in range(12))
    total = f"t = Sum({', '.join(f's{n}' for n in range(12))}) y = ReduceSum<keepdims=0>(t)"
    model = parse(f"({inputs}) => (float y) {{ {squeezes} {total} }}")
    module = imported(model)
    assert 0 < branches_in(module) < 16
    assert_evaluates_right(module, model, {f"x{n}": normal(1 if n == 0 else 3, 1, seed=n) for n in range(12)})


def test_random_numbers_in_a_case_are_drawn_once():
    model = parse(
        """(float[n,2] x) => (float[] a, float[] b) {
            s = Squeeze(x) noise = RandomNormalLike(s) minus = Neg(noise)
            a = Reshape(noise, flat) b = Reshape(minus, flat) }""",
        flat=[-1],
    )
    a, b = interpret(imported(model), {"x": normal(3, 2)}).values()
    assert a.all()
    np.testing.assert_array_equal(a, -b)
