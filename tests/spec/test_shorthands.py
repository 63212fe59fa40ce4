"""What people type for a target or a size, in a form or on the command line, and what they are told if it is wrong."""

import pytest

from app.specs import merge_spec, spell_range
from compiler.errors import InvalidSpec
from compiler.spec import parse_spec


def spec_of(target, *dims):
    return parse_spec(merge_spec({}, target=target, dims=dims))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('["x86-64-v2","x86-64-v3"]', "x86-64-v2,x86-64-v3"),
        (' [{"preset": "x86-64-v3"}, "x86-64-v2"]\n', "x86-64-v2,x86-64-v3"),
        ('"aarch64"', "aarch64"),
    ],
)
def test_a_target_may_be_any_json_that_a_spec_takes(typed, meant):
    assert spec_of(typed) == spec_of(meant)


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        *((name, "x86-64-v2") for name in ("x86_64", "x86-64", "x86", "AMD64", "x64", "x86-64-v1", "x86-64-v5")),
        ("x86_64-unknown-linux-gnu", "x86-64-v2"),
        ("x86_64-linux-musl", "x86-64-v2-musl"),
        ("x86_64_v3", "x86-64-v3"),
        ("x86-64-v3-linux", "x86-64-v3"),
        ("x86-64-v4vnni", "x86-64-v4-vnni"),
        *((name, "aarch64") for name in ("linux/arm64", "graviton", "graviton1", "raspberry-pi-3")),
        ("wasm", "wasm32"),
        *((name, "x86-64-v2-windows") for name in ("x86_64-pc-windows-msvc", "win-amd64", "x64-mingw")),
        ("windows-x86-64-v3", "x86-64-v3-windows"),
        *((name, "aarch64-macos") for name in ("arm64-apple-darwin", "macos-arm64")),
    ],
)
def test_a_suggested_target_needs_no_more_of_the_cpu_than_was_named(typed, suggested):
    with pytest.raises(InvalidSpec, match=f"Did you mean '{suggested}'"):
        spec_of(typed)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        (["x86_64"], "For a newer one.*'x86-64-v3'"),
        (["pentium"], "Choose from 'x86-64-v2'"),
        (["probed.json"], r'--target "\$\(cat FILE\)"'),
        (["['x86-64-v2']"], "The target is not JSON.*double quotes"),
        (["aarch64", "L=[1,8]"], "MIN..MAX"),
        (["aarch64", "batch=1,L=1..8"], "Repeat --dim"),
        (["aarch64", "batch=@1,L=1.."], "Repeat --dim"),
        (["aarch64", "L="], "MIN..MAX"),
        (["aarch64", "L=8@4"], "@TYPICAL may follow a range"),
        (["aarch64", "L=..8@9"], "typical is 9"),
    ],
)
def test_a_slip_is_named(typed, hint):
    with pytest.raises(InvalidSpec, match=hint):
        spec_of(*typed)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1..8", {"min": 1, "max": 8}),
        ("1..", {"min": 1}),
        ("..8", {"max": 8}),
        ("..", {}),
        ("@4", {"typical": 4}),
        ("2..@4", {"min": 2, "typical": 4}),
        ("..8@0", {"max": 8, "typical": 0}),
    ],
)
def test_a_range_may_leave_out_any_part_and_is_written_as_it_is_read(typed, meant):
    fields = merge_spec({"shapes": {"y": []}}, target="aarch64", dims=[f"a=b={typed}"], shapes=[f"x=3, {typed}", "s="])
    assert (fields["dims"], fields["shapes"]) == ({"a=b": meant}, {"y": [], "x": [3, meant], "s": []})
    assert spell_range(parse_spec(fields).dims["a=b"]) == typed


@pytest.mark.parametrize("typed", ["1,3", "x=1,,3", "x=[1,3]", "x=1x3"])
def test_a_malformed_shape_is_named(typed):
    with pytest.raises(InvalidSpec, match="is not INPUT=SIZE,SIZE"):
        merge_spec({}, target="aarch64", shapes=[typed])


def test_json_inside_a_string_is_not_split_at_its_commas():
    with pytest.raises(InvalidSpec, match="JSON inside a string"):
        parse_spec({"target": '["x86-64-v2","x86-64-v3"]'})
