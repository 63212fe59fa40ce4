"""The list of jobs, deleting, and who is signed in."""

from playwright.sync_api import expect

from tests.app.harness import problem
from tests.app.placements import run
from tests.web.looking import column
from tests.web.using import enter_token, follow, id_of, ids, press, row, rows, trouble, visit


def account(page):
    return page.get_by_role("group", name="Account")


def test_the_list_follows_every_job_and_shows_new_ones(page, held):
    tenant, oldest = held
    newer = tenant.submit(b"another")
    visit(page, tenant, "/jobs")
    expect(rows(page)).to_have_count(2)
    row(page, oldest).get_by_role("link").focus()
    tenant.http.post(f"{newer}/cancel").raise_for_status()
    newest = tenant.submit(b"a third")
    expect(row(page, newer)).to_contain_text("cancelled")
    expect(rows(page).first).to_contain_text(id_of(newest))
    expect(row(page, oldest).get_by_role("link")).to_be_focused()


def test_a_double_click_shows_each_older_job_once(page, stuck):
    order = {"model": stuck.put(b"a model"), "spec": {"target": "x86-64-v2"}}
    made = [stuck.http.post("/v1/jobs", json=order).json()["id"] for _ in range(52)]
    visit(page, stuck, "/jobs")
    expect(rows(page)).to_have_count(50)
    page.get_by_role("button", name="Older jobs").evaluate("button => { button.click(); button.click(); }")
    expect(page.get_by_role("button", name="Older jobs")).to_be_hidden()
    for request in [it for it in page.requests_made if "cursor=" in it.url]:
        request.response().body()
    page.evaluate("fetch('healthz')")  # The page has drawn those answers before it gets this one.
    assert column(page.locator(".jobs"), 1) == made[::-1]


def test_a_job_is_deleted_from_the_list_or_its_own_screen_after_a_question(page, held):
    tenant, running = held
    other = tenant.submit(b"another")
    visit(page, tenant, "/jobs")
    press(page, f"Delete job {id_of(other)}")
    page.keyboard.press("Enter")  # The focus is on Cancel.
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert len(ids(tenant)) == 2
    press(page, f"Delete job {id_of(other)}")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(rows(page)).to_have_count(1)
    problem(tenant.http.get(other), 404, "not_found")

    follow(page, id_of(running))
    press(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("will be stopped")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("main")).to_contain_text("There are none yet.")
    assert ids(tenant) == []


def test_another_token_brings_its_own_jobs_and_name(page, gated, held):
    owner, running = held
    first, second = gated.new_token(owner.name), gated.new_token()
    second.http.post(f"{(other := second.submit())}/cancel").raise_for_status()
    visit(page, first, "/jobs")
    expect(row(page, running)).to_be_visible()
    first.revoke()
    enter_token(page, second.token)
    expect(rows(page).get_by_role("link")).to_have_text([id_of(other)])
    expect(account(page)).to_contain_text(f"Signed in as {second.name} (laptop)")


def test_one_can_sign_in_after_escape_and_after_a_wrong_token_and_sign_out(page, tenant):
    page.goto(f"{tenant.url}/#/jobs")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(trouble(page)).to_contain_text("needs a token")
    press(page, "Sign in")
    enter_token(page, "kiln_wrong")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_be_visible()
    page.keyboard.type(f" {tenant.token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_contain_text("There are none yet.")
    expect(page.get_by_role("alert")).to_have_count(0)

    press(page, "Sign out")
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(account(page)).to_contain_text("Not signed in")


def test_targets_have_their_presets_names(page, stuck):
    names = {
        "x86-64-v2": "x86-64-v2",
        "x86-64-v4-musl": "x86-64-v4-musl",
        "aarch64-i8mm or graviton3": "graviton3",
        "x86-64-v2, x86-64-v3": ["x86-64-v3", "x86-64-v2"],
        "custom x86-64-v3": {"preset": "x86-64-v3", "l2_bytes": 1 << 21},
    }
    for target in reversed(names.values()):
        stuck.submit(spec={"target": target}, labels={"target": "production"})
    visit(page, stuck, "/jobs")
    expect(rows(page).locator("td:nth-child(3)")).to_have_text(list(names))


def test_a_phone_shows_each_jobs_status_without_scrolling(page, stuck):
    path = stuck.submit(labels={"model": "a_model_with_a_name_that_is_much_longer_than_most_of_them_are.onnx"})
    stuck.http.post(f"{path}/cancel").raise_for_status()
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, stuck, "/jobs")
    for part in (row(page, path).locator(".badge"), row(page, path).get_by_role("button")):
        expect(part).to_be_in_viewport(ratio=1)


def test_saved_html_says_that_its_job_failed_and_names_the_model_and_target(page, tenant, dense, tmp_path, monkeypatch):
    spec = {"target": "graviton4", "require": {"min_offload": 0.5}}
    job = tenant.wait(tenant.submit(dense, spec=spec, labels={"model": "ranker.onnx", "customer": "a secret"}))
    monkeypatch.setenv("KILN_TOKEN", tenant.token)
    run("explain", job["id"], "--server", tenant.url, "--html", tmp_path / "job.html")
    assert "a secret" not in (tmp_path / "job.html").read_text()
    page.goto((tmp_path / "job.html").as_uri())
    expect(page).to_have_title("ranker.onnx failed · Tensorkiln")
    expect(page.get_by_role("alert")).to_contain_text(job["error"]["detail"])
    about = [f"ranker.onnx SHA-256 {job['uploads']['model']}", "graviton4", job["id"]]
    expect(page.locator("main > dl dd")).to_have_text(about)
