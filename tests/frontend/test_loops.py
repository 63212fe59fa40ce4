"""Loop and Scan."""

import numpy as np
import pytest

from compiler.bundle.load import load_model
from compiler.errors import InvalidModel, UnsupportedOps
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, assert_same, bundle, compiled, imported, interpret, oracle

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


@pytest.mark.parametrize("spec", [{"dims": RANGE}, {}])
def test_a_state_that_nothing_limits_grows_with_the_run(spec):
    runs = [(0, [4]), (3, [1, 2]), (400, [1, 2]), (2, [0] * 6)]
    cases = ({"trips": np.array(trips), "prompt": np.array([prompt])} for trips, prompt in runs)
    placement = assert_right(parse(GROWING, modulus=101, stop=101), *cases, **spec)
    assert placement.open_sizes.tensors == ["tokens"]


def test_a_state_that_grows_for_a_fixed_count_is_bounded():
    model = parse(GROWING, modulus=101, stop=90)
    feeds = {"prompt": np.array([[1, 2]])}
    module = imported(model, dims=RANGE, constants={"trips": 300})
    assert module.signature.outputs[0].type.max_shape == (1, 306)
    assert not module.signature.is_open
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


def test_a_state_that_doubles_is_unrolled_if_that_bounds_it():
    model = parse("""(int64 trips, float[2] x) => (float[] y) {
        y = Loop(trips, "", x) <body = g (int64 i, bool c, float[] h) => (bool d, float[] k) {
            d = Identity(c) minus = Neg(h) k = Concat<axis=0>(h, minus) }> }""")
    signature = imported(model, constants={"trips": 3}).signature
    assert (signature.outputs[0].type.shape, signature.is_open) == ((16,), False)
    assert_right(model, *({"trips": np.array(trips), "x": normal(2)} for trips in (0, 1, 9)))


def test_stacked_outputs_that_nothing_limits_grow_with_the_run():
    model = parse(
        """(int64 stop, float[N,3] x) => (float[] rows, int64[] places, int64[] numbers) {
            rows, places, numbers = Loop("", yes) <body = g (int64 i, bool c)
                                                     => (bool d, float[] r, int64[] p, int64 n) {
                d = Less(i, stop)
                step = Cast<to=1>(i)
                r = Mul(x, step)
                flat = Flatten<axis=0>(x)
                signs = Relu(flat)
                p = NonZero(signs)
                n = Identity(i) }> }""",
        yes=True,
    )
    assert_right(model, *({"stop": np.array(stop), "x": normal(n, 3)} for stop, n in [(0, 2), (300, 5), (3, 40)]))


def test_a_long_loop_takes_memory_in_proportion_to_its_trips():
    with bundle(parse(STACKING)) as out, load_model(out, threads=1, max_memory_bytes=8 << 20) as library:
        (y,) = library.run(None, {"trips": np.array(300_000), "x": normal(2)})
        np.testing.assert_array_equal(y, np.tile(-normal(2), (300_000, 1)))
        with pytest.raises(RuntimeError, match="max_memory_bytes"):
            library.run(None, {"trips": np.array(3_000_000), "x": normal(2)})


def test_a_bound_on_stacked_outputs_is_checked_and_keeps_the_library_static():
    assert not imported(parse(STACKING), bounds={"y": 3}).signature.is_open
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


@pytest.mark.parametrize("spec", [{"dims": RANGE}, {}])
def test_scans_along_any_axis_in_either_direction(spec):
    body = """body = g (float[3] h, float[3] p, float[3] q) => (float[3] k, float[3] r, float[3] s) {
        m = Mul(h, p) k = Add(m, q) r = Identity(k) s = Sub(h, w) }"""
    model = parse(
        f"""(float[3] h0, float[N,3] x, float[3,N] z) => (float[] a, float[] b, float[] c, float[] d, float[] e) {{
            a, b, c = Scan<num_scan_inputs=2, scan_input_axes=[0,-1], scan_input_directions=[1,0],
                           scan_output_axes=[1,0], scan_output_directions=[0,1], {body}>(h0, x, z)
            d, unused, e = Scan<num_scan_inputs=2, {body}>(a, x, x) }}""",
        w=normal(3, seed=1),
    )
    assert_right(model, *({"h0": normal(3), "x": normal(n, 3), "z": normal(3, n)} for n in (1, 4, 6)), **spec)


def test_a_scan_ties_the_open_lengths_of_its_inputs_and_may_give_sizes_from_data():
    model = parse("""(float[A,4] x, float[B,4] z) => (int64[] y) {
        y = Scan<num_scan_inputs=2, scan_output_axes=[2], scan_output_directions=[1],
                 body = g (float[4] p, float[4] q) => (int64[] r) { s = Mul(p, q) r = NonZero(s) }>(x, z) }""")
    x, z = imported(model).signature.inputs
    assert x.type == z.type
    rows = np.float32([[1, 0, 2, 0], [0, 3, 4, 0], [5, 0, 0, 6]] * 30)
    assert_right(model, *({"x": rows[:n], "z": rows[:n]} for n in (1, 3, 90)))


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_take_any_length_and_batch(op, gates):
    model = parse(
        f"""(float[T,B,3] x, int32[B] lengths, float[2,B,4] h) => (float[] y, float[] last) {{
            y, last = {op}<hidden_size=4, direction="bidirectional">(x, w, r, "", lengths, h) }}""",
        w=normal(2, gates * 4, 3),
        r=normal(2, gates * 4, 4, seed=1) / 4,
    )
    runs = [(1, [1]), (40, [40, 7, 33]), (3, [2, 3] * 9)]
    cases = ({"x": normal(t, len(ns), 3), "lengths": np.int32(ns), "h": normal(2, len(ns), 4)} for t, ns in runs)
    assert_right(model, *cases)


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
