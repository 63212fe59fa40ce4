"""The bound on KILN_CACHE_DIR."""

import os

import pytest

from compiler.bundle import cache
from compiler.errors import KilnError
from workers.archive import names_in


@pytest.fixture
def root(tmp_path, monkeypatch):
    """It has three caches of 1 MiB each, from the oldest to the newest, and a file of the user's."""
    root = tmp_path / "cache"
    for name in "tenants/old/drivers/a", "zig/b", "tenants/new/anything/c", "notes/d":
        (root / name).parent.mkdir(parents=True)
        (root / name).write_bytes(os.urandom(1 << 20))
    (root / "tenants/old/link").symlink_to(root / "notes")
    for age, name in enumerate(["tenants/old", ".", "tenants/new"]):
        os.utime(root / name, (age, age))
    monkeypatch.setenv("KILN_CACHE_DIR", str(root))
    return root


@pytest.mark.parametrize(("bound", "kept"), [("4MiB", "abcd"), ("2.5MiB", "bcd"), ("1.5MiB", "cd"), ("0", "d")])
def test_the_caches_that_were_used_longest_ago_are_emptied(root, monkeypatch, bound, kept):
    monkeypatch.setenv("KILN_CACHE_BYTES", bound)
    cache.trim()
    assert {name[-1] for name in names_in(root)} == set(kept)


def test_a_compile_trims_and_its_own_cache_then_stays_until_it_ends(root, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_BYTES", "1.5MiB")
    with cache.in_use():
        assert names_in(root) == ["notes/d", "trimmed", "zig/b"]
        monkeypatch.setenv("KILN_CACHE_BYTES", "0")
        cache.trim()
        assert (root / "zig/b").exists()
    cache.trim()
    assert not (root / "zig").exists()


def test_a_bad_bound_is_named(root, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_BYTES", "plenty")
    with pytest.raises(KilnError, match="KILN_CACHE_BYTES is 'plenty'"), cache.in_use():
        pass
