"""The spec, and the targets in it."""

import pytest

from compiler.errors import InvalidSpec
from compiler.spec import parse_spec
from compiler.target import PRESETS, host_features, probe_host, resolve_target


@pytest.mark.parametrize(
    ("preset", "keys"),
    [
        ("x86-64-v2", ("x86", "cpu")),
        ("x86-64-v3", ("avx2", "x86", "cpu")),
        ("x86-64-v4", ("avx512", "avx2", "x86", "cpu")),
        ("aarch64", ("neon", "arm", "cpu")),
    ],
)
def test_keys_follow_from_features(preset, keys):
    assert resolve_target(preset).keys == keys


def test_a_preset_can_be_overridden_and_spelt_out():
    target = resolve_target({"preset": "x86-64-v3", "l2_bytes": 2 << 20})
    assert (target.attrs.l2_bytes, target.attrs.features) == (2 << 20, PRESETS["x86-64-v3"].attrs.features)
    assert resolve_target(target.describe()) == target


def test_the_probe_gives_an_explicit_target():
    spec = parse_spec({"target": probe_host().describe()})
    assert set(spec.host.attrs.features) == set(host_features()) != set()


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"target": "x86_64-v3"}, "Did you mean 'x86-64-v3'"),
        ({"target": "host"}, "kiln probe"),
        ({"target": {"preset": "x86-64-v3", "l2": 1}}, "no attribute 'l2'"),
        ({"target": {"kind": "cpu", "arch": "x86_64", "features": ["avx3"]}}, "no feature 'avx3'"),
        ({"dim": {}}, "Unknown field 'dim'. Did you mean 'dims'"),
        ({"dims": {"n": {"min": 9, "max": 2}}}, "dims.n: min is 9, which is above max"),
        ({"dims": {"n": 1.5}}, "dims.n: Input should be a valid integer"),
        ({"dims": {"L": [1, 8]}}, 'dims.L: .*a range such as {"min": 1, "max": 8}'),
        ({"dims": {"L": "1..8"}}, 'dims.L: .*a range such as {"min": 1, "max": 8}'),
        ({"shapes": {"x": [[1, 8], 3]}}, 'shapes.x.0: .*a range such as {"min": 1, "max": 8}'),
        ({"name": "a-b"}, "name: String should match"),
        ({"verify": {"rtoll": 1}}, "Did you mean 'rtol'"),
    ],
)
def test_a_bad_spec_says_what_to_do(fields, advice):
    with pytest.raises(InvalidSpec, match=advice):
        parse_spec({"target": "x86-64-v3", **fields})


@pytest.mark.parametrize(
    "given",
    [
        {"preset": "x86-64-v3", "system": "windows"},
        {"preset": "x86-64-v3-macos", "libc": "ucrt"},
        PRESETS["x86-64-v3-windows"].describe(),
    ],
)
def test_a_targets_system_and_its_libc_imply_each_other(given):
    assert resolve_target(given) == PRESETS["x86-64-v3-windows"]
    assert resolve_target({"preset": "x86-64-v3-windows", "system": "linux"}) == PRESETS["x86-64-v3"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"target": {"preset": "aarch64", "system": "windows"}}, "targets for Windows are x86_64"),
        ({"target": {"preset": "x86-64-v3", "system": "macos", "libc": "musl"}}, "macOS has libsystem"),
        ({"target": {"preset": "x86-64-v3", "system": "plan9"}}, "system: Input should be 'linux'"),
        ({"target": {"preset": "x86-64-v4-amx", "system": "macos"}}, "No Mac has AMX"),
        ({"target": "x86-64-v2-windows,x86-64-v3"}, "for one system, and these are for linux and windows"),
        ({"target": "x86-64-v3-windows", "name": "Aux"}, "name: Windows keeps the name 'Aux'"),
        ({"target": "x86-64-v3-windows", "measure": True}, "measure: .*no compile runs on Windows"),
        ({"target": "aarch64-macos", "require": {"max_latency_ms": 1}}, "measure: .*no compile runs on macOS"),
        ({"target": "aarch64-macos", "tune": {"seconds": 1}}, "tune: .*give its tuning.json as `tuning`"),
    ],
)
def test_what_a_system_cannot_do_is_refused_in_the_spec(fields, words):
    with pytest.raises(InvalidSpec, match=words):
        parse_spec(fields)
