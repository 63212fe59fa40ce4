"""The manual's examples run as typed, its links resolve, and the commands that it only names exist.

A page's `sh` blocks, and the `python` blocks that begin with an import, run in order in one shell, in an empty folder
that has examples/. Whatever cannot run there, such as a synopsis, goes in a `text` block.
"""

import os
import re
import shutil
import subprocess
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from app.cli import kiln
from tensorkiln_client import DEFAULT_URL
from tests.app.harness import KILN, PATIENCE, ROOT, Server, environment, lacking
from tests.app.harness import kiln as run_kiln
from tests.support.minilm import download_minilm
from tests.support.needs import emulator_for

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# These would change the environment, outlive the test, or reach something that it did not start.
NOT_FOR_A_TEST = re.compile(
    r"\b(pip|docker|sudo|make(?! -C)|kiln serve|kiln worker)\s|\w+://\S*|localhost|127\.0\.0\.1"
)

# A command that is given no --server would ask whatever listens on port 8000.
FENCE = """
import socket
def connect(self, address, connect=socket.socket.connect):
    if isinstance(address, tuple) and address != ("127.0.0.1", {port}):
        raise SystemExit(f"An example may reach only the test's own service, and not {{address}}.")
    connect(self, address)
socket.socket.connect = connect
"""


@cache
def tokens_of(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def script_of(page):
    steps = []
    for block in tokens_of(page):
        if block.info == "sh":
            steps.append(block.content)
        elif block.info == "python" and block.content.startswith(("import ", "from ")):
            steps.append(f"python - <<'END_OF_BLOCK'\n{block.content}END_OF_BLOCK\n")
    return "".join(steps)


def name_of(page):
    return page.name


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=name_of)
def test_the_examples_run(page, service, tmp_path):
    script = script_of(page)
    commands = re.sub(r"(?m)(^|\s)# .*", "", script.replace(DEFAULT_URL, ""))
    assert not (found := NOT_FOR_A_TEST.search(commands)), f"{found[0]!r} belongs in a text block."
    for program in re.findall(r"\b(?:cc|cmake|curl|node|qemu-aarch64)\b", commands):
        if not shutil.which(program):
            lacking(program)
    if "aarch64" in commands:
        emulator_for("aarch64")

    (tmp_path / "sitecustomize.py").write_text(FENCE.format(port=urlsplit(service.url).port))
    folder = shutil.copytree(ROOT / "examples", tmp_path / "empty/examples").parent
    if page.name == "README.md":  # The page's own download would reach beyond the test.
        (folder / "onnx").mkdir()
        shutil.copy(download_minilm(), folder / "onnx/model.onnx")
    done = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", script.replace(DEFAULT_URL, service.url)],
        cwd=folder,
        env=environment(PATH=f"{KILN.parent}:{os.environ['PATH']}", PYTHONPATH=tmp_path),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    if page.name == "tutorial.md":  # C and Python give the answer that the page shows.
        [shown] = re.findall(r"class \d+, score [\d.]*\d", page.read_text(encoding="utf-8"))
        assert done.stdout.count(shown) == 2, done.stdout


def test_an_example_cannot_reach_another_service(service, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FENCE.format(port=0))
    assert "only the test's own service" in run_kiln("jobs", "--server", service.url, PYTHONPATH=tmp_path).stderr


def anchors_of(page):
    tokens = tokens_of(page)
    headings = [text.content for opening, text in pairwise(tokens) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_the_links_resolve(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or link.fragment in anchors_of(target))

    links = [urlsplit(url) for token in tokens_of(page) if (url := token.attrs.get("href") or token.attrs.get("src"))]
    assert [link.geturl() for link in links if not link.scheme and not resolves(link)] == []


def unknown_words(line):
    """Of each `kiln` or `make` command in the line."""
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    yield from (name for name in re.findall(r"(?:^|&& )make ([a-z][\w-]*)", line) if name not in targets)
    for words in re.findall(r"(?:^|[\s/(])kiln +([^#;&)]*?)(?= \| |[#;&)]|$)", line):
        command, words = command_line(), words.replace("[", " ").replace("]", " ").split()
        while words and hasattr(command, "commands") and words[0][0].islower():
            if (command := command.commands.get(name := words.pop(0))) is None:
                yield name
                return
        flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        yield from (word for word in words if word.startswith("--") and word.partition("=")[0] not in flags)


@cache
def command_line():
    return typer.main.get_command(kiln)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_that_are_named_exist(page):
    code = [it.content for it in tokens_of(page) if it.type in ("code_inline", "code_block") or it.info == "text"]
    lines = "\n".join(code).replace("\\\n", " ").splitlines()
    assert [(line, word) for line in lines for word in unknown_words(line.strip())] == []


def test_a_wrong_command_would_be_noticed():
    lines = (
        "make tset",
        "kiln compiel x",
        "A=1 kiln token create [--tenat NAME] --name x",
        "kiln run b --json | jq --tab",
    )
    assert [word for line in lines for word in unknown_words(line)] == ["tset", "compiel", "--tenat"]
