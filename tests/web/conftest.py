import itertools
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.app.harness import PATIENCE, Gate, Server, lacking, until
from tests.app.placements import answer, run

_OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    """It lasts for one module only: Playwright's event loop would be in the way of other tests' own."""
    chromium = shutil.which("chromium") or lacking("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_OFF_THE_NETWORK)


@pytest.fixture
def page(browser):
    """Every test also shows that no script failed, none broke the page's policy, and nothing was asked of others."""
    faults, requests = [], []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("request", lambda request: requests.append(request))
        page = context.new_page()
        page.requests_made = requests
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda note: note.type == "error" and faults.append(note.text))
        yield page
    assert [fault for fault in faults if not fault.startswith("Failed to load resource")] == []
    own = (*(it.url.partition("#")[0] for it in requests if it.is_navigation_request()), "data:", "blob:")
    assert [request.url for request in requests if not request.url.startswith(own)] == []


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A service without tokens."""
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


class _Shared(Server):
    """A service that tests share, each as a tenant of its own."""

    def __init__(self, folder, **settings):
        super().__init__(folder, **settings)
        self._data = folder / "kiln-data"
        self._numbers = itertools.count()

    def new_token(self, name=None):
        """The service as the holder of a new token sees it. Without a `name`, the tenant is new too."""
        name = name or f"team{next(self._numbers)}"
        made = answer("token", "create", "--tenant", name, "--name", "laptop", "--data", self._data)
        tenant = self.using(made["token"])
        tenant.name, tenant.token = name, made["token"]
        tenant.revoke = lambda: run("token", "revoke", made["id"], "--data", self._data)
        return tenant


@pytest.fixture(scope="session")
def working(tmp_path_factory):
    with _Shared(tmp_path_factory.mktemp("working")) as service:
        yield service


@pytest.fixture(scope="session")
def gated(tmp_path_factory):
    """A service whose jobs start and never end."""
    folder = tmp_path_factory.mktemp("gated")
    with _Shared(folder, **Gate(folder / "gate").settings) as service:
        yield service


@pytest.fixture
def tenant(working):
    return working.new_token()


@pytest.fixture
def stuck(gated):
    """A tenant whose jobs never end. They are deleted afterwards, to free the worker."""
    tenant = gated.new_token()
    yield tenant
    for job in tenant.get("/v1/jobs", limit=200)["jobs"]:
        tenant.http.delete(f"/v1/jobs/{job['id']}")


@pytest.fixture
def held(stuck):
    """A tenant, and the path of its job that is running."""
    path = stuck.submit()
    until(lambda: stuck.get(path)["status"] == "running")
    return stuck, path
