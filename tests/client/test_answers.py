"""The client before answers that a healthy service of this release never gives. They come from a script."""

import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tensorkiln_client import Client, ClientError, Job

JOB = {
    **dict.fromkeys(["stage", "started_at", "finished_at", "error", "verification", "waiting_for", "webhook"]),
    "id": "1",
    "status": "succeeded",
    "progress": 1,
    "cached": False,
    "attempts": 1,
    "created_at": "2026-01-01T00:00:00Z",
    "labels": {},
    "uploads": {"model": "0" * 64, "data": {}, "samples": None},
    "spec": {},
    "artifacts": [],
}


class Scripted(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.asked.append((self.command, self.headers))
        status, body, *headers = self.server.script.pop(0)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture
def service():
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script, server.asked = [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    assert not server.script


@pytest.fixture
def client(service, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Client(f"http://127.0.0.1:{service.server_port}", token="secret") as client:
        yield client


@pytest.fixture
def sleeps(monkeypatch):
    monkeypatch.setattr("time.sleep", (sleeps := []).append)
    return sleeps


def problem(code):
    return {"type": "", "title": "", "code": code, "detail": ""}


def test_fields_of_a_newer_service_are_ignored(service, client):
    service.script += [(200, JOB | {"priority": 3, "uploads": JOB["uploads"] | {"tokenizer": "x"}})]
    assert client.job("1") == Job.model_validate(JOB)


def test_retries_back_off_and_heed_retry_after(service, client, sleeps):
    service.script += [(502, b"<html>"), (504, b""), (503, b""), (429, problem("x"), ("Retry-After", "9")), (200, JOB)]
    assert client.job("1").id == "1"
    assert sleeps == sorted(sleeps) and sleeps[0] < 1 and sleeps[-1] >= 9
    assert {headers["authorization"] for _, headers in service.asked} == {"Bearer secret"}


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ((429, problem("too_many_jobs"), ("Retry-After", "3600")), "too_many_jobs"),
        ((500, problem("internal")), "internal"),
        ((413, b"<html>"), "limit_exceeded"),
        ((403, b""), "forbidden"),
        ((200, b"<html>"), "unavailable"),
        ((302, b"", ("Location", "/elsewhere")), "unavailable"),
    ],
)
def test_what_will_not_pass_in_time_is_not_retried(service, client, sleeps, answer, code):
    service.script += [answer]
    with pytest.raises(ClientError) as raised:
        client.job("1")
    assert (raised.value.code, sleeps) == (code, [])


def test_a_file_that_expired_is_sent_again(service, client):
    service.script += [(200, b""), (400, problem("unknown_file")), (404, b""), (201, {}), (202, JOB)]
    client.submit(__file__, {})
    assert [method for method, _ in service.asked] == ["HEAD", "POST", "HEAD", "PUT", "POST"]


def test_a_deletion_whose_answer_was_lost_is_no_error(service, client, sleeps):
    gone = 404, {"type": "urn:tensorkiln:error:not_found", "title": "Not found", "code": "not_found", "detail": "Gone."}
    service.script += [(502, b""), gone, gone]
    client.delete("1")
    with pytest.raises(ClientError, match="Gone"):
        client.delete("1")


def test_a_token_that_is_no_header_is_not_quoted(service):
    with pytest.raises(ClientError) as raised:
        Client(f"http://127.0.0.1:{service.server_port}", token="kiln_sec\nret")
    assert "kiln_sec" not in repr(raised.value)


def packed(name="weights.bin", kind=tarfile.REGTYPE, listed=b"abc"):
    manifest = {"files": {"weights.bin": {"size": 3, "sha256": hashlib.sha256(listed).hexdigest()}}}
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for path, content in {"manifest.json": json.dumps(manifest).encode(), name: b"abc"}.items():
            member = tarfile.TarInfo(path)
            member.size, member.type = len(content), kind if path == name else tarfile.REGTYPE
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def job_of(archive):
    artifact = {"name": "bundle.tar", "size": len(archive), "sha256": hashlib.sha256(archive).hexdigest(), "url": ""}
    return Job.model_validate(JOB | {"artifacts": [artifact]})


def test_a_download_starts_over_if_its_range_is_ignored(service, client, sleeps, tmp_path):
    service.script += [(200, packed()[:700]), (200, packed())]
    assert (client.download(job_of(packed()), tmp_path / "a/b") / "weights.bin").read_bytes() == b"abc"
    assert service.asked[-1][1]["range"] == "bytes=700-"
    with pytest.raises(FileExistsError):
        client.download(job_of(packed()), tmp_path / "a/b")


@pytest.mark.parametrize(
    ("promised", "sent", "hint"),
    [
        (packed(), packed(listed=b"xyz"), "bundle.tar came from .* damaged"),
        (*[packed(listed=b"xyz")] * 2, "'weights.bin' does not match"),
        (*[packed("../../outside")] * 2, "not a plain file inside"),
        (*[packed(kind=tarfile.SYMTYPE)] * 2, "not a plain file inside"),
    ],
    ids=["archive", "file", "path", "link"],
)
def test_a_bad_download_leaves_nothing(service, client, tmp_path, promised, sent, hint):
    service.script += [(200, sent)]
    with pytest.raises(ClientError, match=hint):
        client.download(job_of(promised), tmp_path / "bundle")
    assert not any(tmp_path.iterdir())
