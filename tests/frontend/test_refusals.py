"""What cannot be compiled is listed all at once, each node with its reason."""

import ml_dtypes
import numpy as np
import pytest

from compiler.errors import UnsupportedOps
from tests.support.graphs import Graph, normal, parse, with_functions
from tests.support.running import imported


def refusal(model, **spec):
    with pytest.raises(UnsupportedOps) as caught:
        imported(model, **spec)
    return caught.value


def places(error):
    return [(node["path"], node["index"], node["op"]) for node in error.data["nodes"]]


def test_nodes_beside_and_behind_each_other():
    error = refusal(
        parse(
            """(float[2] x) => (float[2] y, float[2] z) {
            [first] a = acme.Magic(x)
            b = Relu(a)
            c = Invented(b)
            y = com.microsoft.Invented(c)
            z = Add(x, nibbles) }""",
            nibbles=np.zeros(2, ml_dtypes.int2),
        )
    )
    ops = [(0, "acme.Magic"), (2, "Invented"), (3, "com.microsoft.Invented"), (4, "Add")]
    assert places(error) == [(None, *each) for each in ops]
    assert "acme.Magic 'first': the domain 'acme'" in error.detail
    assert "Invented (node 2): ONNX has no such operator in opset 21" in error.detail


def test_nodes_in_subgraphs_whether_or_not_they_were_reached():
    branches = """<then_branch = a () => (float[2] p) { p = acme.Then(x) },
                   else_branch = b () => (float[2] q) { r = Relu(x) q = acme.Else(r) }>"""
    inner = [("1/then_branch", 0, "acme.Then"), ("1/else_branch", 1, "acme.Else")]
    for op, outer in [("Not", []), ("acme.Not", [(None, 0, "acme.Not")])]:
        model = parse(f"(bool c, float[2] x) => (float[2] y) {{ d = {op}(c) y = If(d) {branches} }}")
        assert places(refusal(model)) == outer + inner


def test_a_model_of_text_lists_its_nodes_and_not_only_its_input():
    error = refusal(
        parse("""(string[N] words, float[2] x) => (string[N] y, int64[1] n, float[2] z) {
            y = StringNormalizer(words)
            n = Shape(words)
            z = acme.Magic(x) }""")
    )
    assert [op for _, _, op in places(error)] == ["StringNormalizer", "Shape", "acme.Magic"]
    assert "in the input 'words', the element type string" in error.data["nodes"][1]["reason"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(string[1] s, float[2] x) => (float[2] y) { y = Relu(x) }", "An input cannot be compiled: in the input 's'"),
        ("(seq(float[2]) s) => (int64 y) { y = SequenceLength(s) }", "the input 's' is a sequence"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "The output 'y' is a sequence"),
        ("(float[2] x) => (int2[1] w) <int2[1] w = {1}> {}", "An output cannot be compiled: .* int2"),
        ("(float[2] x) => (float[2] y) { q = Cast<to=26>(x) y = Cast<to=1>(q) }", r"Cast \(node 0\): .* int2"),
        ('() => (string y) { y = Constant<value_string="a">() }', r"Constant \(node 0\): its value is text"),
    ],
)
def test_values_that_a_library_cannot_hold(text, message):
    with pytest.raises(UnsupportedOps, match=message):
        imported(parse(text))


def test_an_operator_whose_meaning_is_older_than_opset_7():
    model = parse("(float[2] x) => (float[2] y) { r = Relu(x) y = Add(r, x) }", opset=6)
    (node,) = refusal(model).data["nodes"]
    assert (node["op"], node["reason"].partition(";")[0]) == ("Add", "opset 6 is older than 7")


def test_the_message_is_cut_short_and_the_data_is_not():
    graph = Graph()
    x = graph.input(normal(2))
    for _ in range(25):
        x = graph.node("acme.Magic", x)
    error = refusal(graph.model())
    assert len(error.data["nodes"]) == 25
    assert error.detail.startswith("These nodes cannot be compiled: acme.Magic (25).")
    assert error.detail.endswith("... and 5 more.")


def test_a_refusal_comes_before_an_open_size_that_fixing_would_not_help():
    model = parse("(float[2] x, int64[1] n) => (float[2] y, float[?] z) { y = acme.Magic(x) z = ConstantOfShape(n) }")
    assert places(refusal(model)) == [(None, 0, "acme.Magic")]


def test_unknown_operators_come_before_any_fault_in_the_sizes():
    text = """(float[N] x, bool c) => (float[N] y) {
        a = my.Wrapper(x)
        y = If(c) <then_branch = t () => (float[N] p) { p = acme.Then(a) },
                   else_branch = e () => (float[N] q) { q = my.Wrapper(x) }> }"""
    model = with_functions(text, "Wrapper (x) => (y) { unused = acme.Unused(x)  y = acme.Magic(x) }")
    error = refusal(model, dims={"misspelt": 3})
    assert places(error) == [("1/then_branch", 0, "acme.Then"), ("1/else_branch", 0, "my.Wrapper")]
    assert error.data["nodes"][1]["reason"].startswith("at acme.Magic in its body, the domain 'acme'")


def test_a_branch_that_constants_rule_out_is_not_refused_nor_what_only_it_reads():
    model = parse("""(float[2] x, bool c) => (float[2] y) {
        a = acme.Magic(x)
        y = If(c) <then_branch = t () => (float[2] p) { p = acme.Then(a) },
                   else_branch = e () => (float[2] q) { q = Relu(x) }> }""")
    assert len(imported(model, constants={"c": False}).main.calls) == 1


@pytest.mark.parametrize(
    ("op", "advice"),
    [("com.microsoft.nchwc.Conv", "ORT_ENABLE_EXTENDED"), ("com.microsoft.SkipGroupNorm", "fused this node for a GPU")],
)
def test_nodes_that_an_optimiser_made_for_other_hardware(op, advice):
    assert advice in refusal(parse(f"(float[2] x) => (float[2] y) {{ y = {op}(x) }}")).detail


def test_a_node_that_no_output_needs_is_not_refused():
    module = imported(parse("(float[2] x) => (float[2] y) { unused = acme.Magic(x) y = Relu(x) }"))
    assert [call.op for call in module.main.calls] == ["Relu"]
    assert module.fates[module.nodes[0]].kind == "removed"
