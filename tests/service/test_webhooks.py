"""Webhooks, from a running service to a receiver."""

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.app.harness import problem, until
from tests.service.receiver import receiving


def test_a_signed_webhook_comes_again_until_it_is_taken_and_follows_no_redirect(setup):
    with receiving(lambda number: 307 if number == 1 else 204) as (host, requests):
        server = setup.serve("--root-path", "/kiln", KILN_WEBHOOK_HOSTS=f"hooks.invalid, {host}")
        path = server.submit(webhook=f"http://{host}/hook?a=b", labels={"team": "søk"})
        assert path.startswith("/kiln/v1/jobs/")
        until(lambda: server.get(path)["webhook"]["status"] == "delivered")
    job, verifier = server.get(path), Webhook(server.get("/v1/webhook-secret")["secret"])
    assert [(url, headers["webhook-id"]) for url, headers, _ in requests] == [("/hook?a=b", f"msg_{job['id']}")] * 2
    assert job["webhook"]["attempts"] == 2 and "answered 307" in server.http.get(f"{path}/logs").text
    for _, headers, body in requests:
        event = verifier.verify(body, headers)
        about = {"id": job["id"], "url": path, "status": "failed", "cached": False, "error": "invalid_model"}
        assert (event["type"], event["data"]) == (
            "job.failed",
            about | {"verification": None, "labels": {"team": "søk"}},
        )
    with pytest.raises(WebhookVerificationError):
        Webhook(server.http.post("/v1/webhook-secret").json()["secret"]).verify(body, headers)


def test_a_webhook_to_another_host_is_refused_with_its_request(api):
    """No worker runs here, so nothing could be sent."""
    assert "KILN_WEBHOOK_HOSTS" in problem(
        api.post(target="aarch64", webhook="https://a.invalid"), 400, "invalid_request"
    )
    order = {"model": api.put(b"model"), "spec": {"target": "aarch64"}}
    assert problem(api.http.post("/v1/jobs", json=order | {"webhook": "https://a.invalid"}), 400, "invalid_request")
    job = api.http.post("/v1/jobs", json=order | {"webhook": "https://hooks.invalid"}).json()
    assert job["webhook"] == {"url": "https://hooks.invalid", "status": "pending", "attempts": 0}
