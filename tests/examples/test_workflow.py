"""The example workflow. Its steps that talk to GitHub run here against a stand-in for `gh`."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from compiler.target import PRESETS
from tests.app.harness import ROOT, lacking

FILE = ROOT / "examples/release/workflow.yml"
WORKFLOW = yaml.safe_load(FILE.read_text())
STEPS = [step for job in WORKFLOW["jobs"].values() for step in job["steps"]]
OURS = "SHA256SUMS", "aarch64.placement.json", "aarch64.tar.gz"

# It answers from the file `releases`, which holds what GitHub's API lists, and notes what it is asked to do.
GH = """#!/bin/bash
set -e
has() { jq --exit-status --arg tag "$1" "any(.tag_name == \\$tag and $2)" releases >/dev/null; }
case "$1 $2" in
    "api "*) jq --raw-output "${@: -1}" releases; exit ;;
    "release view") has "$3" true; exit ;;
    "release download") has "$3" '.assets != []' ;;
    "release upload") has "$3" true ;;
    "release create") if has "$3" true; then exit 1; fi ;;
    *) exit 2 ;;
esac
echo "$2 $3" >>done
"""


def release(tag, *assets, draft=False, prerelease=False):
    return {"tag_name": tag, "assets": [{"name": name} for name in assets], "draft": draft, "prerelease": prerelease}


@pytest.fixture
def step(tmp_path):
    """Runs a step for the tag v9, and gives its exit code, what `gh` did, and what later steps get to know."""
    if not shutil.which("jq"):
        lacking("jq")
    (tmp_path / "gh").write_text(GH)
    (tmp_path / "gh").chmod(0o755)
    done, told = tmp_path / "done", tmp_path / "told"
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GITHUB_REF_NAME": "v9", "GITHUB_ENV": told}

    def run(name, releases, **variables):
        if releases is not None:
            (tmp_path / "releases").write_text(json.dumps(releases))
        done.touch()
        told.touch()
        [script] = [it["run"] for it in STEPS if it.get("name", "").startswith(name)]
        exit_code = subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env=settings | variables).returncode
        return exit_code, done.read_text().strip(), told.read_text().strip()

    return run


def test_the_last_release_is_the_newest_that_has_placements(step):
    releases = [
        release("v9", *OURS),
        release("v8"),
        release("v7", "SHA256SUMS", "app.zip"),
        release("v6", *OURS, prerelease=True),
        release("v5", *OURS, draft=True),
        release("v4", *OURS),
        release("v3", *OURS),
    ]
    assert step("Fetch", releases) == (0, "download v4", "LAST=last")


@pytest.mark.parametrize("releases", [[], [release("v8", "app.zip")]], ids=["no release", "none of ours"])
def test_the_first_release_is_compared_with_nothing(step, releases):
    assert step("Fetch", releases) == (0, "", "")


def test_the_comparison_is_not_skipped_if_github_fails(step):
    assert step("Fetch", None)[0] != 0


@pytest.mark.parametrize(("releases", "verb"), [([], "create"), ([release("v9")], "upload")])
def test_the_tag_may_have_its_release_already(step, releases, verb):
    assert step("Publish", releases) == (0, f"{verb} v9", "")


def test_nothing_is_published_until_every_target_has_run_on_its_own_system():
    jobs = WORKFLOW["jobs"]
    runners = {it["target"]: it["runner"] for it in jobs["selftest"]["strategy"]["matrix"]["include"]}
    [targets] = [it["env"]["TARGETS"] for it in STEPS if "TARGETS" in it.get("env", {})]
    assert list(runners) == targets.split()
    for target, runner in runners.items():
        assert runner.replace("ubuntu", "linux").startswith(PRESETS[target].system)
    assert (jobs["selftest"]["needs"], jobs["publish"]["needs"]) == ("compile", "selftest")


@pytest.mark.parametrize(
    ("program", "verdict", "passes"),
    [("selftest", "passed", True), ("selftest.exe", "passed", True), ("selftest", "ran, but compared nothing", False)],
)
def test_a_selftest_must_say_that_it_has_passed(step, tmp_path, program, verdict, passes):
    (tmp_path / "out").mkdir()
    (tmp_path / program).write_text(f"#!/bin/sh\necho {verdict}\n")
    (tmp_path / program).chmod(0o755)
    subprocess.run(["tar", "-czf", "out/any.tar.gz", program], cwd=tmp_path, check=True)
    assert (step("Run the self-test", None, TARGET="any")[0] == 0) == passes


def test_only_windows_and_macos_are_compiled_without_the_gate_of_verification(step, tmp_path):
    (folder := tmp_path / "release").mkdir()
    shutil.copy(FILE.with_name("spec.json"), folder)
    (folder / "release.sh").touch()
    (folder / "spec.x86-64-v3-macos.json").write_text('{"require": "its own"}')
    assert step("Compile", None, TARGETS="aarch64 x86-64-v3-windows x86-64-v3-macos")[0] == 0
    gates = {path.name: json.loads(path.read_text())["require"] for path in folder.glob("spec.*.json")}
    assert gates == {
        "spec.x86-64-v3-windows.json": {"max_memory_bytes": 64 << 20},
        "spec.x86-64-v3-macos.json": "its own",
    }


def test_no_tag_cancels_another():
    """GitHub keeps one waiting run for each concurrency group, and cancels it when the next arrives."""
    assert "github.ref" in WORKFLOW["concurrency"]


def test_it_is_well_formed():
    if not shutil.which("actionlint"):
        lacking("actionlint")
    done = subprocess.run(["actionlint", FILE], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
