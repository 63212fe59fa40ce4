"""`rediss://`, against a real Redis whose certificate is from a private CA and names only 127.0.0.1."""

import subprocess

import pytest

from tests.app.harness import PATIENCE, Server, problem, until
from tests.service.servers import free_port, program
from workers.errors import InvalidSettings, Unavailable
from workers.queue import Queue


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    signed = "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"
    authority = "-addext", "keyUsage=keyCertSign"
    for name, flags in (
        ("ca", authority),
        ("other", authority),
        ("redis", (*signed, "-addext", "subjectAltName=IP:127.0.0.1")),
    ):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN={name} -days 2".split()
        command = [program("openssl"), *request, "-keyout", f"{name}.key", "-out", f"{name}.pem", *flags]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def port(certificates):
    port, log = free_port(), certificates / "log"
    log.touch()
    tls = f"--port 0 --tls-port {port} --tls-cert-file redis.pem --tls-key-file redis.key --tls-auth-clients no".split()
    command = [program("redis-server"), *tls, "--bind", "127.0.0.1", "127.0.0.2", "--save", "", "--logfile", log]
    process = subprocess.Popen(command, cwd=certificates)
    try:
        until(lambda: process.poll() is not None or "Ready to accept" in log.read_text())
        assert process.poll() is None, log.read_text()
        yield port
    finally:
        process.terminate()
        process.wait(PATIENCE)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("rediss://127.0.0.1:{port}/0", "certificate verify failed"),
        ("rediss://127.0.0.1:{port}/0?ssl_ca_certs={folder}/other.pem", "certificate verify failed"),
        ("rediss://127.0.0.2:{port}/0?ssl_ca_certs={folder}/ca.pem", "mismatch"),
    ],
    ids=["by default", "another CA", "another host"],
)
def test_a_certificate_that_does_not_fit_is_refused(certificates, port, url, cause):
    with pytest.raises(Unavailable, match=cause):
        Queue(url.format(port=port, folder=certificates)).check()


def test_the_systems_authorities_are_trusted_for_the_right_host(certificates, port, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
    Queue(f"rediss://127.0.0.1:{port}/0").check()
    with pytest.raises(Unavailable, match="mismatch"):
        Queue(f"rediss://127.0.0.2:{port}/0").check()


def test_a_service_uses_redis_only_if_it_trusts_it(certificates, port, tmp_path):
    url = f"rediss://127.0.0.1:{port}/0"
    with Server(tmp_path / "wary", KILN_BROKER_URL=url) as wary:
        assert "broker" in problem(wary.http.get("/readyz"), 503, "unavailable")
        until(
            lambda: any(it["logger"].startswith("celery") and "verify failed" in it["message"] for it in wary.records)
        )
    with Server(tmp_path / "told", "--no-worker", KILN_BROKER_URL=f"{url}?ssl_ca_certs={certificates}/ca.pem") as told:
        assert told.http.get("/readyz").status_code == 200


@pytest.mark.parametrize(
    ("query", "hint"),
    [("ssl_ca_certs=/absent.pem", "'/absent.pem'"), ("ssl_ca_cert=a", "'ssl_ca_cert'"), ("ssl_cert_reqs=yes", "'yes'")],
)
def test_a_bad_option_is_named(query, hint):
    with pytest.raises(InvalidSettings, match=f"KILN_BROKER_URL.*{hint}"):
        Queue(f"rediss://127.0.0.1/0?{query}")
