"""Each limit refuses what is past it, before the memory is taken, and takes what is at it."""

import io
import json
import re
import tracemalloc
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpy.lib.format as npy
import onnx
import pytest
from onnx import helper, numpy_helper

from compiler import limits
from compiler.errors import InvalidSamples, LimitExceeded
from compiler.pipeline import compile_model
from compiler.transform import builder
from compiler.verify.cases.samples import read_samples
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal, parse, with_functions
from tests.support.isolated import compile_apart
from tests.support.running import assert_right, bundle, imported, saved, spec_of

ALL = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]


@contextmanager
def refused(limit, words=None, most_bytes=64 << 20):
    """numpy tells tracemalloc of its arrays, even of those that it has not touched."""
    tracemalloc.start()
    try:
        with pytest.raises(LimitExceeded, match=words) as caught:
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
    assert caught.value.data["limit"] == limit.name
    assert f"`{limit.name}` is {caught.value.data['most']:,}" in caught.value.detail


def verify(model, **spec):
    with bundle(model, verify={}, **spec):
        pass


def test_the_docs_give_every_limit():
    page = (Path(__file__).parents[1] / "docs/models.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+|2\^\d+)( - 1)?(?: \+ ([\d,]+) W)? \|", page, re.M)

    def number(text):
        return 1 << int(text[2:]) if "^" in text else int(text.replace(",", "") or 0)

    stated = {name: (number(most) - bool(less), number(more)) for name, most, less, more in rows}
    assert stated == {limit.name: (limit.most, limit.per_byte) for limit in ALL}


def test_a_file_that_protobuf_cannot_hold(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.truncate(2**31)
    with refused(limits.MODEL_BYTES, "external data"):
        compile_model(tmp_path / "model.onnx", spec_of(), tmp_path)


def test_very_many_nodes():
    model = parse("(float x) => (float y) { y = Neg(x) }")
    model.graph.MergeFromString(onnx.GraphProto(node=model.graph.node).SerializeToString() * 250_000)
    with refused(limits.NODES, "has 250,001 nodes"):
        imported(model)


def chain_of_functions(depth, calls):
    body = " ".join(f"x{n + 1} = my.F{{inner}}(x{n})" for n in range(calls))
    outer = [f"F{n} (x0) => (x{calls}) {{ {body.format(inner=n - 1)} }}" for n in range(2, depth + 1)]
    return with_functions(
        f"(float[2] x) => (float[2] y) {{ y = my.F{depth}(x) }}", "F1 (x) => (y) { y = Neg(x) }", *outer
    )


def test_functions_that_multiply():
    assert len(imported(chain_of_functions(4, calls=2)).main.calls[0].definition.steps) == 8
    with refused(limits.NODES, "has 3,221,225,471 nodes"):
        imported(chain_of_functions(31, calls=2))


def test_a_graph_that_doubles_as_it_is_handed_from_function_to_function():
    def doubling(n):
        both = "if_ = If(c) <then_branch: graph = @g, else_branch: graph = @g>"
        return f"F{n} <g> (c) => (y) {{ y = my.F{n + 1}(c) <g = twice () => (float if_) {{ {both} }}> }}"

    last = "F12 <g> (c) => (y) { y = If(c) <then_branch: graph = @g, else_branch: graph = @g> }"
    leaf = " ".join(f"k{n} = Constant<value_float=1.0>()" for n in range(100))
    text = f"(bool c) => (float y) {{ y = my.F0(c) <g = leaf () => (float k0) {{ {leaf} }}> }}"
    with refused(limits.NODES), pytest.MonkeyPatch.context() as patch:
        patch.setattr("compiler.frontend.expansion.NODES", replace(limits.NODES, most=2000))
        imported(with_functions(text, *map(doubling, range(12)), last))


def nested_maps(depth):
    inner = f"b{depth} = Neg(a{depth})"
    for n in reversed(range(depth)):
        body = f"g (float[] a{n + 1}) => (float[] b{n + 1}) {{ {inner} }}"
        inner = f"s{n} = SequenceMap(rows) <body = {body}> b{n} = SequenceAt(s{n}, zero)"
    return parse(f"(float[100] x) => (float[] b0) {{ rows = SplitToSequence(x) {inner} }}", zero=0)


def nested_unrolled_loops(depth):
    """A sequence as the state makes each unroll."""
    inner = f"s{depth} = Identity(t{depth})"
    for n in reversed(range(depth)):
        ports = f"(int64 i, bool c{n}, seq(float[]) t{n + 1}) => (bool c{n}, seq(float[]) s{n + 1})"
        inner = f's{n} = Loop(trips, "", t{n}) <body = g {ports} {{ {inner} }}>'
    text = f"(float[2] x) => (float[] y) {{ t0 = SequenceConstruct(x) {inner} y = SequenceAt(s0, zero) }}"
    return parse(text, zero=0, trips=100)


@pytest.mark.parametrize("nested", [nested_maps, nested_unrolled_loops])
def test_unrolling_is_refused_in_its_first_trip(nested):
    imported(nested(1))
    with refused(limits.NODES, "at least 1,0", most_bytes=8 << 20):
        imported(nested(3))


def nested_branches(depth):
    """Built in place, since protobuf copies a message by parsing it."""
    model = parse("(bool c, float[2] x) => (float[2] y0) {}")
    graph = model.graph
    for n in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{n}"])
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g.output.add(name="x")
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{n + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model


def nested_types(depth):
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    kind = model.graph.value_info.add(name="unused").type
    for _ in range(depth):
        kind = kind.sequence_type.elem_type
    kind.tensor_type.elem_type = 1
    return model


def test_nesting_up_to_the_limit():
    assert_right(nested_branches(32), {"c": np.array(True), "x": normal(2)}, want=[-normal(2)])
    imported(chain_of_functions(32, calls=1))
    imported(nested_types(32))


@pytest.mark.parametrize(
    "model",
    [
        *map(nested_branches, (33, 200)),
        chain_of_functions(33, calls=1),
        nested_types(60),
        with_functions("(float x) => (float y) { y = my.F(x) }", "F (x) => (y) { y = my.F(x) }"),
        with_functions(
            "(float x) => (float y) { y = my.F(x) }",
            "F (x) => (y) { a = my.G(x) y = my.G(a) }",
            "G (x) => (y) { a = my.F(x) y = my.F(a) }",
        ),
    ],
    ids=range(6),
)
def test_nesting_past_the_limit(model):
    with refused(limits.NESTING):
        imported(model)


def through_rank(rank):
    text = """(float[2] x) => (float[] y) {
        a = Reshape(x, deep)  k = Reshape(w, deep)  mean = ReduceMean(k)  b = Mul(a, mean)  y = Reshape(b, flat) }"""
    return parse(text, deep=[1] * (rank - 1) + [2], flat=[2], w=normal(2))


def test_rank():
    assert_right(through_rank(32), {"x": normal(2)})
    for rank in (33, 70, 3000):
        with refused(limits.RANK, "Reshape"):
            imported(through_rank(rank))
    with refused(limits.RANK, "in `constants`"):
        imported(parse("(float[] x) => (float[] x) {}"), constants={"x": json.loads("[" * 70 + "1" + "]" * 70)})
    body = f"g (int64[{','.join('1' * 70)}] i, bool c, float a) => (bool c, float a) {{}}"
    with refused(limits.RANK, "the body of Loop"):
        imported(parse(f'(float x) => (float y) {{ y = Loop(trips, "", x) <body = {body}> }}', trips=2))
    model = parse("() => (float[] w) {}", w=np.float32(1))
    model.graph.initializer[0].dims.extend([1] * 70)
    with refused(limits.RANK, "The weight 'w' has 70"):
        imported(model)
    with refused(limits.PORT_RANK, "'y' has 17"):
        imported(parse("(float x) => (float[] y) { y = Reshape(x, deep) }", deep=[1] * 17))


@pytest.mark.parametrize("count", ['""', "huge"])
def test_a_loop_that_does_not_end(count):
    body = "g (int64 i, bool c, float a) => (bool d, float b) { d = Identity(c) b = Neg(a) }"
    with refused(limits.TRIPS, "Loop"):
        imported(parse(f'(float x) => (float y) {{ y = Loop({count}, "", x) <body = {body}> }}', huge=2**40))


def test_a_tensor_or_a_range_past_its_limit():
    with refused(limits.TENSOR_BYTES):
        imported(parse(f"(float[{2**38 + 1}] x) => (float[] y) {{ y = Neg(x) }}"))
    with refused(limits.VARYING_SIZE):
        imported(parse("(float[n] x) => (float[] y) { y = Neg(x) }"), dims={"n": {"min": 1, "max": 2**29}})


@pytest.mark.parametrize(
    "node",
    [
        "ConstantOfShape(square)",
        "Expand(one, square)",
        "Tile(one, square)",
        "Range(zero, many, step)",
        "Pad(one, pads)",
        "OneHot(picks, many, pair)",
        'Resize(one, "", "", square)',
    ],
)
def test_a_small_model_that_makes_a_huge_constant(node):
    weights = {"square": [2**15] * 2, "one": np.float32([[1]]), "pads": [2**14] * 4, "pair": np.float32([0, 1])}
    weights |= {"zero": np.float32(0), "many": np.float32(2**30), "step": np.float32(1), "picks": [0]}
    text = f"(float x) => (float[] y) {{ [huge] k = {node} sum = ReduceSum(k) y = Add(x, sum) }}"
    with refused(limits.CONSTANT_BYTES, "'huge' depends on no input"):
        imported(parse(text, **weights))


def test_a_huge_constant_that_is_only_measured_is_taken():
    module = imported(parse("() => (int64 y) { k = ConstantOfShape(square) y = Size(k) }", square=[2**15] * 2))
    assert [data.item() for data in module.main.constants.values()] == [2**30]


def test_plain_loops_count_as_work():
    text = "(float[1,1,2,2] x) => (float[] y) { y = RoiAlign<sampling_ratio=100000000>(x, region, image) }"
    with refused(limits.TRIAL_STEPS):
        verify(parse(text, region=np.float32([[0, 0, 1, 1]]), image=[0]))


def test_a_product_of_large_constants():
    text = "() => (float[] y) { k = ConstantOfShape(square) product = MatMul(k, k) y = ReduceSum(product) }"
    with refused(limits.CONSTANT_STEPS, "MatMul"):
        imported(parse(text, square=[10_000] * 2))


@pytest.fixture
def small_fold_budget(monkeypatch):
    monkeypatch.setattr(builder, "CONSTANT_BYTES", replace(limits.CONSTANT_BYTES, most=8 << 20))


def test_a_constant_that_doubles(small_fold_budget):
    graph = Graph()
    x = graph.node("Neg", np.float32([1]), keep=False)
    for _ in range(32):
        x = graph.node("Concat", x, graph.node("Neg", x, keep=False), axis=0, keep=False)
    graph.node("ReduceSum", x)
    with refused(limits.CONSTANT_BYTES, "Concat"):
        imported(graph.model())


def test_folding_stops_at_its_budget_and_sizes_still_fold(small_fold_budget):
    graph = Graph()
    x = graph.node("Range", np.float32(0), np.float32(2**18), np.float32(1), keep=False)
    for _ in range(20):
        x = graph.node("Neg", x, keep=False)
    graph.node("Reshape", x, graph.node("Abs", ints(-512, 512), keep=False))
    fates = [node.fate for node in assert_right(graph.model(), {}).nodes]
    assert fates[:22] == ["folded"] * 6 + ["placed"] * 15 + ["folded"]


def test_a_loop_on_constants_is_held_to_the_budget_of_folds(small_fold_budget):
    text = """() => (float[] y) { k = ConstantOfShape(size)
        y = Loop(trips, "", k) <body = g (int64 i, bool c, float[] a) => (bool c, float[] b) { b = Cos(a) }> }"""
    assert [call.op for call in imported(parse(text, size=[2**18], trips=100)).main.calls] == ["Loop"]


def test_sparse_weights_count_as_dense():
    model = parse("(float x) => (float[] y) { y = Add(x, w) }")
    values, places = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(ints(0))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2**15, 2**15]))
    with refused(limits.WEIGHT_BYTES, "The sparse tensor 'w'"):
        imported(model)


def test_weights_that_all_name_the_same_bytes(tmp_path):
    def model_with(count):
        model = parse(f"() => (float[] y) {{ y = Sum({', '.join(f'w{n}' for n in range(count))}) }}")
        for n in range(count):
            weight = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=[2**22], data_location=1)
            weight.external_data.add(key="location", value="data")
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        compile_model(tmp_path / "model.onnx", spec_of(plan_only=True), tmp_path)

    with (tmp_path / "data").open("wb") as file:
        file.truncate(2**24)
    model_with(2)
    with refused(limits.WEIGHT_BYTES, "'w80'"):
        model_with(100)


WIDE = {"n": {"min": 1, "max": 2**16, "typical": 4}}
SQUARE = "(float[n,n] x) => (float[] y) { y = ReduceMax(x) }"
OUTER = "(float[n,1] a, float[n] b) => (float[] y) { all = Add(a, b) y = ReduceMax(all) }"


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        (limits.TRIAL_INPUT_BYTES, SQUARE),
        (limits.TRIAL_BYTES, OUTER),
        (limits.TRIAL_BYTES, "(float[n,1] a, float[n] b) => (float[] y) { y = Add(a, b) }"),
        (limits.TRIAL_STEPS, "(float[512,1,n] x, float[512,1,n] w) => (float[] y) { y = Conv<pads=[512,512]>(x, w) }"),
    ],
)
def test_a_model_that_is_too_large_to_verify(limit, text):
    with refused(limit, '"verify": false'):
        verify(parse(text), dims={"n": 2**16})
    verify(parse(text), dims={"n": 2**16}, plan_only=True)


@pytest.mark.parametrize("text", [SQUARE, OUTER])
def test_a_range_that_is_too_large_is_verified_at_smaller_sizes(text):
    verify(parse(text), dims={"n": WIDE["n"] | {"max": 2**15}}, require={"verified": "any"})


def test_the_advice_for_it_works(tmp_path):
    with bundle(parse(SQUARE), dims={"n": 2**17}) as out:
        assert (out / "selftest.bin").stat().st_size < 1000
    np.savez(tmp_path / "samples.npz", a=normal(3, 1), b=normal(3))
    with saved(parse(OUTER)) as path:
        (out := tmp_path / "out").mkdir()
        compile_model(path, spec_of(dims=WIDE, require={"verified": "any"}), out, samples=tmp_path / "samples.npz")


def test_a_library_whose_arena_cannot_be_had():
    """Its size depends on data, so only the load finds out."""
    text = """(float[n] x) => (int64[] y) {
        rare = Greater(x, three)  row = NonZero(rare)  column = Transpose(row)
        all = Add(row, column)  sums = CumSum(all, zero)  y = ReduceMax(sums) }"""
    ending = compile_apart(parse(text, zero=0, three=np.float32(3)).SerializeToString(), {"dims": {"n": 2**16}})
    assert ending.code == "limit_exceeded"
    assert "too large to verify here" in ending.detail


@pytest.fixture
def read(tmp_path):
    """Reads an archive as samples of `x`. `claimed` replaces the sizes in its directory."""
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    signature = imported(model, dims={"n": {"min": 0, "max": 2**28}}).signature

    def write(members, claimed=None, compression=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(tmp_path / "samples.npz", "w", compression) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
                archive.getinfo(name).file_size = claimed or len(data)
        return lambda: read_samples(tmp_path / "samples.npz", signature)

    return write


def header(*shape, descr="<f4"):
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


def test_samples_that_unpack_hugely(read):
    with refused(limits.TRIAL_INPUT_BYTES, "Unpacked"):
        read({f"{n}/x.npy": header(2**28) for n in range(5)}, claimed=2**30 + 128)()


@pytest.mark.parametrize("name", ["SAMPLES", "SAMPLE_ARRAYS"])
def test_very_many_samples(read, monkeypatch, name):
    monkeypatch.setattr(limits, name, replace(getattr(limits, name), most=100))
    members = {f"{n}/x.npy": header(0) for n in range(100)}
    assert len(read(members)()) == 100
    with refused(getattr(limits, name)):
        read(members | {"100/x.npy": b"never read"})()


def test_a_huge_list_of_arrays_is_not_read(read):
    reading = read({f"{n}{'x' * 65_000}": b"" for n in range(500)})
    with refused(limits.SAMPLE_ARRAYS, most_bytes=1 << 20):
        reading()


@pytest.mark.parametrize(
    ("member", "options", "words"),
    [
        (header(2**28), {}, "holds 0 bytes, but float32.268435456. takes 1073741824"),
        (header(1) + bytes(1 << 20), {}, "holds 1048576 bytes"),
        (header(1) + bytes(1 << 20), {"claimed": 132}, "Bad CRC"),
        (header(2) + bytes(4), {"claimed": 136}, "EOF"),
        (header(-1), {}, "holds 0 bytes"),
        (header(1, descr="|O") + b"cos\nabort\n(tR.", {}, "is object"),
        (b"\x80\x04cos\nabort\n(tR.", {}, "not a numpy array"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(1 << 20), {}, "not a numpy array"),
        (b"\x93NUMPY\1\0\x08\0{[]: 1}\n", {}, "not a numpy array"),
        (header(1, descr=()), {}, "not a numpy array"),
        (header(1) + bytes(4), {"compression": zipfile.ZIP_BZIP2}, "not compressed as numpy does it"),
    ],
    ids=range(11),
)
def test_samples_that_lie_or_hold_pickles(read, member, options, words):
    with pytest.raises(InvalidSamples, match=words):
        read({"x.npy": member}, **options)()
