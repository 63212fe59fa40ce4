"""The tests' cache of objects must never hand out a stale one, since every other test would then prove nothing."""

import ctypes
import os
from unittest.mock import Mock

import pytest

from compiler.bundle import toolchain
from compiler.target import probe_host, resolve_target
from tests.support import object_cache
from tests.support.kernels import compile_library

SOURCES = {
    "answer.c": '#include "outer.h"\n__attribute__((visibility("default"))) int answer(void) { return TENS + 2; }',
    "outer.h": "#include <inner.h>",
    "inner.h": "#define TENS 40",
}


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """It starts an empty cache, and counts the compiles that reach zig."""
    monkeypatch.setattr(toolchain, "_zig", toolchain._zig)
    monkeypatch.setattr(object_cache, "_uncached", zig := Mock(wraps=object_cache._uncached))
    object_cache.install(tmp_path / "objects")
    return lambda: sum("-c" in call.args for call in zig.call_args_list)


def test_only_the_same_sources_headers_and_flags_are_served_from_the_cache(compiles, tmp_path):
    changes = [{}, {}, {"inner.h": "#define TENS 50"}, {"answer.c": SOURCES["answer.c"].replace("2", "3")}]
    found = []
    for number, changed in enumerate(changes):
        compile_library(SOURCES | changed, probe_host(), library := tmp_path / f"{number}.so")
        found.append((ctypes.CDLL(library).answer(), compiles()))
    assert found == [(42, 1), (42, 1), (52, 2), (43, 3)]
    compile_library(SOURCES, resolve_target({"kind": "cpu", "arch": probe_host().attrs.arch}), tmp_path / "plain.so")
    assert compiles() == 4


def test_trimming_keeps_what_was_used_last(tmp_path):
    for name, used in {"a": 3, "b": 1, "c": 2}.items():
        (tmp_path / f"{name}.built").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}.built", (used, used))
    object_cache.trim(tmp_path, most_bytes=25)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c"]
