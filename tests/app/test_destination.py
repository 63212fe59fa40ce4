"""What `--out` holds after a compile, given what it held before."""

import errno
import json
import os
from itertools import count
from pathlib import Path

import pytest

from app.cli.destination import delivering
from compiler.errors import DiskFull, GateFailed, InvalidModel
from tests.bundle.test_build import contents
from workers.archive import names_in
from workers.errors import InvalidRequest


def deliver(out, *names, error=None):
    with delivering(out) as delivery:
        folder = delivery.folder
        manifest = {"compiler": {"name": "tensorkiln"}, "files": dict.fromkeys(names)}
        for name in (*names, "manifest.json", "selftest"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(manifest))
        if error:
            raise error("The compile failed.")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    deliver(tmp_path, "libold.so", "src/old.c", "weights.bin")
    return tmp_path


def test_a_bundle_replaces_the_last_without_disturbing_its_readers(out):
    with (out / "weights.bin").open() as mapped:
        deliver(out, "libnew.so", "weights.bin")
        assert "libold.so" in mapped.read()
    assert sorted(it.name for it in out.iterdir()) == [
        "libnew.so",
        "manifest.json",
        "notes.txt",
        "selftest",
        "weights.bin",
    ]


def test_reports_of_a_failure_lie_apart_from_the_bundle_until_the_next_one(out):
    before = contents(out)
    for reports in (["placement.json", "verification.json"], ["placement.json"]):
        with pytest.raises(GateFailed) as caught:
            deliver(out, "libnew.so", *reports, error=GateFailed)
        assert f"reports are in {str(out / 'kiln-reports')!r}" in caught.value.detail
        assert before.items() <= contents(out).items()
        assert sorted(contents(out).keys() - before) == [f"kiln-reports/{name}" for name in reports]
    deliver(out, "libnew.so")
    assert not (out / "kiln-reports").exists()


def test_a_failure_with_no_report_changes_nothing(out):
    before = names_in(out)
    with pytest.raises(InvalidModel):
        deliver(out, "libnew.so", error=InvalidModel)
    assert names_in(out) == before


def test_a_file_of_the_users_is_never_overwritten(out):
    with pytest.raises(InvalidRequest, match=r"notes\.txt"):
        deliver(out, "notes.txt")
    assert (out / "notes.txt").read_text() == "mine" and (out / "libold.so").exists()


def test_a_file_where_a_folder_must_go_stops_the_replacement_and_is_kept(out):
    before = contents(out)
    with pytest.raises(InvalidRequest, match=r"notes\.txt"):
        deliver(out, "libnew.so", "notes.txt/inner.c")
    assert contents(out) == before


NEW = "libnew.so", "lib/carried.so", "weights.bin"


def strike_at_rename(patch, number, strike):
    renames, rename = count(), Path.replace
    patch.setattr(Path, "replace", lambda *paths: strike() if next(renames) == number else rename(*paths))


@pytest.mark.parametrize(
    ("raised", "reported"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Full"), DiskFull)]
)
def test_a_replacement_that_fails_at_any_step_leaves_the_old_bundle(out, monkeypatch, raised, reported):
    def fail():
        raise raised

    before, paths = contents(out), set(out.rglob("*"))
    for number in count():
        with monkeypatch.context() as patch:
            strike_at_rename(patch, number, fail)
            try:
                deliver(out, *NEW)
                break
            except reported:
                assert (contents(out), set(out.rglob("*"))) == (before, paths)
    assert number > len(NEW) and set(NEW) < set(names_in(out))


def test_a_replacement_that_is_killed_at_any_step_is_undone_by_the_next_compile(out, monkeypatch):
    def visible():
        return {name: data for name, data in contents(out).items() if not name.startswith(".kiln-")}

    before = visible()
    for number in count():
        if not (child := os.fork()):
            try:
                strike_at_rename(monkeypatch, number, lambda: os._exit(9))
                deliver(out, *NEW)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        assert visible() == before or "manifest.json" not in visible()
        with pytest.raises(InvalidModel):
            deliver(out, error=InvalidModel)
        assert visible() == before
    assert number > len(NEW) and set(NEW) < set(names_in(out))
