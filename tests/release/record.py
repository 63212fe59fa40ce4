"""Runs a release's service on a few jobs, and keeps as text what it stored and what it answered.

    git archive COMMIT | tar -x -C SOURCE
    python -m tests.release.record SOURCE tests/release/COMMIT

That writes these files. The release's client, example plug-in and release script are copied beside them by hand.

    jobs.sql        a dump of the database
    files/          the file store, of which only the reports and the generated C are kept
    model.hex       the bytes of the one model that all jobs compile
    answers.json    for each tenant, the text of each job's log, the list of jobs and the webhook secret
"""

import base64
import json
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.app.harness import Server, environment
from tests.release.released import REPEATED, SPEC, TOKENS, is_kept
from tests.support.graphs import parse

_GRAPH = """(float[batch, 4] x) => (float[batch, 4] y) {
    [turn] w = Transpose(v)  [matmul] p = MatMul(x, w)  [bias] q = Add(p, b)  [softmax] y = Softmax(q)
}"""
_ON_A_GPU = {"devices": {"gpu": {"kind": "opencl"}}, "on_device": [{"nodes": "softmax", "device": "cpu"}]}

# This is `kiln token create`, with a secret that is plainly made up.
_CREATE_TOKEN = """
import secrets, sys
from app.cli import kiln
random, tenant = secrets.token_hex, sys.argv[1]
secrets.token_hex = lambda size: tenant if size == 32 else random(size)
kiln(["token", "create", "--tenant", tenant])
"""


def _write_script(source, path):
    """The installed `kiln` would start today's code, so this writes the release's own, as pip would."""
    module, function = tomllib.loads((source / "pyproject.toml").read_text())["project"]["scripts"]["kiln"].split(":")
    path.write_text(f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n")
    path.chmod(0o755)
    return path


def record(source, folder, out):
    settings = {"PYTHONPATH": f"{source}:{source / 'client'}"}
    weights = {"v": np.arange(16, dtype=np.float32).reshape(4, 4) / 16, "b": np.ones(4, np.float32)}
    model = parse(_GRAPH, **weights).SerializeToString()
    for tenant in TOKENS:
        subprocess.run(
            [sys.executable, "-c", _CREATE_TOKEN, tenant], cwd=folder, env=environment(**settings), check=True
        )

    with Server(folder, program=_write_script(source, folder / "kiln"), **settings) as server:
        default, search = map(server.using, TOKENS.values())
        default.wait(default.submit(model, spec=SPEC, labels={"case": "compiled", "model": "tiny.onnx"}))
        default.wait(default.submit(model, **REPEATED))
        search.wait(search.submit(model, spec=SPEC | _ON_A_GPU | {"plan_only": True}, labels={"case": "planned"}))
        search.wait(search.submit(model, spec=SPEC | {"require": {"min_offload": 1}}, labels={"case": "failed"}))
        server.stop()

    with Server(folder, "--no-worker", **settings) as server:
        default, search = map(server.using, TOKENS.values())
        default.http.post(f"{default.submit(model, labels={'case': 'cancelled'})}/cancel").raise_for_status()
        search.submit(model, spec=SPEC, labels={"case": "queued"})
        answers = {tenant: _answers(server.using(token)) for tenant, token in TOKENS.items()}
        server.stop()

    with closing(sqlite3.connect(folder / "kiln-data/jobs.db")) as database:
        for tenant, own in answers.items():  # No text that looks like a real secret is kept.
            own["webhook"]["secret"] = secret = f"whsec_{base64.b64encode(tenant.encode()).decode()}"
            database.execute("UPDATE tenants SET webhook_secret = ? WHERE name = ?", (secret, tenant))
        (out / "jobs.sql").write_text("\n".join(database.iterdump()) + "\n")
    (out / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    (out / "model.hex").write_text(model.hex("\n", -48) + "\n")
    artifacts = [each for own in answers.values() for job in own["jobs"] for each in job["artifacts"]]
    kept = {each["sha256"] for each in artifacts if is_kept(each["name"])}
    for file in (folder / "kiln-data/files").rglob("*"):
        if file.name in kept:
            (copy := out / file.relative_to(folder / "kiln-data")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _answers(tenant):
    jobs = tenant.get("/v1/jobs")["jobs"]
    logs = {job["id"]: tenant.http.get(f"/v1/jobs/{job['id']}/logs").text for job in jobs}
    return {"jobs": jobs, "logs": logs, "webhook": tenant.get("/v1/webhook-secret")}


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]).absolute(), Path(temporary), Path(sys.argv[2]))
