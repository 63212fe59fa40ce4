"""If."""

import json

import numpy as np
import pytest

from compiler.errors import InvalidModel, UnsupportedOps
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, assert_same, bundle, compiled, imported, interpret, loaded, placement_in


def choice(condition, then, otherwise):
    """The text of an If. Each branch is its outputs, and then its nodes."""
    return f"If({condition}) <then_branch = a () => {then}, else_branch = b () => {otherwise}>"


def test_branches_that_data_decides():
    inner = choice("d", "(float[] p) { p = Mul(s, s) }", "(float[] q) { q = Identity(x) }")
    product = "(float[] t, float[] u) <float[3] own = {1, 2, 3}> { t = MatMul(s, w) u = Identity(own) }"
    nested = f"(float[] t, float[] u) {{ t = {inner} u = ReduceMax<axes=[0], keepdims=0>(t) }}"
    doubled, flipped = "(float[] v) { v = Concat<axis=0>(x, x) }", "(float[] v) { v = Transpose(x) }"
    model = parse(
        f"""(bool c, bool[1] d, float[N,3] x) => (float[] y, float[] z, float[] sized, float[] after) {{
            s = Sin(x)
            y, z = {choice("c", product, nested)}
            sized = {choice("d", doubled, flipped)}
            after = Softmax(sized) }}""",
        opset=17,
        w=normal(3, 3),
    )
    cases = [
        {"c": np.array(c), "d": np.array([d]), "x": normal(n, 3)}
        for n, c, d in [(1, True, True), (5, False, True), (4, False, False), (2, True, False)]
    ]
    placement = assert_right(model, *cases, dims={"N": {"min": 1, "max": 5}})
    inside = {(node.path, node.op): node.fate for node in placement.nodes if node.path}
    assert inside["1/then_branch", "MatMul"] == inside["1/else_branch/0/then_branch", "Mul"] == "placed"


SQUEEZE_IF_ONE = f"""(float[N,3] x) => (float[] y) {{
    n = Shape<end=1>(x)
    single = Equal(n, one)
    y = {choice("single", "(float[] p) { p = Squeeze(x, zero) }", "(float[] q) { q = Relu(x) }")} }}"""


@pytest.mark.parametrize(("size", "op"), [(1, "Squeeze"), (4, "Relu"), ({"min": 2, "max": 9}, "Relu")])
def test_a_condition_that_the_sizes_decide_leaves_one_branch(size, op):
    module = imported(parse(SQUEEZE_IF_ONE, one=[1], zero=[0]), dims={"N": size})
    assert [call.op for call in module.main.calls] == [op]
    fates = {node.op: module.fates[node] for node in module.nodes}
    assert fates["If"].kind == "folded"
    assert fates["Relu" if op == "Squeeze" else "Squeeze"].reason == "Its branch is never taken."


def test_branches_that_data_decides_must_agree_in_rank():
    branches = choice("c", "(float[] p) { p = Squeeze(x) }", "(float[] q) { q = Relu(x) }")
    with pytest.raises(UnsupportedOps, match=r"If \(node 0\): .*rank 1.*rank 2.*fix the input that decides it"):
        imported(parse(f"(bool c, float[1,3] x) => (float[] y) {{ y = {branches} }}"))


ONLY_THREE_COLUMNS = f"""(float[N,M] x) => (float[] y) {{
    columns = Shape<start=1>(x)
    suits = Equal(columns, three)
    r = {choice("suits", "(float[] p) { p = Relu(x) }", "(float[] q) { q = Transpose<perm=[0,1,2]>(x) }")}
    y = Neg(r) }}"""


def test_a_malformed_branch_on_sizes_narrows_an_open_size():
    module = imported(parse(ONLY_THREE_COLUMNS, three=[3]))
    assert module.signature.inputs[0].type.shape[1] == 3
    assert [call.op for call in module.main.calls] == ["Relu", "Neg"]


def test_a_malformed_branch_on_sizes_is_a_check_that_does_not_cut_fusion():
    with bundle(parse(ONLY_THREE_COLUMNS, three=[3]), dims={"N": 2, "M": {"min": 1, "max": 5}}) as out:
        assert len(placement_in(out).kernels) == 1
        with loaded(out) as library:
            np.testing.assert_array_equal(library.run(None, {"x": normal(2, 3)})[0], -normal(2, 3).clip(0))
            with pytest.raises(ValueError, match=r"If.*does not permute|does not permute.*If"):
                library.run(None, {"x": normal(2, 4)})


def test_verification_finds_the_sizes_that_each_branch_takes():
    def rows_of(width):
        return f"(float[] p{width}) <int64[2] rows = {{-1, {width}}}> {{ p{width} = Reshape(x, rows) }}"

    model = parse(
        f"""(float[N] x, int64 rate) => (float[] y) {{
            high = Equal(rate, wide)
            y = {choice("high", rows_of(211), rows_of(97))} }}""",
        wide=16000,
    )
    with bundle(model, verify=True) as out:
        verification = json.loads((out / "verification.json").read_bytes())
    assert verification["status"] == "passed"
    assert [each["reached"] for each in verification["branches"]] == [True, True]


def test_a_condition_on_sizes_that_only_a_run_decides():
    model = parse(
        f"""(float[N] x) => (float[] y) {{
            n = Size(x)
            long = Greater(n, three)
            y = {choice("long", "(float[] p) { p = Slice(x, start, end) }", "(float[] q) { q = Neg(x) }")} }}""",
        three=3,
        start=[-3],
        end=[2**63 - 1],
    )
    assert_right(model, *({"x": normal(n)} for n in (0, 3, 4, 8)), dims={"N": {"min": 0, "max": 8}})


def test_a_branch_that_cannot_run_matters_only_when_it_is_taken():
    model = parse(
        f"""(bool c, bool d, float[2] x) => (float[] y, float[] z) {{
            y = {choice("c", "(float[] p) { p = Reshape(x, five) }", "(float[] q) { q = Neg(x) }")}
            z = {choice("d", "(float[] p) { p = Gather(w, five) }", "(float[] q) { q = Abs(x) }")} }}""",
        five=[5],
        w=normal(2),
    )
    no, yes, x = np.array(False), np.array(True), normal(2)
    with compiled(model) as library:
        np.testing.assert_array_equal(library.run(None, {"c": no, "d": no, "x": x}), [-x, abs(x)])
        for c, d in [(yes, no), (no, yes)]:
            with pytest.raises(ValueError, match=r"If|Gather"):
                library.run(None, {"c": c, "d": d, "x": x})


def test_a_constant_picks_the_branch_and_the_other_may_hold_anything():
    branches = choice("c", "(float[] p) { p = acme.Magic(x) }", "(float[] q) { q = Neg(x) }")
    module = imported(parse(f"(bool c, float[2] x) => (float[] y) {{ y = {branches} }}"), constants={"c": False})
    assert_same(interpret(module, {"x": normal(2)}), {"y": -normal(2)})


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [("bool[2] c", "y", "must be one bool"), ("float c", "y", "must be one bool"), ("bool c", "y, z", "gives 1")],
)
def test_a_malformed_if(inputs, outputs, message):
    branches = choice("c", "(float[] p) { p = Abs(x) }", "(float[] q) { q = Neg(x) }")
    with pytest.raises(InvalidModel, match=message):
        imported(parse(f"({inputs}, float[2] x) => (float[] y) {{ {outputs} = {branches} }}"))
