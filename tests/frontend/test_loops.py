"""Loop and Scan."""

import numpy as np
import pytest

from compiler.errors import InvalidModel, UnboundDims, UnsupportedOps
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, assert_same, compiled, imported, interpret, oracle

RANGE = {"N": {"min": 1, "max": 6}}


def test_counted_and_conditional_loops():
    model = parse(
        """(int64 trips, bool go, float[N,3] x) => (float[] last, float[] each, float[] a, float[] b, int64 count) {
            last, each = Loop(trips, go, x) <body = g (int64 i, bool c, float[] h) => (bool d, float[] k, float[] s) {
                d = Identity(c)
                product = MatMul(h, w)
                step = Cast<to=1>(i)
                shifted = Add(product, step)
                k = Tanh(shifted)
                s = ReduceSum<keepdims=0>(h) }>
            other = Cos(x)
            a, b = Loop(trips, "", x, other) <body = swap (int64 i, bool c, float[] p, float[] q)
                                                       => (bool d, float[] r, float[] s) {
                d = Identity(c) r = Identity(q) s = Identity(p) }>
            count = Loop("", go, zero) <body = until (int64 i, bool c, int64 n) => (bool d, int64 m) {
                m = Add(n, i)
                d = Less(m, trips) }> }""",
        w=normal(3, 3),
        zero=0,
    )
    cases = [
        {"trips": np.array(trips), "go": np.array(go), "x": normal(n, 3)}
        for trips, go, n in [(3, True, 2), (1, True, 6), (8, True, 1), (0, True, 3), (4, False, 2), (-1, True, 2)]
    ]
    assert_right(model, *cases, dims=RANGE, bounds={"each": 8})


def test_nested_loops_with_a_branch_and_a_count_that_is_a_size():
    model = parse(
        """(float[N] x) => (float[] y) {
            n = Size(x)
            y = Loop(n, "") <body = rows (int64 i, bool c) => (bool d, float row) {
                d = Identity(c)
                row = Loop(i, "", zero) <body = sums (int64 j, bool e, float so_far) => (bool f, float sum) {
                    f = Identity(e)
                    item = Gather(x, j)
                    positive = Greater(item, zero)
                    sum = If(positive) <then_branch = a () => (float p) { p = Add(so_far, item) },
                                        else_branch = b () => (float q) { q = Neg(so_far) }> }> }> }""",
        zero=np.float32(0),
    )
    assert_right(model, *({"x": normal(n)} for n in (1, 5, 6)), dims=RANGE)


GROWING = """(int64 trips, int64[1,N] prompt) => (int64[] tokens) {
    tokens = Loop(trips, "", prompt) <body = g (int64 i, bool c, int64[] so_far) => (bool d, int64[] longer) {
        total = ReduceSum(so_far)
        next = Mod(total, modulus)
        longer = Concat<axis=1>(so_far, next)
        last = Squeeze(next)
        d = Less(last, stop) }> }"""


def test_a_state_that_grows_needs_a_bound_or_a_fixed_count():
    model = parse(GROWING, modulus=101, stop=90)
    with pytest.raises(UnboundDims, match=r"Loop \(node 0\): the size of 'tokens'"):
        imported(model, dims=RANGE)
    feeds = {"prompt": np.array([[1, 2]])}
    module = imported(model, dims=RANGE, constants={"trips": 300})
    assert module.signature.outputs[0].type.max_shape == (1, 306)
    assert_same(interpret(module, feeds), oracle(model, {"trips": np.array(300), **feeds}))


def test_a_state_that_grows_up_to_its_bound():
    model = parse(GROWING, modulus=101, stop=90)
    with compiled(model, dims=RANGE, bounds={"tokens": 9}) as library:
        for trips, prompt in [(0, [4]), (3, [1, 2]), (50, [1, 2]), (3, [0] * 6)]:
            feeds = {"trips": np.array(trips), "prompt": np.array([prompt])}
            assert_same({"tokens": library.run(None, feeds)[0]}, oracle(model, feeds))
        with pytest.raises(ValueError, match=r"Loop.*0\.\.9"):
            library.run(None, {"trips": np.array(4), "prompt": np.zeros((1, 6), np.int64)})


STACKING = """(int64 trips, float[2] x) => (float[] y) {
    y = Loop(trips, "") <body = g (int64 i, bool c) => (bool d, float[2] s) { d = Identity(c) s = Neg(x) }> }"""


def test_stacked_outputs_need_a_bound_that_a_run_checks():
    with pytest.raises(UnboundDims) as caught:
        imported(parse(STACKING))
    assert caught.value.data["tensors"] == ["y"]
    with compiled(parse(STACKING), bounds={"y": 3}) as library:
        assert library.run(None, {"trips": np.array(3), "x": normal(2)})[0].shape == (3, 2)
        with pytest.raises(ValueError, match="Loop"):
            library.run(None, {"trips": np.array(4), "x": normal(2)})


RISING_RANK = """(int64 trips, float[2] x) => (float[] y) {
    y = Loop(trips, "", x) <body = g (int64 i, bool c, float[] h) => (bool d, float[] k) {
        d = Identity(c) k = Unsqueeze(h, axes) }> }"""


def test_a_state_that_changes_its_rank_is_unrolled_or_refused():
    model = parse(RISING_RANK, axes=[0])
    module = imported(model, constants={"trips": 3})
    assert_same(interpret(module, {"x": normal(2)}), {"y": normal(2).reshape(1, 1, 1, 2)})
    with pytest.raises(UnsupportedOps, match=r"Loop \(node 0\): its state must keep its type and rank"):
        imported(model)


def test_a_loop_over_constants_is_folded():
    module = imported(parse(STACKING), constants={"trips": 2, "x": [1, 2]})
    assert [call.op for call in module.main.calls] == ["Identity"]
    assert_same(interpret(module, {}), {"y": np.float32([[-1, -2], [-1, -2]])})
    assert {module.fates[node].kind for node in module.nodes} <= {"folded", "removed"}


def test_scans_along_any_axis_in_either_direction():
    body = """body = g (float[3] h, float[3] p, float[3] q) => (float[3] k, float[3] r, float[3] s) {
        m = Mul(h, p) k = Add(m, q) r = Identity(k) s = Sub(h, w) }"""
    model = parse(
        f"""(float[3] h0, float[N,3] x, float[3,N] z) => (float[] a, float[] b, float[] c, float[] d, float[] e) {{
            a, b, c = Scan<num_scan_inputs=2, scan_input_axes=[0,-1], scan_input_directions=[1,0],
                           scan_output_axes=[1,0], scan_output_directions=[0,1], {body}>(h0, x, z)
            d, unused, e = Scan<num_scan_inputs=2, {body}>(a, x, x) }}""",
        w=normal(3, seed=1),
    )
    assert_right(model, *({"h0": normal(3), "x": normal(n, 3), "z": normal(3, n)} for n in (1, 4, 6)), dims=RANGE)


def test_a_scan_of_opset_8_has_a_batch_axis():
    model = parse(
        """(float[2,3] h0, float[2,4,3] x) => (float[] last, float[] sums) {
            last, sums = Scan<num_scan_inputs=1, directions=[1], body = g (float[3] h, float[3] p)
                => (float[3] k, float[3] s) { k = Add(h, p) s = Identity(k) }>("", h0, x) }""",
        opset=8,
    )
    h0, x = normal(2, 3), normal(2, 4, 3)
    sums = h0[:, None] + x[:, ::-1].cumsum(1)
    assert_same(interpret(imported(model), {"h0": h0, "x": x}), {"last": sums[:, -1], "sums": sums})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Loop(x, c) <body = g (int64 i, bool b) => (bool b, float[] s) { s = Neg(x) }>", "must be one int64"),
        ("Loop(n, c, x) <body = g (int64 i, bool b) => (bool b, float[] s) { s = Neg(x) }>", "must have 3 inputs"),
        ("Loop(n, c, x) <body = g (int64 i, bool b, float[] h) => (bool b) {}>", "must give a condition and 1 more"),
        ("Loop(n, c, x)", "needs the attribute 'body'"),
        ("Scan<num_scan_inputs=2, body = g (float p) => (float s) { s = Neg(p) }>(x)", "must be from 1 to 1"),
        ("Scan<num_scan_inputs=2, body = g (float p, float q) => (float s) { s = Neg(p) }>(x, z)", "must be equal"),
        ("Scan<num_scan_inputs=1, body = g (int64 p) => (int64 s) { s = Neg(p) }>(n)", "cannot scan axis 0"),
    ],
)
def test_a_malformed_loop(node, message):
    with pytest.raises(InvalidModel, match=message):
        imported(parse(f"(int64 n, bool c, float[2] x, float[3] z) => (float[] y) {{ y = {node} }}"))
