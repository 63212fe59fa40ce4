"""The view of a compile, in Chromium, as `kiln explain --html` writes it."""

import hashlib
import json
import random
import shutil
from itertools import pairwise

import onnx
import pytest
from playwright.sync_api import expect

from compiler.target.presets import PRESETS
from tests.app.placements import compiled, parsed, report_in, run, written
from tests.web.looking import HOSTILE, box, card, column, details, edges, graph
from tests.web.using import press

X, Y = "input x: float32[8, 8]", "output y: float32[8, 8]"

LAYERS = """
    ["/a/first"] a = Relu(x)  ["/a/second"] b = Exp(a)
    ["/b/first"] c = MatMul(b, b)  ["/b/second"] d = Softmax(c)
    ["/c/join"] y = Add(d, a)
"""


@pytest.fixture
def show(page, tmp_path):
    def show(source, *flags):
        assert run("explain", source, "--html", tmp_path / "view.html", *flags) == ""
        page.goto((tmp_path / "view.html").as_uri())
        expect(graph(page)).to_be_visible()

    return show


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    model = parsed(LAYERS)
    model.graph.node[-1].name = HOSTILE
    return compiled(tmp_path_factory.mktemp("report") / "<b>bundle", model, plan_only=False, fast="MatMul")


def test_a_node_shows_its_reason_refusals_and_code_and_its_name_stays_text(page, show, bundle):
    show(bundle)
    expect(page.get_by_role("heading", level=1)).to_have_text("<b>bundle")
    expect(card(page, "Verification")).to_contain_text("3 of 3 cases passed.")
    expect(box(page, "/b/first")).to_contain_text("fast")

    box(page, HOSTILE).click()
    node = report_in(bundle)["nodes"][-1]
    for text in (HOSTILE, node["reason"], node["declined"][0]["reason"]):
        expect(details(page)).to_contain_text(text)
    code = details(page).locator("pre").inner_text()
    assert f"const char *{node['kernels'][0]}(" in code
    assert code.count("First used for") == 1
    assert page.locator("img, h1 b").count() == 0


def test_a_bundle_names_its_model_and_target_and_lone_reports_say_that_they_cannot(page, show, bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    written(copy / "manifest.json", manifest | {"name": "encoder", "target": PRESETS["graviton4"].describe()})
    show(copy)
    digest = hashlib.sha256(bundle.with_suffix(".onnx").read_bytes()).hexdigest()
    expect(page.locator("main > dl dd")).to_have_text([f"encoder SHA-256 {digest}", "graviton4"])

    (copy / "manifest.json").unlink()
    show(copy)
    expect(page.get_by_role("main")).to_contain_text("may be from a plan or from a compile that failed")
    written(copy / "verification.json", json.loads((copy / "verification.json").read_text()) | {"status": "failed"})
    show(copy)
    expect(page.locator(".title .badge")).to_have_attribute("data-status", "failed")


def test_a_compile_without_a_bundle_names_its_model_target_and_ending(page, show, dense, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    model, out = shutil.copy(dense, tmp_path / "my <net>.onnx"), tmp_path / "out"

    def compile(status, **spec):
        run("compile", model, "--spec", written(tmp_path / "spec.json", spec), "--out", out, status=status)
        show(out)

    named = [f"my <net>.onnx SHA-256 {hashlib.sha256(dense.read_bytes()).hexdigest()}", "graviton4"]
    compile(3, target="graviton4", require={"min_offload": 1})
    expect(page.locator("main > dl dd")).to_have_text(named)
    expect(page.locator(".title .badge")).to_have_attribute("data-status", "failed")
    expect(page.get_by_role("alert")).to_contain_text("require.min_offload")

    compile(0, target="graviton4", plan_only=True)
    expect(page.locator("main > dl dd")).to_have_text([*named, "only a plan, with no library"])
    expect(page.get_by_role("alert")).to_have_count(0)

    compile(0, target="host")
    assert not (out / "kiln-outcome.json").exists()


def test_a_device_that_was_a_cpu_is_called_one(page, show, bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    devices = [{"name": name, "kind": "opencl", "ran_on": "a chip", "type": name[:3]} for name in ("gpu0", "cpu1")]
    written(copy / "verification.json", json.loads((copy / "verification.json").read_text()) | {"devices": devices})
    timings = [{"name": it["name"], "region": 0, "launches": 1, "seconds": 1} for it in report_in(copy)["kernels"]]
    times = {"runs": 1, "kernels": timings, "devices": ["a chip"], "device_types": ["cpu"]}
    show(copy, "--profile", written(tmp_path / "times.json", times))
    expect(card(page, "Verification")).to_contain_text("gpu0a GPUa chipcpu1a CPU, not a GPUa chip")
    expect(card(page, "Placement").locator(".notice")).to_contain_text("The device cpu1 was a CPU")
    expect(card(page, "Kernels")).to_contain_text("A device was a CPU when it was measured")


def test_a_quantised_node_shows_its_precision_and_the_reason(page, show, bundle, tmp_path):
    report = report_in(bundle)
    fields = {"precision": "float32", "precision_code": "accuracy", "precision_reason": "It is kept <wider>."}
    report["nodes"] = [it | fields for it in report["nodes"]]
    show(written(tmp_path / "quantised.json", report))
    box(page, "/a/first").click()
    expect(details(page)).to_contain_text("Precision: float32It is kept <wider>.")


def test_every_refusal_can_be_shown_and_brought_back(page, show, bundle, tmp_path):
    report = report_in(bundle)
    node = report["nodes"][-1]
    node["declined"] = [node["declined"][0] | {"reason": f"Reason {number}."} for number in range(12)]
    report["nodes"] = [it if it is node else it | {"declined": []} for it in report["nodes"]]
    show(written(tmp_path / "refused.json", report))
    refusals = details(page).locator(".refusal")
    expect(refusals).to_have_count(8)
    press(page, "Show 4 more")
    expect(refusals).to_have_count(12)

    box(page, "/a/first").click()
    expect(refusals).to_have_count(0)
    press(page, "← Overview and refusals")
    expect(refusals).to_have_count(8)


def test_search_finds_the_nodes_of_a_backend(page, show, bundle):
    show(bundle)
    page.get_by_role("searchbox").fill("fast")
    expect(details(page).get_by_role("listitem")).to_have_text(["/b/first MatMul"])


def test_kernels_are_ranked_by_their_estimates_and_sort_by_any_column(page, show, bundle):
    show(bundle)
    table, kernels = card(page, "Kernels"), report_in(bundle)["kernels"]

    def ranked(figure, reverse):
        return [it["name"] for it in sorted(kernels, key=lambda it: it[figure] * it["launches"], reverse=reverse)]

    assert column(table, 1) == ranked("estimate_seconds", True) != ranked("flops", True)
    expect(table.locator("[aria-sort=descending]")).to_have_text("Estimated time")
    for reverse in (True, False):
        press(page, "FLOPs")
        assert column(table, 1) == ranked("flops", reverse)
    for kernel in kernels:
        press(page, kernel["name"])
        expect(details(page).locator("pre")).to_contain_text(f"{kernel['name']}(")


def test_measured_times_rank_the_kernels(page, show, bundle, tmp_path):
    names = [kernel["name"] for kernel in report_in(bundle)["kernels"]]
    timings = [{"name": name, "region": 0, "launches": 1, "seconds": n + 1} for n, name in enumerate(names)]
    show(bundle, "--profile", written(tmp_path / "times.json", {"runs": 1, "kernels": timings}))
    assert column(card(page, "Kernels"), 1) == names[::-1]
    assert column(card(page, "Kernels"), 8)[-1] == "1 s"


def test_the_graph_works_by_keyboard(page, show, bundle):
    show(bundle)
    page.get_by_role("button", name="Close all").press("Enter")
    page.get_by_role("button", name="Zoom in").press("Tab")
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(details(page).locator(".name")).to_have_text("/b/first")
    for key in ("ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    expect(graph(page).locator(":focus")).to_have_attribute("aria-expanded", "false")
    expect(box(page, "/b/first")).to_have_count(0)

    page.get_by_role("searchbox").fill("softmax")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(box(page, "/b/second")).to_be_focused()


def test_dark_mode_follows_the_system(page, show, bundle):
    show(bundle)
    for scheme, is_dark in {"light": False, "dark": True}.items():
        page.emulate_media(color_scheme=scheme)
        colours = page.locator("html").evaluate("e => ['color', 'backgroundColor'].map(it => getComputedStyle(e)[it])")
        text, background = (int(colour.split(",")[1]) for colour in colours)
        assert (background < 64 < 192 < text) if is_dark else (text < 64 < 192 < background)


def test_copies_stand_on_the_edges_between_devices(page, show, tmp_path):
    spec = {"devices": {"gpu": {"kind": "opencl"}}, "on_device": [{"scope": "b", "device": "cpu"}]}
    show(compiled(tmp_path / "plan", parsed(LAYERS), spec=spec))
    way = [X, "x", "/a/first", "/a/second", "b", "/b/first", "/b/second", "d", "/c/join", "y", Y]
    assert edges(page) == {*pairwise(way), ("/a/first", "/c/join")}
    assert [text.split("\n")[0] for text in box(page, "copy").all_inner_texts()] == [
        *["copy cpu → gpu", "copy gpu → cpu"] * 2
    ]
    expect(box(page, "/c/join")).to_contain_text("gpu:opencl")
    press(page, "Close all")
    assert ("a", "/c/join") in edges(page)


def test_folded_nodes_are_hidden_and_subgraphs_are_scopes(page, show, tmp_path):
    body = """
        [zero] z = Constant<value = float {0}>()  [same] s = Identity(x)  [top] t = ReduceMax<keepdims = 0>(s)
        [test] c = Greater(t, z)  [idle] i = Abs(x)
        [choice] y = If(c) <then_branch = g () => (float[8, 8] r) { [up] r = Exp(s) },
                            else_branch = g () => (float[8, 8] r) { [down] q = Neg(x)  [cut] r = Relu(q) }>
    """
    show(compiled(tmp_path / "plan", parsed(body)))
    ways = [[X, "same", "top", "test", "choice", Y], ["same", "up", "choice"], [X, "down", "cut", "choice"]]
    expected = {edge for way in ways for edge in pairwise(way)}
    assert edges(page) == expected
    expect(box(page, "else_branch of If 5")).to_be_visible()
    page.get_by_label("Folded nodes").check()
    assert edges(page) == expected | {("zero", "test"), (X, "idle")}


@pytest.mark.parametrize("scopes", ["none", "tangled"])
def test_a_model_of_2000_nodes_opens_in_few_boxes_and_unfolds_to_its_edges(page, show, bundle, tmp_path, scopes):
    rng, report = random.Random(0), report_in(bundle)
    scope = {"none": "", "tangled": "model.block.{block}.{part}"}[scopes]
    names = ["x", *(f"n{n}" for n in range(1999)), "y"]
    reads = [[names[n], names[max(n - rng.randrange(6), 0)]] for n in range(2000)]
    nodes = [
        report["nodes"][0]
        | {"index": n, "name": name, "inputs": reads[n], "outputs": [name]}
        | {"scope": scope.format(block=n // 50, part="abc"[(n // 7 + (rng.random() < 0.1)) % 3])}
        for n, name in enumerate(names[1:])
    ]
    rng.shuffle(nodes)
    show(written(tmp_path / "large.json", report | {"nodes": nodes}))
    assert 4 <= graph(page).locator(".box").count() <= 24

    press(page, "Open all")
    expected = {(X if name == "x" else name, node["name"]) for node in nodes for name in node["inputs"]}
    assert edges(page) == expected | {("y", Y)}


def test_a_model_with_no_work_opens(page, show, tmp_path):
    model = parsed("y = Identity(x)")
    model.graph.output[0].CopyFrom(model.graph.input[0])
    del model.graph.node[:]
    onnx.checker.check_model(model)
    show(compiled(tmp_path / "plan", model))
    assert edges(page) == {(X, X.replace("input", "output"))}


def test_what_cannot_be_written_is_refused(bundle, tmp_path):
    run("explain", bundle, "--html", tmp_path / "view.html", "--json", status=2)
    run("explain", bundle, "--html", tmp_path / "absent/view.html", status=2)
    assert list(tmp_path.iterdir()) == []
