"""The release's client, example plug-in and release script run unchanged against today's code."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec

import numpy as np
import onnx

from tests.app.harness import KILN, PATIENCE, environment, kiln, lacking
from tests.app.models import assert_computes
from tests.app.placements import report_in
from tests.release import released
from tests.support.graphs import normal, parse

TOKEN = released.TOKENS["search"]

USES_THE_CLIENT = """
import json, sys
import tensorkiln_client
from tensorkiln_client import Client, ClientError

assert tensorkiln_client.__file__.startswith(sys.argv[3])
with Client(sys.argv[1]) as client:
    job = client.wait(client.submit("model.onnx", json.loads(sys.argv[2]), labels={"by": "client"}).id)
    client.download(job, "bundle")
    assert [each.id for each in client.jobs(labels=["by=client"]).jobs] == [job.id]
    assert client.placement(job.id) == client.read(job, "placement.json")
    assert "Succeeded." in client.logs(job.id)
    try:
        client.cancel(job.id)
    except ClientError as error:
        print(error.code)
"""


def succeeds(*command, cwd, **settings):
    done = subprocess.run(
        command, cwd=cwd, env=environment(**settings), capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_client(upgraded, model, tmp_path):
    command = sys.executable, "-B", "-c", USES_THE_CLIENT, upgraded.url, json.dumps(released.SPEC), released.FOLDER
    assert succeeds(*command, cwd=tmp_path, PYTHONPATH=released.FOLDER, KILN_TOKEN=TOKEN) == "job_ended\n"
    assert_computes(tmp_path / "bundle", model, {"x": normal(3, 4)})


def test_the_release_script_compares_with_a_release_of_its_own_time(upgraded, model, tmp_path):
    last = released.write_reports("compiled", tmp_path / "last")
    (last / "placement.json").rename(last / "x86-64-v2.placement.json")
    (last / "SHA256SUMS").write_text(succeeds("sha256sum", "x86-64-v2.placement.json", cwd=last))

    command = released.FOLDER / "release.sh", model, released.FOLDER / "spec.json", "next", last
    settings = {"SERVER": upgraded.url, "TARGETS": "x86-64-v2", "PATH": f"{KILN.parent}:{os.environ['PATH']}"}
    assert "0 nodes moved" in succeeds(*command, cwd=tmp_path, KILN_TOKEN=TOKEN, **settings)
    assert "x86-64-v2.tar.gz: OK" in succeeds("sha256sum", "--check", "SHA256SUMS", cwd=tmp_path / "next")


def install_plug_in(site):
    """Lays the package out as pip would, which saves building it."""
    source = released.FOLDER / "kiln-openblas"
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    (info := site / f"kiln_openblas-{project['version']}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".format_map(project))
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    shutil.copy(source / "kiln_openblas.py", site)
    return site


def test_the_plug_ins_backend_and_intrinsics_are_used(tmp_path):
    if find_spec("scipy_openblas32") is None:
        lacking("scipy-openblas32")
    text = "(float[6, 40] x, double[6, 40] z) => (y, wide) { t = MatMul(x, w)  y = Add(t, b)  wide = MatMul(z, u) }"
    onnx.save(parse(text, w=normal(40, 24), b=normal(24), u=normal(40, 48, dtype=np.float64)), tmp_path / "model.onnx")
    (tmp_path / "spec.json").write_text(json.dumps({"backends": ["openblas"], "require": {"verified": "native"}}))
    flags = "--spec", "spec.json", "--out", "out"
    done = kiln("compile", "model.onnx", *flags, cwd=tmp_path, PYTHONPATH=install_plug_in(tmp_path / "site"))
    assert done.returncode == 0, done.stderr

    report = report_in(tmp_path / "out")
    placed = [(node["backend"], node["pattern"]) for node in report["nodes"]]
    assert placed == [("openblas", "dense"), ("openblas", "dense"), ("native", None)]
    intrinsics = [name for kernel in report["kernels"] for name in kernel["intrinsics"]]
    assert intrinsics and all(name.startswith("example.") for name in intrinsics)
