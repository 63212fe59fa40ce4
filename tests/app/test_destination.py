"""What `--out` holds after a compile, given what it held before."""

import json

import pytest

from app.cli.destination import delivering
from compiler.errors import GateFailed, InvalidModel
from workers.archive import names_in
from workers.errors import InvalidRequest


def deliver(out, *names, error=None):
    with delivering(out) as folder:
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


def test_a_report_of_failure_never_lies_beside_a_library(out):
    with pytest.raises(GateFailed):
        deliver(out, "libnew.so", "placement.json", error=GateFailed)
    assert names_in(out) == ["notes.txt", "placement.json"]


def test_a_failure_with_no_report_changes_nothing(out):
    before = names_in(out)
    with pytest.raises(InvalidModel):
        deliver(out, "libnew.so", error=InvalidModel)
    assert names_in(out) == before


def test_a_file_of_the_users_is_never_overwritten(out):
    with pytest.raises(InvalidRequest, match=r"notes\.txt"):
        deliver(out, "notes.txt")
    assert (out / "notes.txt").read_text() == "mine" and (out / "libold.so").exists()
