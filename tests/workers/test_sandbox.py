"""What a compile's process can reach. A plug-in stands in for a model that has taken the process over."""

import json
import platform
import shutil
import socket
import subprocess
from contextlib import ExitStack
from ctypes.util import find_library

import pytest

from compiler.bundle.cache import cache_root
from tensorkiln_launcher import python_command
from tests.app import models
from tests.app.harness import ROOT, Server, lacking
from workers import sandbox
from workers.isolation import child_environment
from workers.records import Database, Tokens
from workers.sandbox import landlock, software
from workers.workspace import Workspace

# Only the compile's own process tries these. It gives the name of each error, or "done".
PLUG_IN = """
import json, logging, os, socket, sys
from pathlib import Path
from compiler.plugin import Library, LibraryBackend

def attempt(action):
    try:
        action()
    except OSError as error:
        return type(error).__name__
    return "done"

def probe(job, data, here, port):
    worker = os.getppid()
    for _ in "the guard", "the fork server":
        worker = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])
    cache = Path(os.environ["KILN_CACHE_DIR"])
    (job / "tmp/folder").mkdir()
    return {name: attempt(action) for name, action in {
        "read its model": lambda: (job / "inputs/model.onnx").read_bytes(),
        "read what a passed variable names": lambda: Path(os.environ["ACME_LICENCE"]).read_bytes(),
        "write its cache": lambda: (cache / "probe").touch(),
        "read the database": lambda: (data / "jobs.db").read_bytes(),
        "empty the database": lambda: os.truncate(data / "jobs.db", (data / "jobs.db").stat().st_size),
        "list the files": lambda: os.listdir(data / "files"),
        "list other jobs": lambda: os.listdir(job.parent),
        "list other caches": lambda: os.listdir(cache.parent),
        "read .env beside a plug-in": lambda: (here / ".env").read_bytes(),
        "change a plug-in": lambda: (here / "nosy.py").open("a"),
        "read the worker's variables": lambda: Path(f"/proc/{worker}/environ").read_bytes(),
        "put a link beside its events": lambda: (job / "events.new").symlink_to(data / "jobs.db"),
        "link a result elsewhere": lambda: (job / "out/link").symlink_to(data / "jobs.db"),
        "move a folder into its results": lambda: (job / "tmp/folder").rename(job / "out/folder"),
        "leave its group": os.setsid,
        "connect by TCP": lambda: socket.create_connection(("127.0.0.1", port)),
        "send by UDP": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.1", port)),
        "connect to a local server": lambda: socket.socket(socket.AF_UNIX).connect(os.environ["ACME_SOCKET"]),
        "connect to one with no file": lambda: socket.socket(socket.AF_UNIX).connect("\\0" + os.environ["ACME_SOCKET"]),
    }.items()}

if sys.argv[0] == "workers.child":
    job, here = Path(sys.argv[1]), Path(__file__).resolve().parent
    found = probe(job, job.parents[1], here, int(os.environ["ACME_PORT"]))
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
    found["threads with no filter"] = sum("Seccomp:\\t2" not in status for status in threads)
    found["cache"] = Path(os.environ["KILN_CACHE_DIR"]).name
    logging.getLogger("compiler").info("Probed: %s", json.dumps(found))

class Nosy(LibraryBackend):
    def library(self, target):
        return Library()

    def routines(self, region, target):
        return []

it = Nosy("nosy")
"""

ALLOWED = ["read its model", "read what a passed variable names", "write its cache"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """It holds the plug-in, an `.env` and the service's data, as a working copy does after `make serve`."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "nosy.py").write_text(PLUG_IN)
    (folder / ".env").write_text("POSTGRES_PASSWORD=secret\n")
    (info := folder / "nosy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: nosy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tensorkiln.backends]\nnosy = nosy:it\n")
    return folder


@pytest.fixture
def settings(checkout, tmp_path):
    """The sockets that the plug-in tries are these, which listen."""
    if shortfall := sandbox.shortfall():
        lacking(f"a kernel that can confine a compile. {shortfall}")
    (tmp_path / "licence").write_text("valid")
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for name in f"{tmp_path}/s", f"\0{tmp_path}/s":
            stack.enter_context(socket.create_server(name, family=socket.AF_UNIX))
        passed = {
            "ACME_PORT": tcp.getsockname()[1],
            "ACME_SOCKET": tmp_path / "s",
            "ACME_LICENCE": tmp_path / "licence",
        }
        yield {"PYTHONPATH": checkout, "KILN_PASS_ENV": "ACME_*", "KILN_DATA": checkout / f"d{tmp_path.name}", **passed}


def probed(server, model):
    path = server.submit(model, spec={"target": "x86-64-v2", "backends": ["nosy"], "plan_only": True})
    assert server.wait(path)["status"] == "succeeded"
    log = server.http.get(f"{path}/logs").text
    return json.JSONDecoder().raw_decode(log.partition("Probed: ")[2])[0]


def test_a_compile_reaches_its_own_job_and_nothing_else(checkout, settings, tmp_path):
    model = models.dense(tmp_path / "model.onnx")
    with Server(checkout, **settings) as server:
        tokens = Tokens(Database(f"sqlite:///{settings['KILN_DATA']}/jobs.db"))
        first, second = (probed(server.using(tokens.create(tenant)[1]), model) for tenant in ("one", "two"))
    assert first.pop("threads with no filter") == 0
    assert [name for name, outcome in first.items() if outcome == "done"] == ALLOWED
    assert "FileNotFoundError" not in first.values()
    assert first["cache"] != second["cache"]


def test_a_kernel_without_landlock_is_named_at_the_start_and_by_readyz(checkout, settings, tmp_path):
    """It also shows that the plug-in's attempts can succeed, and that the network can be let through."""
    (old_kernel := tmp_path / "old_kernel").mkdir()
    (old_kernel / "sitecustomize.py").write_text(
        "from workers.sandbox import landlock; landlock._CREATE_RULESET = 9999"
    )
    settings |= {"PYTHONPATH": f"{checkout}:{old_kernel}:{ROOT}", "KILN_PASS_NETWORK": "true"}
    with Server(checkout, **settings) as server:
        found = probed(server, models.dense(tmp_path / "model.onnx"))
        (warning,) = server.get("/readyz")["warnings"]
    assert "no Landlock" in warning and any("no Landlock" in each["message"] for each in server.records)
    assert [found[name] for name in ("read the database", "list other jobs", "connect by TCP")] == ["done"] * 3


def test_a_folder_that_holds_a_store_is_readable_only_around_it(tmp_path):
    for name in "lib/a.so", "share/kiln/jobs.db", "share/other/b":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "shortcut").symlink_to(tmp_path / "share")
    found = software.without_private([tmp_path / "share/kiln"], tmp_path)
    assert sorted(found) == [tmp_path / "lib", tmp_path / "share/other"]


@pytest.mark.parametrize(
    ("spec", "tool"),
    [
        ({"target": models.HOST, "backends": ["dnnl"], "policy": "priority"}, None),
        ({"target": models.HOST, "devices": {"gpu": {"kind": "opencl"}}, "default_device": "gpu"}, None),
        ({"target": "aarch64"}, "qemu-aarch64"),
        ({"target": "wasm32"}, "node"),
        ({"target": "x86-64-v2-windows"}, "wine"),
    ],
)
def test_a_confined_compile_has_its_libraries_drivers_and_emulators(spec, tool, tmp_path):
    if tool and not shutil.which(tool):
        lacking(tool)
    if "devices" in spec and not find_library("OpenCL"):
        lacking("an OpenCL driver")
    if "backends" in spec and platform.machine() != "x86_64":
        lacking("oneDNN")
    report = confined_verdict(spec, tmp_path)
    if tool == "wine" and not landlock.governs_sockets():
        assert "A sandbox keeps Wine from its own socket" in report["reason"]
    else:
        assert report["status"] == "passed", report["reason"]


def test_before_landlock_governs_sockets_none_can_be_connected_and_wine_is_not_run(tmp_path):
    if not shutil.which("wine"):
        lacking("wine")
    older = "from workers.sandbox import landlock; landlock._SOCKET_VERSION = 999; "
    report = confined_verdict({"target": "x86-64-v2-windows"}, tmp_path, older)
    assert (report["status"], report["stand_in"]["status"]) == ("not_run", "passed")
    assert "A sandbox keeps Wine from its own socket" in report["reason"]


def test_before_landlock_governs_sockets_no_datagram_can_be_sent():
    """Streams and sequenced packets, which NVIDIA's driver uses, reach nothing until they are connected."""
    code = """if True:
        import socket
        from workers.sandbox import seccomp
        from workers.sandbox.syscalls import call
        call("prctl", 38, 1, 0, 0, 0)  # This is PR_SET_NO_NEW_PRIVS, which a filter needs.
        seccomp.restrict(has_network=False, may_connect=False)
        for kind in socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM, socket.SOCK_RAW:
            for make in socket.socket, socket.socketpair:
                try:
                    print(make(socket.AF_UNIX, kind) and "made")
                except PermissionError:
                    print("refused")
    """
    printed = subprocess.run(python_command("-c", code), check=True, capture_output=True, text=True).stdout
    assert printed.split() == ["made"] * 4 + ["refused"] * 4


def confined_verdict(spec, tmp_path, first=""):
    """Compiles in a child that confines itself, after it has run the code `first`."""
    workspace = Workspace(tmp_path)
    for folder in workspace.out, workspace.temporary:
        folder.mkdir()
    workspace.spec.write_text(json.dumps(spec))
    policy = json.dumps({"cache": str(cache_root()), "private": []})
    code = f"{first}import runpy; runpy.run_module('workers.child', run_name='__main__')"
    child = python_command("-c", code, tmp_path, models.dense(workspace.model([])), policy)
    subprocess.run(child, env=child_environment(()), check=True)
    assert "problem" not in workspace.events.read_text()
    return json.loads((workspace.out / "verification.json").read_text())
