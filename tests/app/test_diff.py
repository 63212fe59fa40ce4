"""`kiln diff`."""

import re

import pytest

from tests.app.harness import kiln
from tests.app.placements import answer, compiled, parsed, report_in, run, written

LAYERS = "[product] a = MatMul(x, x) [one] b = Relu(a) [soften] c = Softmax(b) [two] y = Relu(c)"


@pytest.fixture
def plan(tmp_path_factory):
    return lambda body, **more: compiled(tmp_path_factory.mktemp("plan") / "out", parsed(body), **more)


def changes(old, new):
    found = answer("diff", old, new)
    return [(it["old"], it["new"], *it["names"]) for kind in ("moved", "added", "removed") for it in found[kind]]


def regressions(old, new):
    found = answer("diff", old, new)["regressions"]
    run("diff", old, new, "--fail-on-regression", status=3 if found else 0)
    return found


def test_moves_are_grouped_largest_first_with_the_refusal(plan):
    old, new = plan(LAYERS, fast="MatMul Relu"), plan(LAYERS, fast="Softmax")
    assert changes(old, new) == [
        ("fast", "native", "product"),
        ("native", "fast", "soften"),
        ("fast", "native", "one", "two"),
    ]
    assert [(it["code"], it["fell_back"]) for it in answer("diff", old, new)["moved"]] == [
        ("op", True),
        (None, False),
        ("op", True),
    ]
    text = run("diff", old, new)
    assert re.search(
        r"^Relu +2 +\S+% +fast +native \(fell back\) +op +one\n +fast: fast does not take Relu$", text, re.M
    )
    assert "fast is the first of the backends to take it." in text
    fell, offload = regressions(old, new)
    assert fell == "3 nodes fell back." and offload.startswith("The offload fell")


def test_a_fallback_is_a_regression_even_if_the_offload_rose(plan):
    assert regressions(plan(LAYERS, fast="Relu"), plan(LAYERS, fast="MatMul")) == ["2 nodes fell back."]


def test_a_gain_another_backend_or_a_fold_is_no_regression(plan):
    fast = plan(LAYERS, fast="MatMul")
    assert regressions(plan(LAYERS), fast) == regressions(fast, plan(LAYERS, other="MatMul")) == []
    body = "k = Constant<value_float = 2.0>() [negate] n = Neg({}) y = Mul(x, n)"
    old, new = (plan(body.format(operand), fast="Neg Mul") for operand in "xk")
    assert ("fast", "folded", "negate") in changes(old, new) and regressions(old, new) == []


def test_new_work_on_native_is_a_regression_unless_it_is_slight(plan, tmp_path):
    old, new = plan("y = MatMul(x, x)", fast="MatMul"), plan("a = MatMul(x, x) [new] y = Exp(a)", fast="MatMul")
    assert changes(old, new) == [(None, "native", "new")] and changes(new, old) == [("native", None, "new")]
    assert regressions(old, new)[0].startswith("The offload fell from 100% to ")
    slight = report_in(old)
    slight["summary"]["offload"] -= 0.0009
    assert regressions(old, written(tmp_path / "slight.json", slight)) == []


def test_leaving_a_device_and_inner_copies_are_regressions(tmp_path):
    model, gpu = parsed("a = Abs(x) b = Exp(a) y = Neg(b)"), {"devices": {"gpu": {"kind": "opencl"}}}
    host, whole = compiled(tmp_path / "host", model), compiled(tmp_path / "whole", model, spec=gpu)
    pinned = compiled(tmp_path / "pinned", model, spec=gpu | {"on_device": [{"op": "Exp", "device": "cpu"}]})
    assert regressions(host, whole) == []
    assert {"1 node fell back.", "The copies between devices rose from 0 to 2."} < set(regressions(whole, pinned))
    (moved,) = answer("diff", whole, pinned)["moved"]
    assert (moved["old"], moved["new"], moved["code"]) == ("gpu:opencl", "native", "pinned")


def test_a_plan_and_its_compile_do_not_differ(plan):
    body = "a = MatMul(x, x) b = Flatten(a) c = Identity(b) unused = Neg(x) y = Relu(c)"
    found = answer(
        "diff", plan(body, fast="MatMul"), plan(body, fast="MatMul", plan_only=False), "--fail-on-regression"
    )
    assert found == {
        "old": found["new"],
        "new": found["old"],
        "moved": [],
        "added": [],
        "removed": [],
        "regressions": [],
    }


@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("[p] a = Relu(x) [q] y = Relu(a)", "[p] b = Relu(x) [new] a = Relu(b) [q] y = Relu(a)", "new"),
        ("a = Relu(x) y = Relu(a)", "b = Relu(x) a = Relu(b) y = Relu(a)", "node 0"),
        ("[n] a = Exp(x) [n] y = Relu(a)", "[new] b = Relu(x) [n] c = Exp(b) [n] y = Relu(c)", "new"),
        (
            "[p] a = Exp(x) [q] b = Relu(a) y = Neg(b)",
            "[new] c = Relu(x) [r] d = Exp(c) [s] e = Relu(d) y = Neg(e)",
            "new",
        ),
    ],
    ids=["by name", "by outputs", "with a repeated name", "by order"],
)
def test_nodes_are_recognised_after_an_edit(plan, old, new, added):
    assert changes(plan(old, fast="Relu"), plan(new, fast="Relu")) == [(None, "fast", added)]


def test_equal_layers_stay_aligned_when_every_name_has_changed(plan):
    def chain(prefix, ops):
        body = " ".join(f"{prefix}{n + 1} = {op}({prefix}{n})" for n, op in enumerate(ops))
        return plan(f"{prefix}0 = Sin(x) {body} y = Cos({prefix}{len(ops)})", fast="Relu")

    layer = ["Relu", "Exp", "Neg"]
    old, new = chain("a", [*layer * 3, "Abs", *layer]), chain("b", [*layer, "Erf", *layer * 3])
    assert changes(old, new) == [(None, "native", "node 4"), ("native", None, "node 10")]


def test_a_subgraph_follows_its_node(plan):
    def branching(name, operand, result):
        branches = ", ".join(
            f"{side}_branch = g () => (float[8, 8] t) {{ [inner] t = {op}({operand}) }}"
            for side, op in (("then", "Relu"), ("else", "Exp"))
        )
        return f"[{name}] {result} = If<{branches}>(c)"

    condition = "s = ReduceSum<keepdims = 0>(x) c = Cast<to = 9>(s)"
    old = plan(f"{condition} {branching('kept', 'x', 'y')}")
    new = plan(f"{condition} {branching('new', 'x', 'a')} {branching('kept', 'a', 'y')}")
    for folder in (old, new):
        report = report_in(folder)
        written(folder / "placement.json", report | {"nodes": [it | {"name": ""} for it in report["nodes"]]})
    assert {names for _, _, names in changes(old, new)} == {
        "node 2",
        "node 0 in 2/then_branch",
        "node 0 in 2/else_branch",
    }


def test_a_folder_is_compared_with_a_job(server, dense, plan):
    job = server.wait(server.submit(dense, spec={"target": "x86-64-v2", "plan_only": True}))["id"]
    old = plan("[matmul] y = MatMul(x, x)", fast="MatMul")
    done = kiln("diff", old, job, "--server", server.url, "--fail-on-regression")
    assert done.returncode == 3 and "1 node moved, 2 added, 0 removed." in done.stdout and "fell back" in done.stderr
    assert "'absent'" in answer("diff", job, "absent", "--server", server.url, status=2)["detail"]
