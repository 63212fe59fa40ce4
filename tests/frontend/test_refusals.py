"""What cannot be compiled is listed all at once, each node with its reason."""

import pytest

from compiler.errors import UnsupportedOps
from tests.support.graphs import Graph, normal, parse
from tests.support.running import imported


def refusal(model, **spec):
    with pytest.raises(UnsupportedOps) as caught:
        imported(model, **spec)
    return caught.value


def places(error):
    return [(node["path"], node["index"], node["op"]) for node in error.data["nodes"]]


def test_nodes_beside_and_behind_each_other():
    error = refusal(
        parse("""(float[2] x) => (float[2] y, float[2] z) {
            [first] a = acme.Magic(x)
            b = Relu(a)
            c = Invented(b)
            y = com.microsoft.Invented(c)
            half = Cast<to=16>(x)
            z = Cast<to=1>(half) }""")
    )
    ops = [(0, "acme.Magic"), (2, "Invented"), (3, "com.microsoft.Invented"), (4, "Cast")]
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
        ("(float[2] x) => (bfloat16[1] w) <bfloat16[1] w = {1}> {}", "An output cannot be compiled: .* bfloat16"),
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


def test_a_node_that_no_output_needs_is_not_refused():
    module = imported(parse("(float[2] x) => (float[2] y) { unused = acme.Magic(x) y = Relu(x) }"))
    assert [call.op for call in module.main.calls] == ["Relu"]
    assert module.fates[module.nodes[0]].kind == "removed"
