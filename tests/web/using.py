"""What a user does on the service's page."""

import base64
import re

from playwright.sync_api import expect

PLAN = '{"plan_only": true}'


def choose(page, *files):
    page.locator("input[type=file]").set_input_files(files)


def drop(page, path):
    script = """([name, content]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(content), (it) => it.charCodeAt(0))], name));
        return transfer;
    }"""
    transfer = page.evaluate_handle(script, [path.name, base64.b64encode(path.read_bytes()).decode()])
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": transfer})


def submit(page, further=""):
    """Gives the job's path in the API."""
    page.get_by_label("Further spec fields").fill(further)
    page.get_by_role("button", name="Compile", exact=True).click()
    page.wait_for_url(re.compile("#/jobs/[0-9a-f]+$"))
    return f"/v1{page.url.partition('#')[2]}"


def expect_status(page, status):
    expect(page.get_by_role("status").locator(".badge")).to_have_attribute("data-status", status)


def download(page, name, label=None):
    with page.expect_download() as started:
        page.get_by_role("link", name=label or name).press("Enter")
    assert started.value.suggested_filename == name
    return started.value.path()


def forms_sent(page):
    posts = [request for request in page.requests_made if request.method == "POST"]
    return sum(request.headers.get("content-type", "").startswith("multipart/") for request in posts)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def enter_token(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")


def visit(page, tenant, path="", url=None):
    """Opens the screen of an API path, such as a job's, and signs in."""
    page.goto(f"{url or tenant.url}/#{path.removeprefix('/v1')}")
    enter_token(page, tenant.token)


def alerts(page):
    return page.get_by_role("main").get_by_role("alert")


def trouble(page):
    return page.get_by_role("alert", name="Connection")


def rows(page):
    return page.locator(".jobs tbody tr")


def row(page, path):
    return rows(page).filter(has_text=id_of(path))


def id_of(path):
    return path.rpartition("/")[2]


def ids(tenant):
    return [job["id"] for job in tenant.get("/v1/jobs")["jobs"]]
