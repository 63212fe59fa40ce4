"""Which addresses get webhooks, and how often one is tried."""

import json
import socket
from contextlib import suppress
from datetime import timedelta
from email.utils import format_datetime

import pytest
import standardwebhooks
from sqlalchemy import update

from tests.service.receiver import receiving
from tests.workers.orders import HOUR, claim, finish, offer, submit
from workers.errors import InvalidRequest
from workers.records import deliveries
from workers.records.deliveries import MAX_ATTEMPTS
from workers.records.tables import Webhook, now
from workers.webhooks import check_address, deliver_due

HOSTS = ("hooks.invalid", "one.invalid:8443", "*.corp.invalid", "[::1]:9000")
LOOPBACK = ("127.0.0.1",)


@pytest.fixture
def service(open_service, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return open_service(webhook_hosts=LOOPBACK)


@pytest.fixture
def offline(monkeypatch):
    for name in "socket", "getaddrinfo":
        monkeypatch.setattr(socket, name, lambda *arguments, **options: pytest.fail("The network was used."))


@pytest.mark.parametrize(
    "url", ["https://HOOKS.invalid:444/a", "https://one.invalid:8443", "http://a.b.corp.invalid", "http://[::1]:9000"]
)
def test_an_allowed_address_is_taken(offline, url):
    assert check_address(url, HOSTS) == url
    with pytest.raises(InvalidRequest):
        check_address(url, ())


@pytest.mark.parametrize(
    "url",
    [
        *("https://one.invalid", "https://corp.invalid", "https://xcorp.invalid", "http://[::1]:9001"),
        *("https://hooks.invalid.other.invalid", "https://hooks.invalid@other.invalid", "https://a.hooks.invalid"),
        *("https://other.invalid#@hooks.invalid", "https://other.invalid/hooks.invalid", "ftp://hooks.invalid"),
        *("hooks.invalid", "", "https://", "https://hooks.invalid:99999", "https://hooks.invalid/\r\nx: y"),
        *("https://hooks.invalid/\ud800", "https://xn--.invalid", "https://hooks.invalid/" + "a" * 2048),
    ],
    ids=lambda url: ascii(url)[:50],
)
def test_any_other_is_refused_unopened(offline, url):
    with pytest.raises(InvalidRequest):
        check_address(url, HOSTS)


def test_every_kind_of_ending_is_told_once(service, jobs):
    service.fleet.announce("worker", offer(), HOUR)
    with receiving(lambda number: 200) as (host, requests):
        compiled, follower, cancelled, lost, _ = (
            submit(service, model, webhook=f"http://{host}").id for model in (b"a", b"a", b"b", b"c", b"d")
        )
        finish(service, claim(service))
        cached = submit(service, b"a", webhook=f"http://{host}").id
        jobs.cancel(cancelled)
        for _ in range(2):
            claim(service, term=-HOUR).leases.expire()
        for _ in range(2):
            deliver_due(service.deliveries, LOOPBACK)
    told = sorted((event["data"]["id"], event["type"]) for event in (json.loads(body) for *_, body in requests))
    succeeded = [(id, "job.succeeded") for id in (compiled, follower, cached)]
    assert told == sorted([*succeeded, (cancelled, "job.cancelled"), (lost, "job.failed")])


def test_it_says_when_a_library_was_never_run(service):
    verdict = {"status": "not_run", "how": None, "reason": "The shipped binary was never run."}
    with receiving(lambda number: 200) as (host, requests):
        submit(service, webhook=f"http://{host}")
        finish(service, claim(service), verification={**verdict, "cases": []})
        deliver_due(service.deliveries, LOOPBACK)
    (event,) = (json.loads(body) for *_, body in requests)
    assert (event["type"], event["data"]["verification"]) == ("job.succeeded", verdict)


def test_the_pauses_grow_until_it_is_given_up(service, jobs):
    pauses = []
    with receiving(lambda number: None if number % 2 else 500) as (host, requests):
        id = jobs.cancel(submit(service, webhook=f"http://{host}").id).id
        while jobs.get(id).webhook.due_at:
            with service.database.transaction() as session:
                session.execute(update(Webhook).values(due_at=now() - HOUR))
            began = now()
            deliver_due(service.deliveries, LOOPBACK)
            pauses.append((jobs.get(id).webhook.due_at or began) - began)
    assert (jobs.get(id).webhook.status, len(requests)) == ("failed", MAX_ATTEMPTS)
    assert pauses[0] < pauses[3] < pauses[6] and timedelta(days=1) < sum(pauses, timedelta()) < timedelta(days=2)


def test_a_receiver_that_is_gone_is_not_called_again(service, jobs):
    with receiving(lambda number: 410) as (host, _):
        id = jobs.cancel(submit(service, webhook=f"http://{host}").id).id
        deliver_due(service.deliveries, LOOPBACK)
    webhook = jobs.get(id).webhook
    assert (webhook.status, webhook.attempts, webhook.due_at) == ("failed", 1, None)
    assert jobs.logs(id)[-1].message == "The webhook is given up: the receiver answered 410."


def test_a_receiver_may_ask_for_a_longer_pause(service, jobs):
    date = (now() + HOUR).replace(microsecond=0)
    pauses = {"600": 600, "9" * 400: 86400, "0": 2, "-5": 2, "soon": 2, "Mon, 05 Jan 2015 10:00:00 GMT": 2}
    for asked, seconds in [(format_datetime(date, usegmt=True), None), *pauses.items()]:
        with receiving(lambda number: 429, [("retry-after", asked)]) as (host, _):
            id, began = jobs.cancel(submit(service, webhook=f"http://{host}").id).id, now()
            deliver_due(service.deliveries, LOOPBACK)
        earliest = date if seconds is None else began + timedelta(seconds=seconds)
        assert earliest <= jobs.get(id).webhook.due_at <= earliest + (now() - began), asked
        jobs.delete(id)


def test_a_replaced_secret_signs_for_a_while_longer(service, jobs, monkeypatch):
    first, second = service.deliveries.secret("tenant"), service.deliveries.secret("tenant", renew=True)
    expired = service.deliveries.secret("tenant", renew=True)
    monkeypatch.setattr(deliveries, "_OVERLAP", -HOUR)
    current = service.deliveries.secret("tenant", renew=True)
    with receiving(lambda number: 200) as (host, requests):
        jobs.cancel(submit(service, webhook=f"http://{host}").id)
        deliver_due(service.deliveries, LOOPBACK)
    [(_, headers, body)], verified = requests, []
    for secret in first, second, expired, current:
        with suppress(standardwebhooks.WebhookVerificationError):
            standardwebhooks.Webhook(secret).verify(body, headers)
            verified.append(secret)
    assert verified == [first, second, current]


def test_a_backlog_holds_up_no_other_tenant(service):
    for tenant in "aaaab":
        service.jobs(tenant).cancel(submit(service, tenant=tenant, webhook="http://127.0.0.1").id)
    assert sorted(delivery.job.tenant for delivery in service.deliveries.take(2, HOUR)) == ["a", "b"]


def test_one_whose_sender_died_is_sent_by_another(service, jobs):
    with receiving(lambda number: 200) as (host, requests):
        id = jobs.cancel(submit(service, webhook=f"http://{host}").id).id
        assert len(service.deliveries.take(10, -HOUR)) == 1
        deliver_due(service.deliveries, LOOPBACK)
    assert (len(requests), jobs.get(id).webhook.status) == (1, "delivered")


def test_a_host_that_is_no_longer_allowed_gets_nothing(service, jobs):
    with receiving(lambda number: 200) as (host, requests):
        id = jobs.cancel(submit(service, webhook=f"http://{host}").id).id
        deliver_due(service.deliveries, ())
    assert requests == [] and "KILN_WEBHOOK_HOSTS" in jobs.logs(id)[-1].message
