"""Stored files, and the archive of a bundle."""

import hashlib
import io
import os
import random
import tarfile

import pytest

from workers.archive import names_in, pack, unpack
from workers.files import Blob, Files


@pytest.mark.parametrize("size", [0, 100, 12 << 20])
def test_a_file_is_stored_once_under_its_digest(tmp_path, size):
    files, content = Files(tmp_path.as_uri()), random.Random(0).randbytes(size)
    blobs = {files.add(io.BytesIO(content)) for _ in range(2)}
    assert blobs == {Blob(sha256 := hashlib.sha256(content).hexdigest(), size)}
    assert files.read(sha256) == content
    assert len(names_in(tmp_path)) == 1


def test_an_archive_depends_only_on_names_and_contents(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/model.c").write_text("int x;")
    pack(tmp_path, first := io.BytesIO())
    os.utime(tmp_path / "src/model.c", (1, 1))
    (tmp_path / "src/model.c").chmod(0o600)
    pack(tmp_path, second := io.BytesIO())
    assert first.getvalue() == second.getvalue()


@pytest.mark.parametrize(("name", "kind"), [("../outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)])
def test_only_plain_files_inside_are_unpacked(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type = kind
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(member)
    with pytest.raises(tarfile.ExtractError):
        unpack(io.BytesIO(archive.getvalue()), tmp_path / "bundle")
    assert not any(tmp_path.iterdir())
