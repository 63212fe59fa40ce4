"""Tokens, tenants and quotas; and without tokens, who is let in."""

import hashlib
import json
import re
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.app.harness import kiln, problem, until
from tests.app.models import HOST

OPEN = {"/healthz", "/readyz"}


def routes(api):
    """From the schema, so that a new route is tried without a change here."""
    return [(method.upper(), path) for path, item in api.get("/openapi.json")["paths"].items() for method in item]


def status_before_the_body(api, line, headers):
    """Announces a body and never sends it."""
    head = "".join(
        f"{name}: {value}\r\n" for name, value in {"host": "localhost", **api.http.headers, **headers}.items()
    )
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=60) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\n{head}\r\n".encode())
        return int(connection.recv(100).split()[1])


def test_no_route_shows_or_changes_anything_of_another_tenant(setup, dense):
    server, tokens = setup.serve(), setup.tokens
    owner, stranger, operator = (
        server.using(tokens.create(it, is_operator=it == "ops")[1]) for it in ("acme", "bolt", "ops")
    )

    def tour(id, digest):
        """What the stranger is told, with what it has itself sent blanked out."""
        told = {}
        for method, path in routes(server):
            url = path.format(id=id, sha256=digest, name="bundle.tar")
            body = {"json": {"model": digest, "spec": {"target": HOST}}} if path == "/v1/jobs" else {}
            if (method, path) != ("POST", "/v1/webhook-secret"):
                response = stranger.http.request(method, url, headers={"idempotency-key": "key"}, **body)
                told[method, path] = response.status_code, response.text.replace(id, "").replace(digest, "")
        return told

    until(lambda: "kiln_workers 1" in stranger.http.get("/metrics").text)
    before = tour("0" * 16, "0" * 64)
    job = owner.wait(owner.submit(dense, target=HOST, headers={"idempotency-key": "key"}, labels={"team": "a"}))
    queued = owner.submit(dense, spec={"target": HOST, "name": "other"})
    assert job["status"] == "succeeded"
    for id in job["id"], queued.rpartition("/")[2]:
        assert tour(id, job["uploads"]["model"]) == tour(id, job["artifacts"][0]["sha256"]) == before
    assert {status for (_, path), (status, _) in before.items() if "{id}" in path} == {404}

    secret = owner.get("/v1/webhook-secret")
    assert stranger.http.post("/v1/webhook-secret").json() != secret == owner.get("/v1/webhook-secret")
    assert stranger.get("/v1/jobs", label="team")["jobs"] == []
    assert stranger.http.put(f"/v1/files/{job['uploads']['model']}", content=dense.read_bytes()).status_code == 201
    own = stranger.wait(stranger.submit(dense, target=HOST, headers={"idempotency-key": "key"}))
    assert (own["status"], own["cached"], own["attempts"]) == ("succeeded", False, 1)
    assert (owner.get(f"/v1/jobs/{job['id']}"), owner.wait(queued)["status"]) == (job, "succeeded")

    for caller, tenants in (owner, {"acme"}), (operator, {"acme", "bolt", "ops"}):
        families = text_string_to_metric_families(caller.http.get("/metrics").text)
        assert {it.labels["tenant"] for family in families for it in family.samples if it.labels} == tenants
    assert operator.get("/v1/jobs")["jobs"] == []


def test_a_token_closes_the_service_and_revoking_it_does_not_open_it(setup):
    api = setup.api()
    job = api.submit()
    assert api.get("/v1/me") == {"tenant": "default", "token": None, "operator": True}
    secret = setup.kiln("token", "create", "--name", "ci").stdout.strip()
    holder = api.using(secret)
    assert holder.get("/v1/me") == {"tenant": "default", "token": "ci", "operator": False}
    assert holder.get(job)["status"] == "queued", "Jobs from before tokens are the default tenant's."
    assert holder.http.get(job, headers={"host": "kiln.invalid", "origin": "https://kiln.invalid"}).status_code == 200

    listed = setup.kiln("token", "list", "--json").stdout
    [token] = json.loads(listed)["tokens"]
    assert (token["tenant"], token["name"], token["revoked_at"]) == ("default", "ci", None)
    [row] = setup.tokens.all()
    assert (
        row.sha256 == hashlib.sha256(secret.encode()).hexdigest() and secret not in repr(vars(row)) + listed + api.log
    )

    assert setup.kiln("token", "revoke", token["id"]).returncode == 0
    for method, path in routes(api):
        for caller in api, holder:
            response = caller.http.request(method, re.sub("{.*?}", "0" * 64, path))
            expected = (200, None) if path in OPEN else (401, "Bearer")
            assert (response.status_code, response.headers.get("www-authenticate")) == expected, (method, path)
    assert status_before_the_body(api, "POST /v1/jobs", {"content-length": 1 << 30}) == 401


def test_quotas_are_each_tenants_own_and_checked_before_the_body(setup):
    api, tokens = setup.api(KILN_MAX_QUEUED_JOBS=2, KILN_MAX_STORED_BYTES="1MiB"), setup.tokens
    busy, other = (api.using(tokens.create(tenant)[1]) for tenant in ("busy", "other"))
    form, put = {"content-type": "multipart/form-data; boundary=b"}, f"PUT /v1/files/{'0' * 64}"

    large = busy.submit(bytes(600 << 10), headers={"idempotency-key": "key"})
    assert "KILN_MAX_STORED_BYTES" in problem(busy.post(b"1" * (600 << 10), target="aarch64"), 413, "storage_full")
    for line in "POST /v1/jobs", put:
        assert status_before_the_body(busy, line, form | {"content-length": 600 << 10}) == 413
    chunked = busy.http.put(put.split()[1], content=iter([bytes(2 << 20)]))
    assert "KILN_MAX_STORED_BYTES" in problem(chunked, 413, "limit_exceeded")

    busy.submit()
    refused = busy.post(target="aarch64")
    assert "KILN_MAX_QUEUED_JOBS" in problem(refused, 429, "too_many_jobs") and refused.headers["retry-after"]
    assert status_before_the_body(busy, "POST /v1/jobs", form | {"content-length": 1000}) == 429
    assert busy.submit(bytes(600 << 10), headers={"idempotency-key": "key"}) == large
    other.submit(bytes(600 << 10))

    busy.http.delete(large)
    busy.submit(b"1" * (600 << 10))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000"}, 200),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
        ({"host": "kiln.invalid"}, 403),
        ({"host": "127.0.0.1.kiln.invalid"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"origin": "https://kiln.invalid"}, 403),
        ({"origin": "null"}, 403),
        ({"x-forwarded-for": "127.0.0.1"}, 403),
        ({"x-forwarded-proto": "https"}, 403),
        ({"forwarded": "for=192.0.2.1"}, 403),
        ({"via": "1.1 proxy"}, 403),
        ({"x-real-ip": "192.0.2.1"}, 403),
    ],
)
def test_without_tokens_only_this_machine_is_answered(api, headers, status):
    assert {api.http.get(path, headers=headers).status_code for path in ("/v1/jobs", "/docs")} == {status}
    assert api.post(target="aarch64", headers=headers).status_code == (202 if status == 200 else 403)


def test_without_tokens_the_service_listens_only_on_loopback(tmp_path):
    done = kiln("serve", "--host", "0.0.0.0", "--port", "0", cwd=tmp_path)
    assert done.returncode == 2 and "kiln token create" in done.stderr


@pytest.mark.parametrize("arguments", [("create", "--tenant", "../other"), ("revoke", "0123")])
def test_a_bad_token_command_is_refused(tmp_path, arguments):
    done = kiln("token", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)


@pytest.mark.parametrize("setup", ["scaled"], indirect=True)
def test_a_compile_has_none_of_the_services_secrets(setup, gate):
    more = {"KILN_PASS_ENV": "ACME_*", "ACME_LICENCE": "wanted", "PGPASSWORD": "secret", "ANY_TOKEN": "secret"}
    setup.serve(**gate.settings, **more).submit()
    gate.next_held()
    assert "wanted" in gate.environment
    assert [name for name in [*setup.settings, "PGPASSWORD", "ANY_TOKEN"] if name in gate.environment] == []
