"""`kiln package`: what a wheel holds, where it installs, and which bundles have none."""

import base64
import csv
import hashlib
import io
import json
import os
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.metadata import Metadata
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from compiler.bundle.manifest import describe_file
from compiler.bundle.wheel import CannotPackage, Wheel
from tests.app.placements import answer, run
from tests.support import installing
from tests.support.graphs import normal, parse
from tests.support.needs import need_dnnl
from tests.support.running import bundle, oracle

X = normal(2, 16)


def product(seed):
    return parse("(float[n, 16] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(16, 8, seed=seed))


@pytest.fixture(scope="module")
def built():
    with bundle(product(0), name="My__Net", verify={}) as out:
        yield out


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "a bundle")


def package(folder, out, *flags):
    return Path(answer("package", folder, "--wheel", out, *flags)["wheel"])


def refusal(folder, *flags, status=2):
    """Nothing is left behind."""
    out = folder.parent / "dist"
    detail = json.loads(run("package", folder, "--wheel", out, "--json", *flags, status=status))["detail"]
    assert not out.exists()
    return detail


def rewrite_manifest(folder, *added, requires=(), **fields):
    manifest = json.loads((folder / "manifest.json").read_bytes()) | fields
    manifest["requires"] |= requires
    manifest["files"] |= {name: describe_file(folder / name) for name in added}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_wheels_install_and_run_side_by_side(built, tmp_path):
    """The first two have the same library and symbols. The last has oneDNN and state."""
    need_dnnl()
    summing = parse("(float[2, 16] x, float[2, 8] s) => (y, t) { p = MatMul(x, w)  y = Add(p, s)  t = Identity(y) }")
    summing.graph.initializer.extend(product(2).graph.initializer)
    with bundle(product(1), name="My__Net") as twin, bundle(summing, backends=["dnnl"], state={"s": "t"}) as third:
        wheels = [package(built, tmp_path), package(twin, tmp_path, "--name", "twin"), package(third, tmp_path)]
    venv = installing.new_environment(tmp_path / "venv")
    installing.pip(venv, "install", "--no-compile", *wheels)
    listed = json.loads(installing.pip(venv, "list", "--format", "json"))
    assert {each["name"] for each in listed} == {"model", "my-net", "numpy", "twin"}

    script = f"""if True:
        import json, pickle, numpy, My__Net, twin
        from model import Model
        feeds, summing = {{"x": numpy.array({X.tolist()}, "float32")}}, Model()
        models = [My__Net.Model(), pickle.loads(pickle.dumps(twin.Model())), summing, summing]
        print(json.dumps([each.run(None, feeds)[0].tolist() for each in models]))
    """
    got = json.loads(installing.run(venv / "python", "-I", "-c", script, cwd=venv))
    first, second, step = (oracle(product(seed), {"x": X})["y"] for seed in range(3))
    np.testing.assert_allclose(got, [first, second, step, 2 * step], atol=1e-5)
    shutil.rmtree(tmp_path / "venv")


def test_a_wheel_is_valid_and_holds_only_what_runs(folder, tmp_path):
    (folder / "lib").mkdir()
    for stray in "samples.npz", "card.py", "lib/notes.txt":
        (folder / stray).write_text("private")
    path = package(folder, tmp_path / "new/dist", "--version", "v1.02-RC1")
    name, version, _, (tag,) = parse_wheel_filename(path.name)
    assert (name, str(version), tag in sys_tags()) == ("my-net", "1.2rc1", True)
    assert list(path.parent.iterdir()) == [path]

    with zipfile.ZipFile(path) as wheel:
        files, info = {name: wheel.read(name) for name in wheel.namelist()}, "my_net-1.2rc1.dist-info"
    own = "__init__.py", "libMy__Net.so", "model.py", "weights.bin", "manifest.json", "py.typed"
    assert list(files) == [
        *(f"My__Net/{it}" for it in own),
        *(f"{info}/{it}" for it in ("METADATA", "WHEEL", "RECORD")),
    ]
    metadata = Metadata.from_email(files[f"{info}/METADATA"])
    assert (metadata.name, metadata.version, list(map(str, metadata.requires_dist))) == (name, version, ["numpy"])
    assert f"Tag: {tag}\n" in files[f"{info}/WHEEL"].decode()
    *rows, last = csv.reader(files.pop(f"{info}/RECORD").decode().splitlines())
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}
    assert rows == [[name, f"sha256={digests[name].rstrip('=')}", str(len(data))] for name, data in files.items()]
    assert last == [f"{info}/RECORD", "", ""]


def test_the_same_bundle_gives_the_same_bytes_and_another_a_new_version(built, folder, tmp_path):
    os.utime(folder / "weights.bin", (1e9, 1e9))
    (folder / "model.py").chmod(0o700)
    (folder / "selftest.bin").unlink()
    first, second = package(built, tmp_path / "first"), package(folder, tmp_path / "second")
    assert (first.name, first.read_bytes()) == (second.name, second.read_bytes())
    (folder / "weights.bin").write_bytes(b"retrained")
    rewrite_manifest(folder, "weights.bin")
    assert Wheel.of(folder).version != Wheel.of(built).version


def test_large_files_are_streamed_and_get_zip64(folder, tmp_path, monkeypatch):
    os.truncate(folder / "weights.bin", 32 << 20)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1 << 20)
    tracemalloc.start()
    with (tmp_path / "wheel").open("wb") as file:
        Wheel.of(folder).write(file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with zipfile.ZipFile(tmp_path / "wheel") as wheel:
        assert wheel.testzip() is None and wheel.getinfo("My__Net/weights.bin").extract_version == 45
    assert peak < 8 << 20


@pytest.mark.parametrize(
    ("target", "library", "tag"),
    [
        ("aarch64", "libmodel.so", "manylinux_2_28_aarch64"),
        ("x86-64-v3-musl", "libmodel.so", "musllinux_1_2_x86_64"),
        ("x86-64-v3-windows", "model.dll", "win_amd64"),
        ("aarch64-macos", "libmodel.dylib", "macosx_11_0_arm64"),
        ("x86-64-v3-macos", "libmodel.dylib", "macosx_11_0_x86_64"),
    ],
)
def test_the_tag_and_the_library_follow_the_target(target, library, tag):
    with bundle(parse("(float[1] x) => (float[1] y) { y = Neg(x) }"), target=target) as out:
        wheel = Wheel.of(out)
    assert wheel.file_name.endswith(f"-py3-none-{tag}.whl")
    assert set(wheel.members) == {"__init__.py", "manifest.json", "model.py", "weights.bin", library}


def test_a_wheel_states_what_its_libraries_and_types_need(folder):
    (folder / "lib").mkdir()
    (folder / "lib/libnew.so").write_bytes(b"\0GLIBC_2.4\0GLIBC_2.34\0GLIBC_2.2.5\0GLIBCXX_3.4.30\0")
    needs, narrow = {"libraries": ["libgomp.so.1"]}, [{"input": {"dtype": "bfloat16"}}]
    rewrite_manifest(folder, "lib/libnew.so", links=["lib/libnew.so"], state=narrow, requires=needs)
    (wheel := Wheel.of(folder, version="1")).write(file := io.BytesIO())
    metadata = Metadata.from_email(zipfile.ZipFile(file).read("my_net-1.dist-info/METADATA"))
    assert wheel.platform.startswith("manylinux_2_34_") and metadata.requires_external == ["libgomp.so.1"]
    assert [each.name for each in metadata.requires_dist] == ["numpy", "ml-dtypes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--name", "class"), "a keyword or a standard module"),
        (("--name", "json"), "a keyword or a standard module"),
        (("--name", "NumPy_"), "would replace the package numpy"),
        (("--name", "../x"), "must be a letter"),
        (("--version", "1\nName: x"), "is not a version"),
    ],
)
def test_a_name_or_a_version_that_cannot_work_is_refused(folder, flags, message):
    assert message in refusal(folder, *flags)


def test_a_bundle_that_cannot_be_trusted_is_refused(folder):
    assert (
        "cannot be put in"
        in json.loads(run("package", folder, "--wheel", folder / "model.py", "--json", status=2))["detail"]
    )
    (folder / "verification.json").write_text('{"status": "failed", "reason": "y is off."}')
    assert "failed its verification. y is off." in refusal(folder, status=3)
    (folder / "weights.bin").write_bytes(b"")
    assert "'weights.bin' has 0 bytes" in refusal(folder, status=3)
    assert "holds no bundle" in refusal(folder / "src")

    (folder.parent / "secret").write_text("private")
    (folder / "lib").mkdir()
    rewrite_manifest(folder, "lib/../../secret")
    with pytest.raises(CannotPackage, match="secret"):  # A worker has no other check of the manifest.
        Wheel.of(folder)
