"""The page while the service is down, in error or hung, and once it is back."""

import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.app.harness import until
from tests.web.looking import card
from tests.web.using import PLAN, alerts, choose, expect_status, follow, id_of, ids, press, row, submit, trouble, visit

API = re.compile("/v1/")


def answering(status, code):
    problem = {"title": "Something is wrong", "code": code, "detail": "The database cannot be used."}
    return lambda route: route.fulfill(status=status, json=problem, content_type="application/problem+json")


FAULTS = {
    "down": (lambda route: route.abort("connectionrefused"), "cannot be reached"),
    "unavailable": (answering(503, "unavailable"), "The database cannot be used."),
    "in error": (answering(500, "internal"), "The database cannot be used."),
    "a proxy's error": (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "status 502"),
}


@contextmanager
def outage(page, fault="down"):
    """It lasts from when the page has noticed it, and ends when the page has recovered with no help."""
    handler, words = FAULTS[fault]
    page.route(API, handler)
    page.clock.fast_forward(5000)
    expect(trouble(page)).to_contain_text(words)
    yield
    page.unroute(API)
    page.clock.fast_forward(5000)
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.fixture
def page(page):
    """Tests move the page's clock on, in place of waiting for its timers."""
    page.clock.install()
    return page


def test_the_list_claims_nothing_during_any_outage(page, held):
    tenant, path = held
    visit(page, tenant, "/jobs")
    for fault in FAULTS:
        expect(row(page, path)).to_contain_text("running")
        with outage(page, fault):
            expect(row(page, path).locator(".badge")).to_have_attribute("data-status", "unknown")


def test_a_job_claims_nothing_during_an_outage_and_then_catches_up(page, held):
    tenant, path = held
    visit(page, tenant, path)
    expect_status(page, "running")
    with outage(page, "in error"):
        expect_status(page, "unknown")
        expect(card(page, "Stages")).to_have_text("Waiting…")
        tenant.http.post(f"{path}/cancel").raise_for_status()
    expect_status(page, "cancelled")


def test_the_form_stops_reading_during_an_outage(page, stuck, dense):
    visit(page, stuck)
    choose(page, dense)
    page.wait_for_event("request", lambda request: "wait=" in request.url)
    with outage(page):
        expect(card(page, "Inputs").locator(".note")).to_have_text("Waiting…")
    expect(card(page, "Inputs")).to_contain_text("Reading the model…")


def test_each_screen_that_is_opened_during_an_outage_appears_afterwards(page, held):
    tenant, path = held
    visit(page, tenant, "/jobs")
    expect(row(page, path)).to_be_visible()
    screens = {
        "": "Compile a model",
        "jobs": "Jobs",
        f"jobs/{id_of(path)}": "model",
        f"jobs/{id_of(path)}/edit": "Edit",
    }
    for fragment, heading in screens.items():
        page.route(API, FAULTS["down"][0])
        page.goto(f"{tenant.url}/#/{fragment}")
        with outage(page):
            expect(page.get_by_role("main")).to_have_text("Waiting…")
        expect(page.get_by_role("heading", level=1)).to_contain_text(heading)


def test_a_hung_service_is_reported_until_it_goes_on(page, tenant):
    visit(page, tenant)
    expect(card(page, "Model")).to_be_visible()
    tenant.process.send_signal(signal.SIGSTOP)
    try:
        follow(page, "Jobs")
        expect(page.get_by_role("main")).to_have_text("Loading…")
        page.clock.fast_forward(10_000)
        expect(trouble(page)).to_contain_text("not answering")
    finally:
        tenant.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("main")).to_contain_text("There are none yet.")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_request_that_is_never_answered_is_sent_again(page, tenant):
    visit(page, tenant, "/jobs")
    expect(page.get_by_role("main")).to_contain_text("There are none yet.")
    page.route("**/v1/backends", lambda route: None, times=1)
    with page.expect_request("**/v1/backends"):
        follow(page, "Compile")
    page.clock.fast_forward(10_000)
    expect(trouble(page)).to_contain_text("not answering")
    page.clock.fast_forward(30_000)
    expect(card(page, "Model")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_lost_answer_makes_one_job_and_another_click_another(page, tenant, dense):
    def lose_the_answer(route):
        assert route.fetch().status == 202
        route.abort("connectionreset")

    visit(page, tenant)
    choose(page, dense)
    expect(card(page, "Inputs")).to_contain_text("float32[4, 16]")
    page.route("**/v1/jobs", lose_the_answer, times=1)
    first = submit(page, PLAN)
    until(lambda: ids(tenant) == [id_of(first)])

    follow(page, "Compile")
    assert submit(page, PLAN) != first


def test_an_upload_that_always_breaks_is_given_up_and_keeps_its_key(page, stuck, dense):
    keys = []
    visit(page, stuck)
    page.route("**/v1/jobs", lambda route: (keys.append(route.request.headers["idempotency-key"]), route.abort()))
    choose(page, dense)
    until(lambda: page.clock.fast_forward(1000) or alerts(page).count())
    expect(alerts(page)).to_contain_text("have changed since it was chosen")
    expect(trouble(page)).to_be_hidden()

    page.unroute("**/v1/jobs")
    with page.expect_request("**/v1/jobs") as again:
        press(page, "Try again")
    assert keys == [again.value.headers["idempotency-key"]] * 3
    expect(alerts(page)).to_have_count(0)
