"""A guarded command starts warm, and nothing that it starts outlives it."""

import os
import signal

import pytest

from tests.app.harness import PATIENCE, environment, is_alive, until
from workers.forkserver import ForkServer
from workers.guard import Command

START_A_CHILD = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid, flush=True)"


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "script.py").write_text("import sys; exec(sys.argv[1])")
    (folder / "warm.py").write_text("import os; importer, uses = os.getpid(), []")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield (server := ForkServer(["warm", "absent"], environment()))
    server.close()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output.txt"


@pytest.fixture
def python(forks, output):
    return lambda script, seconds=PATIENCE: forks.guarded(Command("script", [script], seconds, 256 << 20), output)


@pytest.fixture
def printed(python, output):
    def printed(script):
        with python(script) as process:
            assert process.wait(PATIENCE) == 0, output.read_text()
        return output.read_text().split()

    return printed


def test_modules_are_imported_once_and_no_command_sees_what_another_did(printed, forks):
    script = "import warm; print(warm.importer, len(warm.uses)); warm.uses.append(1)"
    server, uses = printed(script)
    assert printed(script) == [server, uses] == [server, "0"]
    os.kill(int(server), signal.SIGKILL)
    until(lambda: not is_alive(server))
    second, _ = printed(script)
    forks.restart()
    assert len({server, second, printed(script)[0]}) == 3
    until(lambda: not is_alive(second))


def test_a_command_has_no_socket_by_which_to_ask_for_a_fork(printed):
    links = printed("import glob, os; print(*map(os.path.realpath, glob.glob('/proc/self/fd/*')))")
    assert "/dev/null" in links and not any("socket:" in link for link in links)


@pytest.mark.parametrize(
    ("ending", "code"),
    [("pass", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("import os; os.abort()", -signal.SIGABRT)],
)
def test_the_exit_code_is_passed_on_and_strays_are_ended(python, output, ending, code):
    with python(f"{START_A_CHILD}; {ending}") as process:
        assert process.wait(PATIENCE) == code
        until(lambda: not is_alive(int(output.read_text().split()[0])))


def test_leaving_the_block_ends_the_group(python, output):
    with python(f"{START_A_CHILD}; child.wait()") as process:
        child = int(until(output.read_text))
        assert process.wait(0) is None and is_alive(child)
    until(lambda: not is_alive(child))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_group_does_not_outlive_its_guard(python, output, number):
    with python(f"{START_A_CHILD}; child.wait()") as process:
        child = int(until(output.read_text))
        os.kill(os.getpgid(child), number)
        assert process.wait(PATIENCE) == -signal.SIGKILL
        until(lambda: not is_alive(child))


def test_the_deadline_ends_the_command(python):
    with python("while True: pass", seconds=0.2) as process, pytest.raises(TimeoutError):
        process.wait(PATIENCE)


def test_memory_is_limited_for_the_group_as_a_whole(python, output):
    hog = "[sys.executable, '-c', 'import time; held = bytearray([1]) * (100 << 20); time.sleep(600)']"
    starts = "; ".join([f"print(subprocess.Popen({hog}).pid, flush=True)"] * 3)
    with python(f"import os, subprocess; {starts}; os.wait()") as process:
        with pytest.raises(MemoryError):
            process.wait(PATIENCE)
        until(lambda: not any(map(is_alive, output.read_text().split())))
    assert len(output.read_text().split()) == 3


def test_mapped_files_are_free(printed, tmp_path):
    with (tmp_path / "weights").open("wb") as weights:
        weights.truncate(400 << 20)
    mapped = f"mmap.mmap(os.open({weights.name!r}, 0), 0, prot=mmap.PROT_READ)"
    assert printed(f"import mmap, os, time; it = {mapped}; it[::4096]; time.sleep(0.2); print('done')") == ["done"]
