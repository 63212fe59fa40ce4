"""Which nodes a pin selects, and how it follows them through rewrites. Plans alone: nothing here needs a device."""

import numpy as np
import pytest

from compiler.errors import InvalidSpec, PlacementConflict
from compiler.ir.devices import on_device, pin_of
from compiler.ir.pattern import Op, Value
from compiler.ir.pins import Pin
from tests.support.graphs import normal, parse
from tests.support.running import bundle, imported, placement_in, spec_of

GPU = {"devices": {"gpu": {"kind": "opencl"}}}

LAYERS = parse("""(float[4] x) => (float[4] y) {
    ["/net/layer.1/Abs"] a = Abs(x)
    ["/net/layer.1/inner/Exp"] b = Exp(a)
    ["/net/layer.10/Abs"] c = Abs(b)
    ["/head/Neg[0]"] y = Neg(c)
}""")


def planned(model, *pins, **spec):
    with bundle(model, **{**GPU, "on_device": list(pins), "plan_only": True, **spec}) as out:
        return placement_in(out)


def on_cpu(placement):
    return "".join(node.outputs[0] for node in placement.nodes if node.device == "cpu")


def cpu(**selectors):
    return {"device": "cpu", **selectors}


@pytest.mark.parametrize(
    ("selectors", "want"),
    [
        ({"nodes": "/net/*"}, "abc"),
        ({"nodes": "*/Abs"}, "ac"),
        ({"nodes": "/head/Neg[0]"}, "y"),
        ({"op": "Abs"}, "ac"),
        ({"tensor": "b"}, "b"),
        ({"scope": "net.layer.1"}, "ab"),
        ({"scope": "net"}, "abc"),
        ({"scope": ""}, "abcy"),
        ({"scope": "net.layer.1", "op": "Abs"}, "a"),
    ],
)
def test_selectors(selectors, want):
    assert on_cpu(planned(LAYERS, cpu(**selectors))) == want


@pytest.mark.parametrize(
    ("selectors", "hint"),
    [
        ({"nodes": "/net/layer.1/Abz"}, "Did you mean '/net/layer.1/Abs'?"),
        ({"op": "exp"}, "Did you mean 'Exp'?"),
        ({"tensor": "x"}, "Choose from 'a', 'b', 'c', 'y'."),
        ({"scope": "net.layers.10"}, "Did you mean 'net.layer.10'?"),
        ({"scope": "inner"}, "'net.layer.1.inner'"),
        ({"scope": "head", "op": "Abs"}, "each of its selectors matches some"),
    ],
)
def test_a_pin_that_matches_nothing_is_an_error(selectors, hint):
    with pytest.raises(InvalidSpec, match=r"on_device\[1\] .* matches no node") as caught:
        planned(LAYERS, cpu(op="Neg"), cpu(**selectors))
    assert hint in caught.value.detail


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"devices": {"cpu": {"kind": "opencl"}}}, "name of the `target`"),
        ({"devices": {"a b": {"kind": "opencl"}}}, "no name for a device"),
        ({"devices": {"gpu": {"kind": "opengl"}}}, "Did you mean 'opencl'"),
        ({"devices": {"gpu": {}}}, 'needs a "kind"'),
        ({"devices": {"gpu": {"kind": "cuda"}}}, "arch: Field required"),
        ({"devices": {"gpu": {"kind": "cuda", "arch": "sm_9"}}}, "sm_90"),
        ({"devices": {"gpu": {"kind": "opencl", "indx": 1}}}, "Did you mean 'index'"),
        ({**GPU, "default_device": "gpu0"}, "Did you mean 'gpu'"),
        ({"on_device": [{"op": "Abs", "device": "gpu"}]}, "names no device"),
        ({"on_device": [{"device": "cpu"}]}, "needs at least one"),
        ({"on_device": [cpu(op="Abs", backend="dnnl")]}, "no backend 'dnnl'"),
        ({**GPU, "on_device": [{"op": "Abs", "device": "gpu", "backend": "native"}]}, "no backend 'native'"),
    ],
)
def test_a_bad_spec_is_refused(fields, message):
    with pytest.raises(InvalidSpec) as caught:
        spec_of(**fields)
    assert message in caught.value.detail


def test_the_default_device_is_the_first_listed_however_the_spec_is_stored():
    spec = spec_of(devices={"z": {"kind": "opencl"}, "a": {"kind": "opencl"}})
    stored = spec.model_dump(mode="json")
    stored["devices"] = dict(sorted(stored["devices"].items()))
    assert spec_of(**stored).default_device == "z" and spec_of().default_device == "cpu"


def test_a_kind_of_device_is_no_backend_of_the_cpu():
    with pytest.raises(InvalidSpec, match="kind of device"):
        planned(LAYERS, backends=["opencl"])


def test_two_pins_of_one_node_must_agree():
    with pytest.raises(PlacementConflict) as caught:
        planned(LAYERS, cpu(scope="net"), {"op": "Exp", "device": "gpu"})
    assert caught.value.data == {
        "node": "Exp '/net/layer.1/inner/Exp'",
        "pins": ["on_device[0] (scope 'net')", "on_device[1] (op 'Exp')"],
    }
    assert on_cpu(planned(LAYERS, cpu(scope="net.layer.1"), cpu(op="Exp", is_fixed=True))) == "abc"


def test_a_conflict_names_both_pins_and_the_node_between_them():
    model = parse("(float[4] x) => (float[4] y) { [A] a = Abs(x) [B] b = Neg(x) [Between] y = Add(a, b) }")
    with pytest.raises(PlacementConflict) as caught:
        planned(model, cpu(tensor="a", is_fixed=True), {"tensor": "b", "device": "gpu", "is_fixed": True})
    for part in ("Add 'Between'", "Abs 'A'", "Neg 'B'", "on_device[0] (tensor 'a')", "on_device[1] (tensor 'b')"):
        assert part in caught.value.detail


def test_the_helper_skips_inputs_and_constants_and_never_stacks_two():
    main = imported(parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4))).main
    values = [*main.inputs, *main.constants]
    assert on_device(main, [(value, Pin("gpu")) for value in values]).calls == main.calls
    once = on_device(main, [(main.outputs[0], Pin("gpu"))])
    twice = on_device(once, [(main.outputs[0], Pin("gpu", is_fixed=True)), (main.outputs[0], Pin("gpu"))])
    assert [[pin_of(call) for call in each.calls] for each in (main, once, twice)] == [
        [None],
        [Pin("gpu")],
        [Pin("gpu", is_fixed=True)],
    ]
    with pytest.raises(PlacementConflict):
        on_device(once, [(main.outputs[0], Pin("cpu"))])


def test_equal_nodes_are_shared_only_if_their_pins_are_equal():
    model = parse("(float[4] x) => (float[4] y) { a = Exp(x) b = Exp(x) c = Exp(x) y = Sum(a, b, c) }")
    nodes = planned(model, cpu(tensor="b"), cpu(tensor="c")).nodes
    assert [(node.fate, node.device) for node in nodes[:3]] == [("placed", "gpu"), ("placed", "cpu"), ("removed", None)]


GELU = parse(
    "(float[4] x) => (float[4] y) { a = Div(x, r) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half) }",
    **{name: np.float32(value) for name, value in {"r": 2**0.5, "one": 1, "half": 0.5}.items()},
)


def test_a_rewrite_keeps_the_pin_and_never_joins_nodes_that_are_pinned_differently():
    def is_rewritten(placement):
        return all("Gelu" in node.reason for node in placement.nodes)

    whole, part = planned(GELU, cpu(scope="")), planned(GELU, cpu(op="Erf"))
    assert (on_cpu(whole), is_rewritten(whole)) == ("abcdy", True)
    assert (on_cpu(part), is_rewritten(part)) == ("b", False)


def test_a_pin_on_a_node_without_work_holds_trivially():
    model = parse(
        """(float[N] x) => (float[N] y, int64[1] n) {
            folded = Neg(w) same = Identity(x) unused = Exp(x) n = Shape(x) y = Mul(same, folded) }""",
        w=normal(1),
    )
    pins = [{"tensor": name, "device": "gpu", "is_fixed": True} for name in ("folded", "same", "unused", "n")]
    placement = planned(model, *pins, default_device="cpu", dims={"N": {"min": 1, "max": 9}})
    assert [node.fate for node in placement.nodes] == ["folded", "removed", "removed", "placed", "placed"]
    assert ["holds trivially" in node.reason for node in placement.nodes] == [True] * 4 + [False]
    assert (on_cpu(placement), placement.copies) == ("ny", [])


def test_reading_only_the_shape_of_a_fixed_value_binds_nothing():
    model = parse("(float[N] x) => (float[N] a, float[N] y) { a = Abs(x) n = Shape(a) y = ConstantOfShape(n) }")
    placement = planned(model, cpu(tensor="a", is_fixed=True), dims={"N": {"min": 1, "max": 9}})
    assert on_cpu(placement) == "a"


IF = parse("""(float[4] x, bool flag) => (float[4] y) {
    a = Abs(x)
    [choice] b = If(flag) <then_branch = t () => (float[4] p) { p = Exp(a) },
                           else_branch = e () => (float[4] q) { q = Neg(a) }>
    y = Tanh(b)
}""")


def test_a_branch_on_data_stays_on_the_host_with_a_reason():
    placement = planned(IF)
    assert on_cpu(placement) == "bpq"
    assert "The default device 'gpu' does not take it: the host must read data" in placement.nodes[1].reason
    assert [(each.by, each.device, each.code) for each in placement.nodes[1].declined] == [
        ("opencl", "gpu", "data_dependent")
    ]


def test_a_pin_inside_a_subgraph_holds_for_the_node_around_it():
    assert on_cpu(planned(IF, cpu(op="Exp", is_fixed=True))) == "bpqy"
    with pytest.raises(PlacementConflict, match=r"If 'choice'.*op 'Exp'.*must read data"):
        planned(IF, {"op": "Exp", "device": "gpu"})


CHAIN = parse("(float[4] x) => (float[4] y) { a = Abs(x) b = Exp(a) y = Neg(b) }")


def test_a_pin_may_name_a_backend(backend):
    backend("lib", "Abs", "Exp")
    nodes = planned(CHAIN, cpu(op="Abs", backend="native"), cpu(op="Exp"), backends=["lib"]).nodes
    assert [node.backend for node in nodes] == ["native", "lib", "opencl"]
    assert [each.code for each in nodes[0].declined] == ["pinned", "pinned"]
    with pytest.raises(PlacementConflict, match="lib does not take Neg"):
        planned(CHAIN, cpu(op="Neg", backend="lib"), backends=["lib"])


@pytest.mark.parametrize("policy", ["priority", "cost"])
def test_a_pattern_is_declined_if_a_pin_keeps_a_part_away_and_forced_if_one_needs_it(backend, policy):
    backend("lib").pattern("pair", Op("Exp", Op("Abs", Value("x"))))
    spec = {"backends": ["lib"], "policy": policy}
    first = planned(CHAIN, cpu(op="Abs"), {"op": "Exp", "device": "gpu"}, **spec).nodes[0]
    assert (first.backend, first.declined[1].code) == ("native", "pinned")
    assert "its pattern pair includes Exp" in first.declined[1].reason
    assert [node.pattern for node in planned(CHAIN, cpu(op="Exp", backend="lib"), **spec).nodes[:2]] == ["pair"] * 2


def test_a_device_without_float64_leaves_it_to_the_host():
    model = parse("(float[4] x) => (double[4] y) { a = Abs(x) y = Cast<to = 11>(a) }")
    placement = planned(model, devices={"gpu": {"kind": "opencl", "float64": False}})
    assert (on_cpu(placement), placement.nodes[1].declined[0].code) == ("y", "dtype")


def test_a_tensor_goes_from_one_device_to_another_by_way_of_the_host():
    devices = {"gpu": {"kind": "opencl"}, "other": {"kind": "cuda", "arch": "sm_90"}}
    placement = planned(CHAIN, {"op": "Neg", "device": "other"}, devices=devices)
    assert [(each.tensor, each.source, each.to, each.bytes, each.boundary) for each in placement.copies] == [
        ("x", "cpu", "gpu", 16, True),
        ("b", "gpu", "cpu", 16, False),
        ("b", "cpu", "other", 16, False),
        ("y", "other", "cpu", 16, True),
    ]
    assert "not the default device" in placement.nodes[0].declined[-1].reason


def test_outputs_that_no_node_computes_are_copied_on_the_host():
    model = parse(
        "(float[4] x, float[4] z) => (float[4] a, float[4] b, float[4] c, float[4] d)"
        "{ a = Exp(x) b = Identity(a) c = Identity(z) d = Identity(w) }",
        w=normal(4),
    )
    assert not planned(model, cpu(op="Exp")).copies
    fixed = planned(model, {"op": "Exp", "device": "gpu", "is_fixed": True})
    assert [(each.tensor, each.to) for each in fixed.copies] == [("x", "gpu"), ("a", "cpu")]


def test_the_pin_of_an_if_that_is_decided_holds_for_its_branch():
    model = parse(
        """(float[4] x) => (float[4] y) {
            r = If(known) <
                then_branch = g1 () => (float[4] a) { a = Exp(x) }, else_branch = g2 () => (float[4] b) { b = Abs(x) }>
            y = Neg(r)
        }""",
        known=np.array(True),
    )
    placement = planned(model, cpu(tensor="r"))
    assert on_cpu(placement) == "a"
    assert "holds for the nodes inside it" in placement.nodes[0].reason
    assert on_cpu(planned(model, cpu(tensor="r", is_fixed=True))) == "ay"


def test_a_node_whose_sizes_the_host_reads_computes_on_the_device():
    model = parse(
        "(float[9, 4] x, int64[1] start, int64[1] end) => (float[n, 4] y) { a = Slice(x, start, end) y = Exp(a) }"
    )
    placement = planned(model, {"scope": "", "device": "gpu"})
    assert [node.device for node in placement.nodes] == ["gpu", "gpu"]
    assert [each.bytes for each in placement.copies] == [144, 144]


def test_cost_counts_the_launches_of_every_step_of_a_recurrence():
    model = parse(
        "(float[500, 1, 64] x) => (float[500, 1, 1, 64] y) { y = LSTM<hidden_size = 64>(x, w, r) }",
        w=normal(1, 256, 64),
        r=normal(1, 256, 64),
    )
    assert on_cpu(planned(model, policy="cost")) == "y"
