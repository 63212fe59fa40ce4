"""`kiln explain`, and the profile that `selftest` writes for it."""

import json
import re
import shutil
import socket
import subprocess

import numpy as np
import pytest

from compiler.bundle.load import load_model
from tests.app.harness import kiln
from tests.app.models import HOST
from tests.app.placements import answer, compiled, parsed, report_in, rewrite, run, written
from tests.support.backends import Priced, install

LAYERS = """
    [first] a = MatMul(x, x)    [small] b = Neg(a)    [second] c = MatMul(b, x)
    [third] d = MatMul(c, x)    [large] e = Softmax(d)    y = Neg(e)
"""
ODD_NAME = 'r"o\\ws é'


def ranged():
    model = parsed("[rectify] a = Relu(x) [soften] b = Softmax(a) [again] y = Relu(b)", "float[rows, 8] x")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = ODD_NAME
    return model


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("plan") / "out", parsed(LAYERS), fast="MatMul", idle="Conv")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    spec = {"dims": {ODD_NAME: {"min": 1, "max": 9, "typical": 5}}}
    return compiled(tmp_path_factory.mktemp("bundle") / "out", ranged(), False, spec, fast="Relu")


@pytest.fixture(scope="module")
def profile(bundle):
    path = bundle.with_name("profile.json")
    subprocess.run([bundle / "selftest", "--profile", path, "--threads", "2"], check=True, capture_output=True)
    return path


def refusal(*arguments):
    problem = answer("explain", *arguments, status=2)
    assert problem["code"] == "invalid_request"
    return problem["detail"]


def test_work_is_added_up_by_backend_region_and_reason(plan):
    found, report = answer("explain", plan), report_in(plan)
    backends = [(it["backend"], it["nodes"], it["regions"]) for it in found["backends"]]
    assert backends == [("fast", 3, 2), ("native", 3, 2), ("idle", 0, 0)]
    assert found["backends"][0]["share"] == report["summary"]["offload"] > 0
    assert sum(it["estimate_seconds"] for it in found["backends"]) == pytest.approx(
        report["summary"]["estimate_seconds"]
    )
    assert [(it["ops"], it["example"]) for it in found["regions"][:2]] == [
        ({"MatMul": 2}, "second"),
        ({"MatMul": 1}, "first"),
    ]
    assert [(it["by"], it["code"], it["op"], it["names"]) for it in found["fallbacks"]] == [
        ("fast", "op", "Softmax", ["large"]),
        ("idle", "op", "Softmax", ["large"]),
        ("fast", "op", "Neg", ["small", "node 5"]),
        ("idle", "op", "Neg", ["small", "node 5"]),
    ]


def test_the_screen_has_the_plans_and_the_reasons(plan):
    text = run("explain", plan)
    assert re.search(r"^Estimated for one thread .*s\. For other plans: native .*s\.$", text, re.M)
    assert re.search(r"^Softmax +1 +\S+% +fast +op +large\n +fast does not take Softmax$", text, re.M)
    assert "MEASURED" not in text
    assert run("explain", plan / "placement.json") == text


def test_the_tasks_of_the_kernels_bound_what_threads_can_gain(plan, tmp_path):
    model = parsed("a = MatMul(x, x)  y = Softmax(a)", "float[512, 512] x")
    report = report_in(out := compiled(tmp_path / "out", model, False))
    assert max(kernel["tasks"] for kernel in report["kernels"]) >= 16
    assert re.search(r"^More threads can give at most \d.\dx with 8, ", run("explain", out), re.M)

    like = report["kernels"][0]
    kernels = [("wide", 64, 2, 32.0), ("narrow", 12, 1, 12.0), ("serial", 1, 1, 0.5)]
    report["kernels"] = [like | dict(zip(["name", "tasks", "launches", "estimate_seconds"], each)) for each in kernels]
    (path := tmp_path / "placement.json").write_text(json.dumps(report))
    found = [tuple(each.values()) for each in answer("explain", path)["speed_ups"]]
    assert found == [(8, 76.5 / 10.5, "narrow"), (16, 76.5 / 5.5, "serial"), (64, 76.5 / 2.5, "narrow")]
    assert answer("explain", plan)["speed_ups"] == []


def test_a_large_model_with_unruly_names_fits_one_screen(tmp_path):
    ops = ["Neg", "Abs", "Exp", "Sin", "Cos", "Tanh", "Erf", "Floor", "Ceil", "Sign", "Sqrt", "Log"] * 4
    body = " ".join(f"a{n} = Relu(b{n}) b{n + 1} = {op}(a{n})" for n, op in enumerate(ops))
    model = parsed(f"b0 = Softmax(x) {body} y = Relu(b{len(ops)})")
    for number, node in enumerate(model.graph.node):
        node.name = f"{'/deep' * 40}/\x1b[2J\n{number}"
    out = compiled(tmp_path / "out", model, fast="Relu")

    screen, everything = run("explain", out), run("explain", out, "--all")
    assert len(screen.splitlines()) in (39, 40) and max(map(len, screen.splitlines())) == 120
    assert "\x1b" not in screen + everything and "/deep" * 40 + r"/\x1b[2J\n0" in everything
    for row, count in ((r"^\d+ +(fast|native) ", 98), (r"^ +fast does not take", 13)):
        shown = len(re.findall(row, screen, re.M))
        assert shown > 3 and f"... and {count - shown} more, with " in screen
        assert len(re.findall(row, everything, re.M)) == count


def test_a_long_reason_is_wrapped_and_then_cut(plan, tmp_path):
    report = report_in(plan)
    report["nodes"][4]["declined"][0]["reason"] = "word " * 100
    screen = run("explain", written(tmp_path / "long.json", report))
    assert re.search(r"^Softmax .*\n( +word){23}\n( +word){22}\.\.\.\nSoftmax ", screen, re.M)


def test_nodes_are_found_by_name_or_output(plan, bundle):
    assert answer("explain", plan, "--node", "s*")["nodes"] == report_in(plan)["nodes"][1:3]
    text = run("explain", plan, "--node", "y")
    assert "Neg (node 5)" in text and "on native, in region 3" in text
    assert "fast (op): fast does not take Neg" in text and "idle (op): idle does not take Neg" in text
    assert report_in(bundle)["nodes"][1]["kernels"][0] in run("explain", bundle, "--node", "soften")
    assert "Did you mean 'second'?" in refusal(plan, "--node", "secnod")


def test_selftest_writes_what_the_python_model_gives(bundle, profile):
    with load_model(bundle) as model:
        python = model.profile({"x": np.ones((5, 8), np.float32)}, runs=2)
    taken = json.loads(profile.read_text())
    assert [it | {"seconds": 0} for it in taken["kernels"]] == [it | {"seconds": 0} for it in python["kernels"]]
    assert (taken["case"], taken["threads"]) == (f"typical, {ODD_NAME} = 5", 2)
    assert "does not say" in run("explain", bundle, "--profile", written(bundle.with_name("python.json"), python))


@pytest.mark.parametrize(
    ("flags", "words"), [(["--profile"], "usage"), (["--profil", "p"], "usage"), (["--profile", "."], "be written")]
)
def test_selftest_refuses_bad_flags(bundle, tmp_path, flags, words):
    done = subprocess.run([bundle / "selftest", *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and words in done.stderr


def test_measured_times_stand_beside_the_estimates(bundle, profile, tmp_path):
    taken = json.loads(profile.read_text())
    taken["kernels"] = [it | {"seconds": seconds} for it, seconds in zip(taken["kernels"], (1, 2, 4), strict=True)]
    flags = ["--profile", written(tmp_path / "set.json", taken)]
    found = answer("explain", bundle, *flags)
    assert [(it["id"], it["measured_seconds"]) for it in found["regions"]] == [(2, 4), (1, 2), (0, 1)]
    assert {it["backend"]: it["measured_seconds"] for it in found["backends"]} == {"fast": 5, "native": 2}
    relu, each = found["kernels"][0], report_in(bundle)["kernels"][0]["estimate_seconds"]
    assert (relu["launches"], relu["measured_seconds"], relu["estimate_seconds"]) == (2, 5, 2 * each)
    text = run("explain", bundle, *flags)
    assert "Measured: 7 s" in text and "with 2 threads" in text and re.search(r"^k0_relu .* 5 s$", text, re.M)


@pytest.mark.parametrize(("flags", "threads"), [([], 1), (["--threads", 3], 3)])
def test_time_runs_the_selftest(bundle, monkeypatch, flags, threads):
    monkeypatch.chdir(bundle)
    measured = answer("explain", ".", "--time", *flags)["measured"]
    assert (measured["threads"], measured["case"]) == (threads, f"typical, {ODD_NAME} = 5")


def test_a_profile_of_another_compile_is_refused(bundle, plan, profile, tmp_path):
    resized = compiled(tmp_path / "resized", ranged(), False, {"dims": {ODD_NAME: 3}}, fast="Relu")
    assert "another placement.json" in refusal(resized, "--profile", profile)
    renamed = json.loads(profile.read_text().replace("k1_", "k9_"))
    assert "the kernel 'k1_" in refusal(bundle, "--profile", written(tmp_path / "renamed.json", renamed))
    assert "is a plan" in refusal(plan, "--profile", profile)
    assert "damaged" in refusal(bundle, "--profile", bundle / "manifest.json")


def test_what_cannot_be_timed_says_why(bundle, plan, tmp_path):
    assert "no library" in refusal(plan, "--time")
    copy = shutil.copytree(bundle, tmp_path / "copy")
    rewrite(copy, "selftest.bin", lambda recording: recording[:-4] + np.float32(99).tobytes())
    assert answer("explain", copy, "--time", status=3)["code"] == "verification_failed"
    rewrite(copy, "weights.bin", lambda weights: weights[:-1])
    assert "weights.bin' is truncated" in refusal(copy, "--time")
    (copy / "selftest").chmod(0o644)
    assert "Permission denied" in refusal(copy, "--time")
    written(copy / "manifest.json", {"requires": {"arch": "riscv64"}})
    assert "is for riscv64" in refusal(copy, "--time")


def test_bad_arguments_exit_with_2(plan, tmp_path):
    assert "placement.json' cannot be read" in refusal(tmp_path)
    assert "has format 2" in refusal(written(tmp_path / "newer.json", {"format": 2}))
    assert "nodes.0.index" in refusal(written(tmp_path / "wrong.json", report_in(plan) | {"nodes": [{}]}))
    (tmp_path / "placement.json").write_bytes((plan / "placement.json").read_bytes()[:100])
    assert "damaged" in refusal(tmp_path)
    assert "--threads" in refusal(plan, "--threads", 2)
    assert "only one" in refusal(plan, "--time", "--node", "x")


def test_only_a_job_needs_the_service():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = ["--server", "http://{}:{}".format(*deaf.getsockname())]
        assert answer("explain", "0123456789abcdef", *server, status=4)["code"] == "unavailable"
        assert "no folder or file 'bundel'" in refusal("bundel", *server)


def test_a_job_is_explained_even_if_it_failed(server, dense):
    gated = server.wait(server.submit(dense, spec={"target": "x86-64-v2", "require": {"min_offload": 1}}))
    done = kiln("explain", gated["id"], "--server", server.url)
    assert (gated["status"], done.returncode) == ("failed", 0) and "3 nodes placed in 1 region" in done.stdout
    assert "--profile" in refusal(gated["id"], "--server", server.url, "--time")
    assert "invalid_model" in refusal(server.wait(server.submit())["id"], "--server", server.url)
    assert "0123456789abcdef" in refusal("0123456789abcdef", "--server", server.url)


def test_a_job_takes_the_profile_of_its_bundle(server, dense, tmp_path):
    job = server.wait(server.submit(dense, target=json.dumps(HOST)))
    subprocess.run([server.download(job, tmp_path) / "selftest", "--profile", tmp_path / "p.json"], check=True)
    assert "a thread for each CPU" in run(
        "explain", job["id"], "--server", server.url, "--profile", tmp_path / "p.json"
    )


def test_compile_gives_the_shares_if_a_backend_was_asked_for(dense, tmp_path, monkeypatch):
    install(monkeypatch, Priced("fast"), "MatMul")
    monkeypatch.setattr("signal.signal", lambda number, handler: None)

    def summary(*backends):
        spec = written(tmp_path / "spec.json", {"backends": backends, "plan_only": True})
        return run("compile", dense, "--spec", spec, "--out", tmp_path / "out")

    assert "FLOPs" not in summary()
    text, offload = summary("fast"), report_in(tmp_path / "out")["summary"]["offload"]
    assert f"{offload:.1%} on fast, {1 - offload:.1%} on native" in text


def test_devices_and_their_copies_are_shown(tmp_path):
    devices = {"gpu": {"kind": "opencl"}, "spare": {"kind": "opencl", "index": 1}}
    spec = {"devices": devices, "on_device": [{"nodes": "small", "device": "cpu"}]}
    plan = compiled(tmp_path / "out", parsed(LAYERS), spec=spec)
    found, text = answer("explain", plan), run("explain", plan)
    assert [(it["device"], it["nodes"]) for it in found["backends"]] == [("gpu", 5), ("cpu", 1), ("spare", 0)]
    assert [(it["device"], it["code"]) for it in found["fallbacks"]] == [("gpu", "pinned"), ("spare", "pinned")]
    assert found["copies"] == report_in(plan)["copies"]
    rows = [line.split() for line in text.partition("COPY OF")[2].splitlines()[1:4]]
    assert rows == [
        ["a", "gpu", "cpu", "256", "no"],
        ["b", "cpu", "gpu", "256", "no"],
        ["x", "cpu", "gpu", "256", "yes"],
    ]
