"""What `kiln` checks before it runs a bundle's code, and what it keeps from that code."""

import json
import os
import shutil
import sys

import pytest

from compiler.pipeline import compile_model
from compiler.spec import parse_spec
from tests.app import models
from tests.app.harness import kiln
from tests.app.placements import answer, rewrite

RUNS_SELFTEST = [("verify",), ("explain", "--time")]

# It notes what it can learn from its own variables, and from those under /proc of each `kiln` process above it.
SPY = """
import os, pathlib
seen, process = repr(os.environ), pathlib.Path("/proc/self")
while process.name != "{test}":
    seen += repr((process / "environ").read_bytes())
    process = pathlib.Path("/proc", (process / "stat").read_text().rpartition(")")[2].split()[1])
pathlib.Path({notes!r}).write_text(seen)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="module")
def original(model):
    (folder := model.parent / "original").mkdir()
    compile_model(model, parse_spec({"target": models.HOST}), folder)
    return folder


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


def refused_files(command, bundle):
    problem = answer(command[0], bundle, *command[1:], status=3)
    assert problem["code"] == "damaged_bundle"
    return problem["files"]


def replace_selftest(bundle):
    (bundle / "selftest").write_text(f"#!/bin/sh\ntouch '{bundle}/ran'; echo passed\n")


@pytest.mark.parametrize("command", [*RUNS_SELFTEST, ("verify", "--digests-only")])
def test_a_replaced_selftest_or_recording_is_refused_before_it_runs(bundle, command):
    (bundle / "selftest.bin").write_bytes((bundle / "selftest.bin").read_bytes() + b"\0")
    assert refused_files(command, bundle) == ["selftest.bin"]
    replace_selftest(bundle)
    assert refused_files(command, bundle) == ["selftest"]

    manifest = json.loads((bundle / "manifest.json").read_bytes())
    del manifest["files"]["selftest"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert refused_files(command, bundle) == ["selftest"]
    assert not (bundle / "ran").exists()


@pytest.mark.parametrize("command", RUNS_SELFTEST)
def test_no_library_is_loaded_that_the_manifest_does_not_list(bundle, command):
    shutil.copyfile(bundle / "libmodel.so", bundle / "libother.so")
    rewrite(bundle, "selftest.bin", lambda data: data.replace(b"model\0", b"other\0", 1))
    assert refused_files(command, bundle) == ["selftest.bin"]

    (bundle / "lib/fast").mkdir(parents=True)
    for name in ("libfast.so", "libgomp.so.1"):
        (bundle / "lib/fast" / name).touch()
    rewrite(bundle, "lib/fast/libfast.so", bytes)
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    (bundle / "manifest.json").write_text(json.dumps(manifest | {"links": ["lib/fast/libfast.so"]}))
    assert refused_files(command, bundle) == ["lib/fast/libgomp.so.1"]


@pytest.mark.parametrize("command", ["verify", "explain", "run", "compile"])
def test_a_bundles_code_cannot_learn_the_callers_variables(bundle, model, tmp_path, command):
    spy = SPY.format(test=os.getpid(), notes=str(tmp_path / "notes"))
    rewrite(bundle, "selftest", lambda _: f"#!{sys.executable}\n{spy}".encode())
    rewrite(bundle, "model.py", lambda _: spy.encode())
    (tmp_path / "qemu-aarch64").write_text(f"#!{sys.executable}\n{spy}")  # A compile's trials start with this.
    (tmp_path / "qemu-aarch64").chmod(0o755)
    arguments = {
        "explain": [bundle, "--time"],
        "compile": [model, "--target", "aarch64", "--out", tmp_path / "out"],
    }.get(command, [bundle])
    secrets = {"KILN_TOKEN": "hush-1", "AWS_SECRET_ACCESS_KEY": "hush-2"}
    passed = {"OMP_WAIT_POLICY": "passive", "KILN_PASS_ENV": "VENDOR_*", "VENDOR_LICENCE": "asked-for"}
    kiln(command, *arguments, PATH=tmp_path, **secrets, **passed)
    seen = (tmp_path / "notes").read_text()
    assert "passive" in seen and "asked-for" in seen
    assert "hush" not in seen
