"""The service behind a real nginx: who is let in, and what becomes of a path prefix."""

import os
import re
import socket
from urllib.parse import urljoin

import httpx
import pytest

from app.api import peers
from tests.app.harness import PATIENCE, ROOT, Server, kiln, problem, until
from tests.app.models import assert_computes
from tests.service.nginx import nginx
from workers.records import Database, Tokens

TARGET = "x86-64-v2"


@pytest.fixture(scope="module")
def http():
    with httpx.Client(timeout=PATIENCE, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("api", ["embedded"], indirect=True)
@pytest.mark.parametrize(
    ("directives", "sign"),
    [
        pytest.param("", "", id="bare"),
        pytest.param("proxy_http_version 1.0;", "HTTP/1.0", id="the default before nginx 1.29.7"),
        pytest.param(
            "proxy_http_version 1.1; proxy_set_header Connection '';",
            "another user",
            id="the default since",
            marks=pytest.mark.skipif(os.geteuid() != 0, reason="Only root can start nginx as another user."),
        ),
        pytest.param("proxy_set_header X-Forwarded-For $remote_addr;", "x-forwarded-for", id="with a header"),
    ],
)
def test_without_tokens_nothing_is_answered_through_nginx(api, http, directives, sign):
    with nginx(f"location / {{ proxy_pass {api.url}; {directives} }}") as url:
        read = http.get(f"{url}/v1/jobs")
        written = http.post(f"{url}/v1/jobs", data={"target": TARGET}, files={"model": b"model"})
        for response in read, written:
            detail = problem(response, 403, "forbidden")
            assert sign in detail and "needs a token" in detail


def test_a_connection_has_a_user_only_while_it_is_open():
    """The kernel reports a closed socket as root's, and root is let in."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        caller = socket.create_connection(listener.getsockname())
        accepted, address = listener.accept()
        with accepted:
            with caller:
                assert peers.user_of(address, accepted.getsockname()) == os.geteuid()
            assert peers.user_of(address, accepted.getsockname()) is None


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    """A service with a token, and the address of an nginx that has it under three prefixes."""
    folder = tmp_path_factory.mktemp("proxied")
    [documented] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/http.md").read_text(), re.DOTALL)
    with Server(folder, KILN_ROOT_PATH="/tools/kept/") as server:
        _, token = Tokens(Database(f"sqlite:///{folder}/kiln-data/jobs.db")).create("team")
        locations = f"""
            {documented.replace("http://127.0.0.1:8000", server.url)}
            location /tools/kept {{ proxy_pass {server.url}; }}
            location /cut {{
                rewrite ^/cut/?(.*) /$1 break;
                proxy_pass {server.url};
                proxy_set_header X-Forwarded-Prefix /cut;
            }}
        """
        with nginx(locations) as url:
            yield url, token


PREFIXES = ["/kiln", "/tools/kept", "/cut"]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_every_path_in_an_answer_leads_back_through_the_proxy(proxied, http, dense, prefix):
    origin, token = proxied
    base, headers = origin + prefix, {"authorization": f"Bearer {token}"}

    def follow(path):
        assert path.startswith(f"{prefix}/")
        return http.get(origin + path, headers=headers, follow_redirects=True).raise_for_status()

    problem(http.get(f"{base}/v1/jobs"), 401, "unauthorized")
    posted = http.post(f"{base}/v1/jobs", headers=headers, data={"target": TARGET}, files={"model": dense.read_bytes()})
    path = posted.headers["location"]
    until(lambda: follow(f"{path}?wait=50").json()["finished_at"])
    job = follow(path).json()
    listed = follow(f"{prefix}/v1/jobs/?limit=1").json()["jobs"]  # The last slash makes this a redirect.
    assert listed == [job] and follow(f"{path}/result").json()["artifacts"] == job["artifacts"] != []
    for artifact in job["artifacts"]:
        assert len(follow(artifact["url"]).content) == artifact["size"]
    assert f"{prefix}/docs" in problem(http.get(f"{base}/nothing"), 404, "not_found")

    links = re.findall(r"""(?:src=|href=|url: )["'](.*?)["']""", follow(f"{prefix}/docs").text)
    assert f"{prefix}/openapi.json" in links
    for link in links:
        follow(link)
    assert follow(f"{prefix}/openapi.json").json()["servers"] == [{"url": prefix}]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("slash", ["", "/"])
def test_the_page_finds_its_files(proxied, http, prefix, slash):
    page = http.get(proxied[0] + prefix + slash, follow_redirects=True).raise_for_status()
    base = urljoin(str(page.url), "".join(re.findall('<base href="(.*?)"', page.text)))
    files = re.findall(r'<(?:link|script) [^>]*(?:src|href)="(.*?)"', page.text)
    assert {http.get(urljoin(base, name)).status_code for name in files} == {200}


def test_the_command_works_through_the_documented_proxy(proxied, dense, tmp_path):
    origin, token = proxied
    server = "--server", f"{origin}/kiln"
    done = kiln("compile", dense, "--target", TARGET, "--out", tmp_path / "out", *server, KILN_TOKEN=token)
    assert done.returncode == 0, done.stderr
    assert_computes(tmp_path / "out", dense)

    (tmp_path / "large.onnx").write_bytes(bytes(2 << 20))  # By default, nginx takes 1 MiB.
    done = kiln("compile", "large.onnx", "--target", TARGET, "--out", "no", *server, cwd=tmp_path, KILN_TOKEN=token)
    assert "invalid_model" in done.stderr


@pytest.mark.parametrize("prefix", ["kiln", "//kiln.invalid", "https://kiln.invalid/kiln", '/a"b', "/a/../b"])
def test_a_prefix_is_only_a_path(proxied, http, prefix):
    response = http.get(f"{proxied[0]}/tools/kept/docs", headers={"x-forwarded-prefix": prefix})
    assert "X-Forwarded-Prefix" in problem(response, 400, "invalid_request")


def test_a_bad_root_path_is_named(tmp_path):
    done = kiln("serve", "--port", "0", "--root-path", "kiln", cwd=tmp_path)
    assert (done.returncode, "--root-path is 'kiln'" in done.stderr) == (2, True), done.stderr
