import re
import shutil
import struct
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xxhash

from compiler.bundle import build
from compiler.bundle.load import load_model
from compiler.bundle.weights import dense_chunks, write_weights
from compiler.errors import CompilerBug
from compiler.link.memory import Weight
from compiler.runtime import Model
from tests.bundle import toy


def weight(offset, array):
    return Weight(offset, array.nbytes, lambda: array)


def test_the_file_is_laid_out_as_documented(tmp_path):
    first, second = np.arange(6, dtype=np.int16).reshape(2, 3).T, np.array(1.5)
    known = write_weights({"wide": [weight(64, second), weight(0, first)], "none": []}, tmp_path / "weights.bin")
    data = (tmp_path / "weights.bin").read_bytes()
    assert struct.unpack_from("<8sIIQ32s", data) == (b"KILNWGTS", 1, 2, len(data), known.digest)
    table = [(name.rstrip(b"\0"), *place) for name, *place in struct.iter_unpack("<32sQQ", data[56:152])]
    assert table == [(b"wide", 4096, 128), (b"none", 8192, 0)]
    assert data[4096:4224] == struct.pack("<6h52xd56x", 0, 3, 1, 4, 2, 5, 1.5)
    assert known.checksums == {"wide": xxhash.xxh64_intdigest(data[4096:4224]), "none": xxhash.xxh64_intdigest(b"")}


def test_a_library_finds_its_own_packing_among_others(tmp_path, monkeypatch):
    def with_another_packing(sections, path):
        return write_weights({"other": [weight(128, -toy.TABLE)], **sections}, path)

    monkeypatch.setattr(build, "write_weights", with_another_packing)
    out = toy.build(tmp_path / "bundle")
    assert (out / "weights.bin").stat().st_size > 8192
    toy.assert_right(load_model(out), toy.feeds())


@pytest.mark.parametrize(
    "array", [np.array(True), np.zeros((0, 3)), np.broadcast_to(np.arange(3), (2, 3)), np.arange(1 << 20)[::-1]]
)
def test_chunks_are_row_major(array):
    assert b"".join(dense_chunks(array)) == array.tobytes()


def test_one_weight_is_in_memory_at_a_time(tmp_path):
    each = 32 << 20
    computes = [lambda: np.ones((4096, 2048), np.float32), lambda: np.ones((4096, 2048), np.float32).T] * 2
    tracemalloc.start()
    write_weights({"cpu": [Weight(i * each, each, compute) for i, compute in enumerate(computes)]}, tmp_path / "big")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "big").unlink()
    assert each < peak < 1.5 * each


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([weight(8, toy.TABLE)], "misaligned"),
        ([weight(0, toy.TABLE), weight(64, toy.TABLE)], "overlaps"),
        ([Weight(0, 64, lambda: toy.TABLE)], "has 160 bytes, not 64"),
    ],
)
def test_a_wrong_layout_is_a_compiler_bug(tmp_path, weights, words):
    with pytest.raises(CompilerBug, match=words):
        write_weights({"cpu": weights}, tmp_path / "weights.bin")


def patched(offset, new):
    return lambda data: data[:offset] + new + data[offset + len(new) :]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "damaged"),
        (patched(0, b"version "), "not a Tensorkiln weights file"),
        (patched(8, b"\2"), "has format 2"),
        (patched(24, bytes(32)), "from another build"),
        (patched(56, b"gpu"), "no whole section 'cpu'"),
        (patched(88, struct.pack("<Q", 1 << 40)), "no whole section 'cpu'"),
        (patched(88, struct.pack("<Q", 4096 - 64)), "does not match its checksum"),
        (patched(96, struct.pack("<Q", 320 - 1)), "does not match its checksum"),
        *((patched(4096 + 128 + at, b"\7"), "section 'cpu' does not match its checksum") for at in (0, 9, 18, 31)),
    ],
)
def test_a_damaged_file_is_refused_at_load(toy_bundle, tmp_path, damage, words):
    path = shutil.copytree(toy_bundle, tmp_path / "bundle") / "weights.bin"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RuntimeError, match=words):
        load_model(path.parent)


def test_the_checksum_can_be_skipped(toy_bundle, tmp_path):
    path = shutil.copytree(toy_bundle, tmp_path / "bundle") / "weights.bin"
    path.write_bytes(patched(4096 + 128, (-toy.TABLE).tobytes())(path.read_bytes()))
    toy.assert_right(Model(path.parent, skip_checksum=True), toy.feeds(), -toy.TABLE)


def test_large_weights_are_checked_to_their_end_and_do_not_stay_in_memory(tmp_path):
    large = np.arange(9_000_001, dtype=np.int32)
    linked = replace(toy.linked(), weights=[weight(128, toy.TABLE), weight(320, large)])
    build.build_bundle(linked, toy.spec(), "0" * 64, tmp_path)
    path = tmp_path / "weights.bin"
    with load_model(tmp_path):
        mapping = re.search(
            rf"{re.escape(str(path))}\n.*?^Rss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.S | re.M
        )
        assert int(mapping[1]) * 1024 < large.nbytes / 4
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(RuntimeError, match="does not match its checksum"):
        load_model(tmp_path)
