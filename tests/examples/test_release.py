"""The example pipeline, against a running service."""

import json
import os
import shutil
import subprocess
import tarfile

import pytest

from tensorkiln_client import check_bundle
from tests.app import models
from tests.app.harness import KILN, PATIENCE, ROOT, Server, environment, kiln
from tests.support.needs import emulator_for

EXAMPLE = ROOT / "examples/release"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture
def release(service, tmp_path):
    emulator_for("aarch64")
    models.dense(tmp_path / "my model.onnx", "batch")
    settings = environment(SERVER=service.url, PATH=f"{KILN.parent}:{os.environ['PATH']}")

    def run(*folders, spec=EXAMPLE / "spec.json"):
        command = [EXAMPLE / "release.sh", "my model.onnx", spec, *folders]
        return subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=PATIENCE)

    return run


def test_a_release_is_published_unless_work_has_fallen_back(release, tmp_path):
    releases = tmp_path / "all releases"
    first = release(releases / "1")
    assert first.returncode == 0, first.stderr
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=releases / "1", check=True)
    for target, arch in (("x86-64-v3", "x86_64"), ("aarch64", "aarch64")):
        with tarfile.open(releases / f"1/{target}.tar.gz") as tar:
            tar.extractall(tmp_path / target, filter="data")
        assert "libmodel.so" in check_bundle(tmp_path / target)
        assert json.loads((tmp_path / target / "manifest.json").read_bytes())["requires"]["arch"] == arch

    second = release(releases / "2", releases / "1")
    assert (second.returncode, second.stdout.count("0 nodes moved")) == (0, 2), second.stdout + second.stderr

    # Had the second target's last release run on a GPU, this one would be a step back.
    (tmp_path / "gpu.json").write_text(json.dumps({"devices": {"gpu": {"kind": "opencl"}}, "plan_only": True}))
    flags = "--spec", "gpu.json", "--target", "aarch64", "--dim", "batch=1..8", "--out", "plan"
    assert kiln("compile", "my model.onnx", *flags, cwd=tmp_path).returncode == 0
    shutil.copy(tmp_path / "plan/placement.json", releases / "2/aarch64.placement.json")
    third = release(releases / "3", releases / "2")
    assert (third.returncode, "3 nodes fell back" in third.stderr) == (3, True), third.stderr

    assert release(releases / "2").returncode == 2
    assert release(releases / "3", releases / "mistyped").returncode == 2
    assert sorted(path.name for path in releases.iterdir()) == ["1", "2"]


def test_a_missed_gate_publishes_nothing(release, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps({"dims": {"batch": 1}, "require": {"min_offload": 0.5}}))
    done = release("releases/1", spec="spec.json")
    assert (done.returncode, "require.min_offload" in done.stderr) == (3, True), done.stderr
    assert not any((tmp_path / "releases").iterdir())
