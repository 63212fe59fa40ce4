"""`kiln compile` on a real disk that is too small: a tmpfs, which only that one command sees."""

import json
import subprocess

import pytest

from tests.app.harness import KILN, PATIENCE, environment

MOUNTED = 'mount -t tmpfs -o size="$1" none small && shift && exec "$@"'


def on_a_small_disk(size, *command, cwd, **settings):
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNTED, "sh", size, *command]
    return subprocess.run(words, cwd=cwd, env=environment(**settings), capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("out", "variable", "size"),
    [
        ("small/out", None, "4k"),
        ("small/out", None, "200k"),
        ("out", "TMPDIR", "16k"),
        ("out", "KILN_CACHE_DIR", "64k"),
    ],
)
def test_a_full_disk_is_called_one(dense, tmp_path, out, variable, size):
    (tmp_path / "small").mkdir()
    if on_a_small_disk(size, "true", cwd=tmp_path).returncode:
        pytest.skip("This machine lets no process mount a disk of its own.")
    settings = {variable: tmp_path / "small"} if variable else {}
    done = on_a_small_disk(size, KILN, "compile", dense, "--out", out, "--json", cwd=tmp_path, **settings)
    problem = json.loads(done.stdout)
    assert (done.returncode, problem["code"]) == (4, "disk_full"), done.stderr
    assert str(tmp_path / "small") in problem["detail"] and "fault in Tensorkiln" not in done.stderr
