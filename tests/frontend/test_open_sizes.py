"""A model needs no spec. Its sizes are open, and what its graph requires of them is inferred."""

import json

import numpy as np
import pytest

from compiler.errors import InvalidModel
from compiler.frontend.ports import relations
from compiler.ir.sizes import is_unbounded
from compiler.ir.steps import stages
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, bundle, compiled, imported

END = [2**63 - 1]


def upto(most, least=1):
    return {"min": least, "max": most}


def shapes(model, **spec):
    signature = imported(model, **spec).signature
    return [", ".join(map(str, port.type.shape)) for port in signature.inputs + signature.outputs]


def ranges(model, **spec):
    dims = imported(model, **spec).signature.dims
    return {dim.name: (dim.low, None if is_unbounded(dim) else dim.high) for dim in dims}


# What the graph requires


def test_a_weight_forces_a_size():
    model = parse("(float[B,C,?,?] x) => (float[] y) { y = Conv(x, w) }", w=normal(4, 3, 5, 5))
    assert shapes(model) == ["B, 3, x[2], x[3]", "B, 4, x[2] - 4, x[3] - 4"]
    assert ranges(model)["x[2]"][0] >= 4
    assert_right(model, {"x": normal(2, 3, 5, 40)}, {"x": normal(1, 3, 33, 6)})


def test_a_table_of_positions_limits_the_length():
    model = parse(
        """(float[L,2] x) => (float[] y) {
            length = Shape<end=1>(x)
            first = Slice(positions, zero, length)
            y = Add(x, first) }""",
        positions=normal(50, 2),
        zero=[0],
    )
    assert (ranges(model), shapes(model)) == ({"L": (0, 50)}, ["L, 2", "L, 2"])


@pytest.mark.parametrize(
    ("inputs", "node", "expected"),
    [
        ("float[n] a, float[n] b", "Add(a, b)", ["n", "n", "n"]),
        ("float[n] a, float[m] b", "Add(a, b)", ["n", "m", "broadcast(m, n)"]),
        ("float[n] a, float[n] b", "Concat<axis=0>(a, b)", ["n", "b[0]", "b[0] + n"]),
        ("float[?,2] a, float[?,3] b", "Concat<axis=1>(a, b)", ["a[0], 2", "a[0], 3", "a[0], 5"]),
        ("float[n,n] a, float[n,n] b", "Add(a, b)", ["n, a[1]", "n, a[1]", "n, a[1]"]),
    ],
)
def test_sizes_are_tied_only_where_the_graph_relates_them(inputs, node, expected):
    assert shapes(parse(f"({inputs}) => (float[] y) {{ y = {node} }}")) == expected


def test_sizes_with_different_labels_still_broadcast():
    model = parse("(float[n,?] a, float[m,?] b) => (float[] y) { y = Add(a, b) }")
    pairs = [((3, 20), (3, 20)), ((1, 20), (5, 1)), ((4, 1), (1, 1)), ((0, 2), (1, 2))]
    assert_right(model, *({"a": normal(*a), "b": normal(*b, seed=1)} for a, b in pairs))


def test_two_towers_with_the_same_labels_keep_their_own_sizes():
    model = parse(
        """(float[b,s] q, float[b,s] q_mask, float[b,s] d, float[b,s] d_mask) => (float[] y, float[] z) {
            y = Mul(q, q_mask)
            z = Mul(d, d_mask) }"""
    )
    assert shapes(model)[:4] == ["b, s", "b, s", "d[0], d[1]", "d[0], d[1]"]


@pytest.mark.parametrize("spec", [{}, {"shapes": {"x": [upto(8), upto(8)]}}, {"dims": {"dynamic": upto(8)}}])
def test_one_placeholder_on_two_axes(spec):
    model = parse("(float[dynamic,dynamic] x) => (float[] y) { y = Relu(x) }")
    assert_right(model, {"x": np.float32([[1, -1]])}, want=[np.float32([[1, 0]])], **spec)


@pytest.mark.parametrize("spec", [{}, {"dims": {"batch": 1, "size": 1}}, {"dims": {"batch-size": 1}}])
def test_a_hyphen_is_no_minus(spec):
    model = parse('(float["batch-size",2] x) => (float[] y) { y = Relu(x) }')
    assert_right(model, {"x": np.float32([[1, -1]])}, want=[np.float32([[1, 0]])], **spec)


@pytest.mark.parametrize("label", ["past + 1", "past + length"])
@pytest.mark.parametrize("dims", [{}, {"past": upto(15, 0), "length": upto(8)}, {"past": 2, "length": 2}])
def test_the_graph_and_not_the_label_gives_a_masks_length(label, dims):
    model = parse(
        f"""(float[length] x, float[past] cache, float["{label}"] mask) => (float[] y) {{
            keys = Concat<axis=0>(cache, x)
            y = Mul(keys, mask) }}"""
    )
    feeds = {"x": np.float32([3, 4]), "cache": np.float32([1, 2]), "mask": np.float32([1, 1, 0, 1])}
    assert_right(model, feeds, want=[np.float32([1, 2, 0, 4])], dims=dims)
    assert imported(model, dims=dims).signature.is_open == (not dims)


def test_sizes_that_contradict_each_other_are_refused():
    model = parse(
        "(float[1,n] x) => (float[] y, float[] z) { y = MatMul(x, a) z = MatMul(x, b) }", a=normal(3, 2), b=normal(4, 2)
    )
    with pytest.raises(InvalidModel, match="MatMul"):
        imported(model)


def test_many_findings_take_few_imports(monkeypatch):
    count, imports = 300, []
    inputs = ", ".join(f"float[B,2] x{n}" for n in range(count))
    nodes = " ".join(f"s{n} = Add({f's{n - 1}' if n > 1 else 'x0'}, x{n})" for n in range(1, count))
    start = relations.Relations.__init__
    monkeypatch.setattr(relations.Relations, "__init__", lambda *args: imports.append(start(*args)))
    assert len(imported(parse(f"({inputs}) => (float[] s{count - 1}) {{ {nodes} }}")).signature.dims) == 1
    assert len(imports) <= 4


def test_verification_finds_sizes_that_the_model_takes():
    """Only the label says that `z` is as long as `x`. With a shorter one, the indices are out of bounds."""
    model = parse(
        """(float[n,m] x, float[n] z) => (float[] y, float[] blocks) {
            count = Shape<end=1>(x)
            each = Range(zero, count, one)
            y = Gather(z, each)
            blocks = Reshape(x, by_sevens) }""",
        zero=0,
        one=1,
        by_sevens=[0, -1, 7],
    )
    with bundle(model, verify={}) as out:
        report = json.loads((out / "verification.json").read_bytes())
    passed = [case["dims"] for case in report["cases"] if case["status"] == "passed"]
    assert report["status"] == "passed"
    assert len({dims["n"] for dims in passed}) > 2 and len({dims["m"] for dims in passed}) > 2


# Formulas stay short


def rolls(count, is_added=False):
    def roll(n):
        last = f"x{n + 1} = Add(c{n}, x{n})" if is_added else f"x{n + 1} = Identity(c{n})"
        return f"a{n} = Slice(x{n}, cut, end) b{n} = Slice(x{n}, zero, cut) c{n} = Concat<axis=0>(a{n}, b{n}) {last}"

    nodes = " ".join(map(roll, range(count)))
    return parse(f"(float[L] x0) => (float[] x{count}) {{ {nodes} }}", zero=[0], cut=[-3], end=END)


@pytest.mark.parametrize("spec", [{}, {"dims": {"L": upto(512)}}])
@pytest.mark.parametrize(("model", "want"), [(rolls(3, True), [27, 20, 28, 21, 24]), (rolls(6), [3, 4, 5, 1, 2])])
def test_a_roll_keeps_its_length(model, want, spec):
    assert shapes(model, **spec) == ["L", "L"]
    assert_right(model, {"x0": np.float32([1, 2, 3, 4, 5])}, want=[np.float32(want)], **spec)
    assert_right(model, *({"x0": normal(n)} for n in (1, 2, 3, 40)), **spec)


@pytest.mark.parametrize("spec", [{}, {"dims": {"L": upto(100)}}])
def test_twenty_slices_are_one(spec):
    nodes = " ".join(f"x{n + 1} = Slice(x{n}, one, end)" for n in range(20))
    model = parse(f"(float[L] x0) => (float[] x20) {{ {nodes} }}", one=[1], end=END)
    assert shapes(model, **spec) == ["L", "max(0, L - 20)"]
    assert_right(model, *({"x0": normal(n)} for n in (1, 20, 22, 100)), **spec)


def test_a_formula_that_does_not_simplify_shares_its_parts():
    """Each round uses the length before it twice, so the formula as a tree has a million leaves."""
    nodes = " ".join(
        f"a{n} = Slice(x{n}, one, end, zero, two) b{n} = Slice(x{n}, two, end, zero, three) "
        f"x{n + 1} = Concat<axis=0>(a{n}, b{n})"
        for n in range(20)
    )
    model = parse(f"(float[L] x0) => (float[] x20) {{ {nodes} }}", zero=[0], one=[1], two=[2], three=[3], end=END)
    assert max(map(len, shapes(model))) < 200
    with compiled(model) as library:
        for x in (normal(3), normal(5000)):
            want = x
            for _ in range(20):
                want = np.concatenate([want[1::2], want[2::3]])
            np.testing.assert_array_equal(library.run(None, {"x0": x})[0], want)


# Floats and special numbers in shapes


@pytest.mark.parametrize("spec", [{}, {"dims": {"n": upto(40, 2)}}])
@pytest.mark.parametrize("arithmetic", ["Mul(f, k)", "Sqrt(f)", "Div(f, two)"])
def test_float_arithmetic_on_a_size(arithmetic, spec):
    model = parse(
        f"""(float[n] x) => (float[] y) {{
            s = Shape(x)
            f = Cast<to=1>(s)
            g = {arithmetic}
            i = Cast<to=7>(g)
            y = Resize<mode="nearest">(x, "", "", i) }}""",
        k=np.float32(0.7),
        two=np.float32(2),
    )
    assert_right(model, *({"x": normal(n)} for n in (2, 5, 10, 40)), **spec)
    assert imported(model, **spec).signature.is_open == (not spec)


def test_a_size_that_float32_would_round_is_refused_and_not_misread():
    model = parse(
        "(uint8[n] x) => (float[] y) { s = Shape(x) f = Cast<to=1>(s) i = Cast<to=7>(f) y = ConstantOfShape(i) }"
    )
    with compiled(model) as library, pytest.raises(ValueError, match="too large for the model's own arithmetic"):
        library.run(None, {"x": np.zeros(2**24 + 1, np.uint8)})


@pytest.mark.parametrize("spec", [{}, {"bounds": {"y": 100}}])
def test_a_float_range_up_to_data(spec):
    model = parse(
        "(int64 length) => (float[] y) { f = Cast<to=1>(length) y = Range(zero, f, step) }",
        zero=np.float32(0),
        step=np.float32(0.75),
    )
    assert_right(model, *({"length": np.array(n)} for n in (3, 0, -4, 75)), **spec)


@pytest.mark.parametrize("spec", [{}, {"dims": {"n": upto(9)}}])
def test_a_float_range_in_steps_of_one_over_a_size(spec):
    model = parse(
        "(float[n] x) => (float[] y) { s = Size(x) f = Cast<to=1>(s) step = Div(one, f) y = Range(zero, one, step) }",
        zero=np.float32(0),
        one=np.float32(1),
    )
    assert_right(model, *({"x": normal(n)} for n in (1, 3, 7, 8)), **spec)


@pytest.mark.parametrize("spec", [{}, {"dims": {"n": upto(8), "m": upto(16)}}])
def test_scales_that_follow_from_shapes(spec):
    model = parse(
        """(float[1,1,1,n] x, float[1,1,1,m] like) => (float[] y) {
            a = Shape(like)
            b = Shape(x)
            c = Cast<to=1>(a)
            d = Cast<to=1>(b)
            scales = Div(c, d)
            y = Resize<mode="nearest">(x, scales) }""",
        opset=10,
    )
    pairs = [(2, 4), (7, 3), (3, 16), (5, 5)]
    assert_right(model, *({"x": normal(1, 1, 1, n), "like": normal(1, 1, 1, m)} for n, m in pairs), **spec)


def test_scales_that_are_data():
    model = parse('(float[2,n] x, float[2] scales) => (float[] y) { y = Resize<mode="linear">(x, "", scales) }')
    assert_right(model, *({"x": normal(2, 5), "scales": np.float32(each)} for each in ([1, 2.5], [2, 0.6])))
    with compiled(model) as library, pytest.raises(ValueError, match="must be positive"):
        library.run(None, {"x": normal(2, 5), "scales": np.float32([1, np.nan])})


@pytest.mark.parametrize("spec", [{}, {"dims": {"k": upto(3, 0)}}])
def test_a_size_that_turns_out_zero_in_a_reshape_copies_the_operands(spec):
    model = parse(
        "(float[2,3] x, float[k] z) => (float[] y) { s = Shape(z) t = Concat<axis=0>(s, rest) y = Reshape(x, t) }",
        rest=[-1],
    )
    assert_right(model, *({"x": normal(2, 3), "z": normal(k)} for k in range(4)), **spec)


@pytest.mark.parametrize("spec", [{}, {"bounds": {"y": 24}}])
def test_zero_and_minus_one_from_data_in_a_reshape(spec):
    model = parse("(float[2,3,4] x, int64[3] shape) => (float[] y) { y = Reshape(x, shape) }")
    wanted = [[4, 3, 2], [0, -1, 2], [-1, 0, 0], [1, 1, -1]]
    assert_right(model, *({"x": normal(2, 3, 4), "shape": np.array(shape)} for shape in wanted), **spec)
    with compiled(model, **spec) as library:
        for shape in [-1, -1, 2], [-2, 3, 4], [5, -1, 1], [2**40, 2**24, 1]:
            with pytest.raises(ValueError, match="Reshape"):
                library.run(None, {"x": normal(2, 3, 4), "shape": np.array(shape)})


def test_open_sizes_add_no_stage():
    model = parse(
        "(float[B,L,8] x) => (float[] y) { s = Shape<end=2>(x) t = Concat<axis=0>(s, heads) y = Reshape(x, t) }",
        heads=[2, -1],
    )
    assert shapes(model) == ["B, L, 8", "B, L, 2, 4"]
    assert len(stages(imported(model).main.expand().steps)) == 1


@pytest.mark.parametrize("node", ["MaxPool<{}>", "AveragePool<{}>", "AveragePool<{}, count_include_pad=1>"])
def test_a_pool_over_an_axis_that_is_shorter_than_its_window(node):
    model = parse(f"(float[1,2,h,w] x) => (float[] y) {{ y = {node.format('kernel_shape=[2,4], strides=[2,3]')}(x) }}")
    assert_right(model, *({"x": normal(1, 2, h, w)} for h, w in [(1, 1), (1, 2), (1, 3), (2, 4), (5, 11)]))


def test_a_number_from_data_that_is_too_large_for_a_size_is_refused_and_not_clamped():
    model = parse(
        """(int64[1] start, int64[1] end, float[4] x) => (float[] part, int64[] y) {
            part = Slice(x, start, end)
            y = Range(start, end, one) }""",
        one=1,
    )
    with compiled(model) as library:
        feeds = {"start": np.array([-3]), "end": np.array([2]), "x": normal(4)}
        assert library.run(["y"], feeds)[0].tolist() == [-3, -2, -1, 0, 1]
        with pytest.raises(ValueError, match=r"Range.*must be below 536870912"):
            library.run(None, feeds | {"start": np.array([2**40]), "end": np.array([2**40 + 3])})
