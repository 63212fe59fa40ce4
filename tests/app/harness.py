"""Real `kiln` processes, and what tests do with them."""

import copy
import hashlib
import io
import json
import os
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import httpx
import pytest

from tensorkiln_client.bundle import unpack

ROOT = Path(__file__).parents[2]
KILN = Path(sysconfig.get_path("scripts"), "kiln")

# How long anything may take before a test calls it a hang.
PATIENCE = 300


def environment(**settings):
    """The developer's own settings stay out, but the C compiler's cache is shared."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("KILN_") or "CACHE" in name}
    if "PYTHONPATH" in settings and "PYTHONPATH" in kept:  # It may be what leads to this checkout.
        settings["PYTHONPATH"] = f"{settings['PYTHONPATH']}{os.pathsep}{kept['PYTHONPATH']}"
    return kept | {"no_proxy": "127.0.0.1"} | {name: str(value) for name, value in settings.items()}


def kiln(*arguments, cwd=None, **settings):
    command = [KILN, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment(**settings), capture_output=True, text=True, timeout=PATIENCE
    )


def lacking(what):
    """Skips on a user's machine. CI installs everything, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"This test needs {what}.")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came to hold."
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Daemon:
    """A `kiln` command that runs until it is stopped. It works in `folder`, and so keeps its jobs there."""

    shows_log = True

    def __init__(self, folder, *arguments, program=KILN, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / f"{arguments[0]}-{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [program, *arguments],
                cwd=folder,
                env=environment(**settings),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop(signal.SIGKILL)
        self.process.stdout.close()
        if self.shows_log:
            print(self.log)  # pytest shows it if the test failed.

    @property
    def log(self):
        return self._log.read_text()

    @property
    def records(self):
        return [json.loads(line) for line in self.log.splitlines()]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)


class Server(Daemon):
    def __init__(self, folder, *flags, **settings):
        super().__init__(folder, "serve", "--port", "0", *flags, **settings)
        banner = self.process.stdout.readline()
        assert banner, self.log
        self.url = banner.split()[-1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE + 10, trust_env=False)

    def __exit__(self, *exception):
        self.http.close()
        super().__exit__(*exception)

    def using(self, token):
        """The same server, as the holder of a token sees it."""
        view = copy.copy(self)
        view.http = httpx.Client(base_url=self.url, timeout=self.http.timeout, trust_env=False)
        view.http.headers["authorization"] = f"Bearer {token}"
        return view

    def put(self, content):
        """Uploads a file, and gives its digest."""
        digest = hashlib.sha256(content).hexdigest()
        self.http.put(f"/v1/files/{digest}", content=content).raise_for_status()
        return digest

    def post(self, model=b"not a model", *, files=(), headers=None, **fields):
        """Submits a form. Fields that are not text go as JSON."""
        content = model.read_bytes() if isinstance(model, Path) else model
        data = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
        return self.http.post(
            "/v1/jobs", data=data, files=[("model", ("model.onnx", content)), *files], headers=headers
        )

    def submit(self, model=b"not a model", **fields):
        """Gives the new job's path."""
        response = self.post(model, **({} if "spec" in fields else {"target": "x86-64-v2"}) | fields)
        assert response.status_code == 202, response.text
        return response.headers["location"]

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def wait(self, path):
        return self.get(path, wait=PATIENCE)

    def download(self, job, folder):
        """Unpacks the bundle of a job that must have succeeded."""
        assert job["status"] == "succeeded", job["error"]
        [archive] = [artifact for artifact in job["artifacts"] if artifact["name"] == "bundle.tar"]
        content = self.http.get(archive["url"]).raise_for_status().content
        assert hashlib.sha256(content).hexdigest() == archive["sha256"]
        unpack(io.BytesIO(content), folder)
        return folder


class Gate:
    """Holds each compile as its process starts, so that a test can act on a job that is surely running."""

    _HOOK = """
import os, pathlib, sys, time

def hold(frame, event, argument):
    if sys.argv[0] == "workers.child":
        sys.setprofile(None)
        gate = pathlib.Path(__file__).parent
        (gate / "environment").write_text(repr(dict(os.environ)))
        (gate / f"{os.getpid()}.held").touch()
        while not (gate / "open").exists():
            time.sleep(0.02)

if "workers.forkserver" in sys.orig_argv:
    os.register_at_fork(after_in_child=lambda: sys.argv[0] != "workers.child" and sys.setprofile(hold))
"""

    def __init__(self, folder):
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(self._HOOK)
        self._folder = folder
        self.settings = {"PYTHONPATH": folder}

    def next_held(self):
        """Waits for a compile to arrive, and gives its process id."""
        note = until(lambda: next(self._folder.glob("*.held"), None))
        note.unlink()
        return int(note.stem)

    @property
    def environment(self):
        """That of the last compile to arrive."""
        return (self._folder / "environment").read_text()

    def open(self):
        (self._folder / "open").touch()


def wheel_of(job):
    [wheel] = [artifact for artifact in job["artifacts"] if artifact["name"].endswith(".whl")]
    return wheel


def problem(response, status, code):
    """Checks that the response is this RFC 9457 problem, and gives its `detail`."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    body = response.json()
    assert (body["code"], body["status"], body["type"]) == (code, status, f"urn:tensorkiln:error:{code}")
    assert body["title"]
    return body["detail"]
