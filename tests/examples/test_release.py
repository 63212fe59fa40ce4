"""The example pipeline, against a running service."""

import json
import os
import shutil
import subprocess
import tarfile
from functools import partial

import numpy as np
import pytest

from tensorkiln_client import Client, check_bundle
from tests.app import models
from tests.app.harness import KILN, PATIENCE, ROOT, Server, environment, kiln
from tests.support.needs import emulator_for

EXAMPLE = ROOT / "examples/release"
REPORTS = "benchmark", "accuracy"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture
def release(service, tmp_path):
    emulator_for("aarch64")
    models.dense(tmp_path / "my model.onnx", "batch")
    settings = environment(SERVER=service.url, PATH=f"{KILN.parent}:{os.environ['PATH']}")

    def run(*folders, spec=EXAMPLE / "spec.json", **more):
        command = [EXAMPLE / "release.sh", "my model.onnx", spec, *folders]
        return subprocess.run(
            command, cwd=tmp_path, env=settings | more, capture_output=True, text=True, timeout=PATIENCE
        )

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


def test_the_gates_on_latency_and_similarity_hold_and_a_slower_release_is_refused(release, service, tmp_path):
    spec = {
        "dims": {"batch": 4},
        "measure": {"threads": 1},
        "require": {"max_latency_ms": 1e6, "min_similarity": 0.999},
    }
    (tmp_path / "spec.x86-64-v2.json").write_text(json.dumps(spec))
    (tmp_path / "spec.json").write_text("Each target has a spec of its own, so this one is not read.")
    np.savez(tmp_path / "my samples.npz", **models.rows_of(4))
    again = partial(release, spec="spec.json", TARGETS="x86-64-v2", SAMPLES="my samples.npz")
    first = again("1")
    assert first.returncode == 0, first.stderr
    benchmark, accuracy = (json.loads((tmp_path / f"1/x86-64-v2.{it}.json").read_text()) for it in REPORTS)
    assert accuracy["inputs"] == "samples" and "x86-64-v2.benchmark.json" in (tmp_path / "1/SHA256SUMS").read_text()
    with Client(service.url) as client:
        job, *_ = client.jobs().jobs
        assert (client.benchmark(job), client.accuracy(job)) == (benchmark, accuracy)
        assert client.benchmark(job.model_copy(update={"artifacts": []})) is None

    benchmark |= {"latency_ms": 1e-6, "work_sha256": "another model"}
    (tmp_path / "1/x86-64-v2.benchmark.json").write_text(json.dumps(benchmark))
    second = again("2", "1")
    assert (second.returncode, "The latency rose" in second.stderr) == (3, True), second.stderr
    assert not (tmp_path / "2").exists()
