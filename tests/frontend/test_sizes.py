"""The spec's `dims`, `shapes`, `constants` and `bounds`."""

import numpy as np
import pytest

from compiler.errors import InvalidSpec, LimitExceeded, UnboundDims
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, assert_same, compiled, imported, interpret, oracle


def upto(most, least=1):
    return {"min": least, "max": most}


def passing(inputs):
    """A model with these inputs, of which the first is `x`."""
    return parse(f"({inputs}) => (float[] y) {{ y = Identity(x) }}")


def types(model, **spec):
    return [str(port.type) for port in imported(model, **spec).signature.inputs]


def test_dims_are_numbers_or_ranges():
    model = passing("float[B,S,C] x, float[S] z")
    signature = imported(model, dims={"B": 2, "S": {**upto(9), "typical": 4}, "C": upto(3, 3)}).signature
    assert [str(port.type) for port in signature.inputs] == ["float32[2, S, 3]", "float32[S]"]
    assert [(dim.name, dim.low, dim.high, dim.typical) for dim in signature.dims] == [("S", 1, 9, 4)]


def test_a_decoder_step_with_a_derived_size_and_an_empty_past():
    model = parse(
        """(float[B,past,4] cache, float[B,new,4] x, float[B,"past + new"] mask)
           => (float[B,new,4] y, float[B,?,4] keys, int64[?] positions) {
            keys = Concat<axis=1>(cache, x)
            turned = Transpose<perm=[0,2,1]>(keys)
            scores = MatMul(x, turned)
            wide = Unsqueeze(mask, axes)
            masked = Add(scores, wide)
            weights = Softmax(masked)
            y = MatMul(weights, keys)
            before = Shape<start=1, end=2>(cache)
            after = Shape<start=1, end=2>(keys)
            first = Squeeze(before)
            last = Squeeze(after)
            positions = Range(first, last, one) }""",
        axes=[1],
        one=1,
    )
    dims = {"B": upto(2), "past": upto(20, 0), "new": upto(5)}

    def feeds(batch, past, new):
        return {"cache": normal(batch, past, 4), "x": normal(batch, new, 4), "mask": normal(batch, past + new)}

    outputs = imported(model, dims=dims).signature.outputs
    assert [str(port.type) for port in outputs] == ["float32[B, new, 4]", "float32[B, new + past, 4]", "int64[new]"]
    with compiled(model, dims=dims) as library:
        for case in (feeds(1, 0, 5), feeds(2, 7, 1), feeds(2, 20, 5)):
            assert_same(dict(zip(["y", "keys", "positions"], library.run(None, case))), oracle(model, case))
        for wrong in (feeds(1, 21, 1), feeds(1, 3, 1) | {"mask": normal(1, 5)}):
            with pytest.raises(ValueError, match=r"cache|mask"):
                library.run(None, wrong)


def test_formulas_and_names_that_only_look_like_them():
    model = passing('float[n] x, float["2*n - 1","n//2"] a, float["n / 2","max(n, 2)","batch size"] b')
    dims = {"n": upto(8), "n / 2": 3, "max(n, 2)": 4, "batch size": 5}
    assert types(model, dims=dims) == ["float32[n]", "float32[n * 2 - 1, (n // 2)]", "float32[3, 4, 5]"]


def test_a_formula_may_be_bound_as_a_whole():
    model = passing('float["past + new"] x')
    assert types(model, dims={"past + new": upto(9)}) == ["float32[past + new]"]
    assert types(model, dims={"past": 3, "new": 1}) == ["float32[4]"]
    (dim,) = imported(model, dims={"past": upto(9), "new": 1}).signature.dims
    assert (dim.name, dim.bounds) == ("past + new", (2, 10))


@pytest.mark.parametrize("formula", ["n // 0", "n + 0.5", "n + 'a'", "n // (n - 1)", "4 - 4 // 0"])
def test_a_formula_that_gives_no_size_stays_open_under_its_own_name(formula):
    model = passing(f'float[n] x, float["{formula}"] z')
    assert types(model, dims={"n": upto(4)}) == ["float32[n]", f"float32[{formula}]"]
    assert types(model, dims={"n": upto(4), formula: 1}) == ["float32[n]", "float32[1]"]


def test_shapes_bind_unnamed_sizes_minus_one_and_unknown_rank():
    model = passing('float[?,3] x, float[2,2] minus, float["?","?"] marks, float[] any')
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_value = -1
    shapes = {"x": [upto(4), 3], "minus": ["n", 2], "marks": [5, 6], "any": ["n", "n + 1", 1]}
    expected = ["float32[x[0], 3]", "float32[n, 2]", "float32[5, 6]", "float32[n, n + 1, 1]"]
    assert types(model, shapes=shapes, dims={"n": upto(7)}) == expected


def test_a_shape_binds_the_name_for_other_inputs():
    model = passing("float[B,3] x, float[B] z")
    assert types(model, shapes={"x": [upto(4), 3]}) == ["float32[B, 3]", "float32[B]"]
    assert len(imported(model, shapes={"x": [upto(4), 3], "z": [upto(4)]}).signature.dims) == 1


def test_a_shape_overrides_a_fixed_size_and_outputs_are_inferred_anew():
    model = parse("(float[1,3] x) => (float[1,6] y) { y = Concat<axis=1>(x, x) }")
    assert_right(model, {"x": normal(4, 2)}, {"x": normal(1, 2)}, shapes={"x": [upto(4), 2]})


def test_only_an_unknown_rank_must_be_given():
    model = passing("float[B,?] x, float[] any")
    with pytest.raises(UnboundDims, match="how many axes") as caught:
        imported(model)
    assert "rank" in caught.value.problem()["title"]
    assert caught.value.data["inputs"] == [{"name": "any", "shape": None, "open": []}]
    assert types(model, **caught.value.data["fix"]) == ["float32[B, x[1]]", "float32[any[0]]"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"dims": {"batch": 1, "bach": 2}}, "dims: 'bach' is no dimension of an input. Did you mean 'batch'"),
        ({"shapes": {"X": [1]}}, "shapes: 'X' is no input. Did you mean 'x'"),
        ({"shapes": {"x": [1, 2]}}, "'x' has rank 1, but 2 sizes"),
        ({"shapes": {"x": ["n"]}}, "'n' is not in `dims`"),
        ({"shapes": {"k": [2]}, "constants": {"k": [1, 2]}}, "shapes: 'k' is no input"),
        ({"constants": {"kk": 1}}, "constants: 'kk' is no input. Did you mean 'k'"),
        ({"bounds": {"yy": 1}}, "bounds: no node gives 'yy'. Did you mean 'y'"),
        ({"constants": {"k": [1]}}, r"'k' has shape \[2\], but the value has \[1\]"),
        ({"constants": {"k": [1, 2.5]}}, "cannot be read as uint8"),
        ({"constants": {"k": [1, 256]}}, "cannot be read as uint8"),
        ({"constants": {"k": [1, "2"]}}, "cannot be read as uint8"),
        ({"constants": {"k": [1, [2]]}}, "cannot be read as uint8"),
    ],
)
def test_a_spec_that_does_not_fit_the_model(spec, message):
    with pytest.raises(InvalidSpec, match=message):
        imported(passing("float[batch] x, uint8[2] k"), **{"dims": {"batch": 1}, **spec})


def test_a_formula_that_comes_out_negative():
    with pytest.raises(InvalidSpec, match="axis 0 of 'x' has the negative size -2"):
        imported(passing('float["n - 3"] x'), dims={"n": 1})


def test_constants_leave_the_signature_and_keep_every_bit():
    model = parse(
        """(float[6] x, int64[2] shape, int64 big, float[0,3] none, float scale)
           => (float[?,?] y, int64 more, float[0,3] same) {
            scaled = Mul(x, scale)
            y = Reshape(scaled, shape)
            more = Add(big, big)
            same = Identity(none) }""",
        scale=np.float32(1),
    )
    module = imported(model, constants={"shape": [2, 3], "big": 2**60 + 1, "none": [], "scale": 2})
    assert [port.name for port in module.signature.inputs] == ["x"]
    want = {"y": 2 * normal(6).reshape(2, 3), "more": np.int64(2**61 + 2), "same": normal(0, 3)}
    assert_same(interpret(module, {"x": normal(6)}), want)


SIZED_BY_DATA = """(int64 n, int64[2] shape, float[12] x) => (int64[?] steps, float[?,?] filled, float[?,?] y) {
    steps = Range(zero, n, one)
    filled = ConstantOfShape(shape)
    y = Reshape(x, shape) }"""


def test_a_size_that_depends_on_data_needs_no_bound():
    cases = [
        {"n": np.array(n), "shape": np.array(shape), "x": normal(12)} for n, shape in [(0, [3, 4]), (9999, [12, 1])]
    ]
    assert_right(parse(SIZED_BY_DATA, zero=0, one=1), *cases)


def test_sizes_that_depend_on_data_up_to_their_bounds():
    model, bounds = parse(SIZED_BY_DATA, zero=0, one=1), {"steps": 5, "filled": 12}

    def feeds(n, *shape):
        return {"n": np.array(n), "shape": np.array(shape), "x": normal(12)}

    with compiled(model, bounds=bounds) as library:
        for case in (feeds(0, 3, 4), feeds(5, 12, 1), feeds(2, 2, 6)):
            assert_same(dict(zip(["steps", "filled", "y"], library.run(None, case))), oracle(model, case))
        for wrong in (feeds(6, 3, 4), feeds(2**62, 3, 4), feeds(1, 13, 1), feeds(1, 5, 5), feeds(1, -3, -4)):
            with pytest.raises(ValueError, match=r"Range|ConstantOfShape|Reshape"):
                library.run(None, wrong)


COUNTING = """(bool[B,6] mask) => (float[] y) {{
    ones = Cast<to=7>(mask)
    lengths = ReduceSum<keepdims=0>(ones, axes)
    count = {}
    y = ConstantOfShape(count) }}"""


@pytest.mark.parametrize(("count", "most"), [("ReduceSum(lengths)", 18), ("ReduceMax(lengths)", 6)])
def test_a_count_of_flags_implies_its_own_bound(count, most):
    model, dims = parse(COUNTING.format(count), axes=[1]), {"B": upto(3)}
    assert imported(model, dims=dims).signature.outputs[0].type.max_shape == (most,)
    assert_right(model, *({"mask": normal(n, 6) > t} for n, t in [(3, -9), (2, 0), (1, 9)]), dims=dims)


def test_a_count_that_is_multiplied_implies_none():
    assert imported(parse(COUNTING.format("ReduceProd(lengths)"), axes=[1]), dims={"B": 3}).signature.is_open


def test_a_bound_limits_the_tensor_and_not_only_the_numbers_that_size_it():
    model = parse(
        "(float[B,9] x, int64[1] n) => (float[] y) { times = Concat<axis=0>(one, n) y = Tile(x, times) }", one=[1]
    )
    spec = {"dims": {"B": upto(50)}, "bounds": {"y": 30}}
    assert imported(model, **spec).signature.outputs[0].type.max_shape == (50, 30)
    with compiled(model, **spec) as library:
        x = normal(40, 9)
        np.testing.assert_array_equal(library.run(None, {"x": x, "n": np.array([3])})[0], np.tile(x, 3))
        with pytest.raises(ValueError, match=r"Tile.*above its range, 0\.\.30"):
            library.run(None, {"x": x, "n": np.array([4])})


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        (f"(float[{2**62},4] x) => (float[] y) {{ y = Identity(x) }}", {}, "The input 'x'"),
        (f"(float[0,{2**40},{2**40}] x) => (float[] y) {{ y = Relu(x) }}", {}, "The input 'x'"),
        ("(float[n,n,n] x) => (int64 y) { y = Size(x) }", {"dims": {"n": upto(2**22)}}, "The input 'x'"),
        ("(uint8[n] x) => (uint8[] y) { y = Abs(x) }", {"dims": {"n": upto(2**30)}}, "Axis 0 of the input 'x'"),
        ("(float[n,1] a, float[n] b) => (float[] y) { y = Add(a, b) }", {"dims": {"n": upto(2**20)}}, "Add"),
        ("() => (float[] y) { y = ConstantOfShape(huge) }", {}, "ConstantOfShape"),
        ("(float[2,2] x) => (float[] y) { y = Tile(x, huge) }", {}, "Tile"),
        ("(float x) => (float y) { wide = Expand(x, huge) y = ReduceSum(wide) }", {}, "Expand"),
        ("(int64[2] n) => (float[] y) { y = ConstantOfShape(n) }", {"bounds": {"y": 2**20}}, "ConstantOfShape"),
        ("(int64[1] n) => (float[] y) { y = ConstantOfShape(n) }", {"bounds": {"y": 2**30}}, "a size of 'y'"),
    ],
)
def test_sizes_that_could_overflow_are_refused(text, spec, message):
    with pytest.raises(LimitExceeded, match=message):
        imported(parse(text, huge=[2**62, 2**62]), **spec)


def test_a_long_signal_is_not_taken_for_an_open_size():
    model = parse(
        "(uint8[n] x) => (uint8[?,1] y) { size = Shape(x) shape = Concat<axis=0>(size, one) y = Reshape(x, shape) }",
        one=[1],
    )
    (output,) = imported(model, dims={"n": upto(2**29 - 1)}).signature.outputs
    assert str(output.type) == "uint8[n, 1]"
