"""Named targets, and the ways in which a spec can state one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from compiler.errors import InvalidSpec
from compiler.target.kinds import AMX, ARM_DOTS, SYSTEMS, X86_LEVELS, CpuAttrs, Target, checked_attrs, x86_level

MOST_LEVELS = 6


def _x86(level: str, l2_bytes: int, *more: str) -> Target:
    features = [feature for name, added in X86_LEVELS.items() if name <= level for feature in added]
    return Target("cpu", CpuAttrs(arch="x86_64", features=tuple(sorted([*features, *more])), l2_bytes=l2_bytes))


def _arm(l1_bytes: int, l2_bytes: int, *more: str) -> Target:
    features = tuple(sorted([*more, "neon"]))
    return Target("cpu", CpuAttrs(arch="aarch64", features=features, l1_bytes=l1_bytes, l2_bytes=l2_bytes))


# A preset that is named after instructions never gains a feature. One that is named after a CPU may gain that CPU's.
_LINUX = {
    "x86-64-v2": _x86("x86-64-v2", 256 << 10),
    "x86-64-v3": _x86("x86-64-v3", 512 << 10),
    "x86-64-v3-vnni": _x86("x86-64-v3", 1 << 20, "avxvnni"),
    "x86-64-v4": _x86("x86-64-v4", 1 << 20),
    "x86-64-v4-vnni": _x86("x86-64-v4", 1 << 20, "avx512vnni"),
    "x86-64-v4-bf16": _x86("x86-64-v4", 1 << 20, "avx512vnni", "avx512bf16"),
    "x86-64-v4-amx": _x86("x86-64-v4", 2 << 20, "avx512vnni", "avx512bf16", *AMX),
    "aarch64": _arm(32 << 10, 512 << 10),
    "aarch64-dotprod": _arm(32 << 10, 512 << 10, "dotprod"),
    "aarch64-i8mm": _arm(64 << 10, 1 << 20, *ARM_DOTS),
    "graviton2": _arm(64 << 10, 1 << 20, "dotprod"),
    "graviton3": _arm(64 << 10, 1 << 20, *ARM_DOTS),
    "graviton4": _arm(64 << 10, 2 << 20, *ARM_DOTS),
    "raspberry-pi-4": _arm(32 << 10, 256 << 10),  # Its four cores share 1 MiB.
    "raspberry-pi-5": _arm(64 << 10, 512 << 10, "dotprod"),
    "riscv64": Target("cpu", CpuAttrs(arch="riscv64")),
}
_MACS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")


def _under(system: str, linux: Target) -> Target:
    return replace(linux, attrs=linux.attrs.model_copy(update={"system": system, "libc": SYSTEMS[system].libcs[0]}))


PRESETS = {
    **_LINUX,
    "wasm32": Target("cpu", CpuAttrs(arch="wasm32", features=("simd128",))),
    **{f"{name}-musl": it.on_linux("musl") for name, it in _LINUX.items()},
    **{f"{name}-windows": _under("windows", it) for name, it in _LINUX.items() if it.attrs.arch == "x86_64"},
    **{f"{name}-macos": _under("macos", _LINUX[name]) for name in _MACS},
    # Every Apple CPU has the dot product, and from the M2 on the matrix instructions. The caches are a small core's.
    "aarch64-macos": _under("macos", _arm(64 << 10, 1 << 20, "dotprod")),
    "aarch64-i8mm-macos": _under("macos", _arm(64 << 10, 1 << 20, *ARM_DOTS)),
}

# Other tools use these names for architectures and systems. They serve only to suggest a preset.
_ARCH_NAMES = {"x86": "x86_64", "x64": "x86_64", "amd64": "x86_64", "arm64": "aarch64"}
_SUFFIX_NAMES = {"-macos": "mac|darwin|apple|osx", "-windows": "win|mingw|msvc", "-musl": "musl"}


def resolve_target(given: str | Mapping[str, Any] | Sequence[Any]) -> Target:
    """Reads a preset's name, `{"preset": name, overrides}`, `{"kind": "cpu", attrs}`, or several x86 levels: a list of
    those, or names with commas between them."""
    if isinstance(given, str):
        if given.lstrip().startswith(("[", "{")):
            raise InvalidSpec("The target is JSON inside a string. Write the list or object itself, with no quotes.")
        return _combine_levels([{"preset": name} for name in given.split(",")])
    if not isinstance(given, Mapping):
        return _combine_levels(given)
    lowest = dict(given)
    if not isinstance(higher := lowest.pop("higher_levels", []), list | tuple):
        raise InvalidSpec("higher_levels must be a list of targets.")
    return _combine_levels(
        [lowest, *({"kind": "cpu", **each} if isinstance(each, Mapping) else each for each in higher)]
    )


def level_name(level: Target) -> str:
    """The name of the preset with the same features, or else a name such as `x86-64-v2+avx`."""
    base, extras = x86_level(level)
    same = (name for name, preset in _LINUX.items() if preset.attrs.features == level.attrs.features != ())
    return next(same, "+".join([base, *extras]))


def _combine_levels(given: Sequence[Any]) -> Target:
    if not 1 <= len(given) <= MOST_LEVELS:
        raise InvalidSpec(f"The target lists {len(given)} levels; it can list from 1 to {MOST_LEVELS}.")
    lowest, *higher = levels = sorted(map(_resolve_level, given), key=_level_order)
    if not higher:
        return lowest
    if others := sorted({level.attrs.arch for level in levels} - {"x86_64"}):
        raise InvalidSpec(f"One library can hold several levels only of x86-64. Compile for {others[0]} separately.")
    if len(systems := sorted({level.system for level in levels})) > 1:
        raise InvalidSpec(f"The levels of one library are for one system, and these are for {' and '.join(systems)}.")
    if len({level.attrs.libc for level in levels}) > 1:
        raise InvalidSpec("The levels of one library have one libc. Name musl for all of them, or for none.")
    for below, level in zip(levels, higher):
        if below.attrs.features == level.attrs.features:
            raise InvalidSpec(f"The target lists the level {level_name(level)} twice.")
        if not set(lowest.attrs.features).issubset(level.attrs.features):
            names = f"{level_name(lowest)} and {level_name(level)}"
            raise InvalidSpec(f"Neither of {names} includes the other. Also list a level that is below both.")
    return replace(lowest, higher=tuple(level.attrs for level in higher))


def _level_order(level: Target) -> tuple[int, int, tuple[str, ...]]:
    """The key that sorts levels: by the width of their vectors, and then by their number of features."""
    return level.vector_bytes, len(level.attrs.features), level.attrs.features


def _resolve_level(given: Any) -> Target:
    if not isinstance(given, str | Mapping):
        raise InvalidSpec(f"A level is a preset's name or an object, and not {given!r}.")
    attrs = {"preset": given} if isinstance(given, str) else dict(given)
    preset, kind = attrs.pop("preset", None), attrs.pop("kind", None)
    if preset is None and kind is None:
        raise InvalidSpec('A target needs a "preset" or a "kind", as in {"preset": "x86-64-v3"}.')
    if kind not in (None, "cpu"):
        raise InvalidSpec(f"The target's kind is {kind!r}; it must be 'cpu'. Other hardware goes under `devices`.")
    if preset is not None:
        implied = {"system", "libc"} if attrs.keys() & {"system", "libc"} else None  # Either decides the other.
        attrs = _preset(str(preset)).attrs.model_dump(exclude=implied) | attrs
    checked = checked_attrs(CpuAttrs, attrs, "A cpu target", ["preset", "kind"])
    return Target("cpu", checked.model_copy(update={"features": tuple(sorted(set(checked.features)))}))


def _preset(name: str) -> Target:
    key = name.strip().lower()
    if key == "host":
        raise InvalidSpec(
            "The target 'host' would mean whichever worker takes the job. Run `kiln probe` on the machine that "
            "will run the model and pass what it prints, or use `kiln compile --target host` there."
        )
    if key not in PRESETS:
        raise InvalidSpec(f"There is no target {name!r}. {_suggestion(key)}")
    return PRESETS[key]


def _suggestion(name: str) -> str:
    """Suggests the preset whose name `name` contains, or else the lowest preset of the nearest architecture. The
    closest spelling may need more of the CPU, as x86-64-v4 does for `x86_64`, and its library would not load."""
    suffixes = (suffix for suffix, words in _SUFFIX_NAMES.items() if re.search(words, name) and "wasm" not in name)
    suffix, typed = next(suffixes, ""), _without_punctuation(name)
    own = (it for it in PRESETS if (it.endswith(suffix) if suffix else not it.endswith(tuple(_SUFFIX_NAMES))))
    presets = {_without_punctuation(preset.removesuffix(suffix)): preset for preset in own}
    if held := [letters for letters in presets if letters in typed]:
        return f"Did you mean {presets[max(held, key=len)]!r}?"
    archs = _ARCH_NAMES | {letters: PRESETS[preset].attrs.arch for letters, preset in presets.items()}
    near = [letters for letters in archs if letters in typed] or get_close_matches(typed, archs, n=1)
    if not (alike := [repr(it) for it in presets.values() if near and PRESETS[it].attrs.arch == archs[near[0]]]):
        return f"Choose from {', '.join(map(repr, presets.values()))}."
    lowest, *others = alike
    faster = f" It asks the least of a CPU. For a newer one, choose from {', '.join(others)}." if others else ""
    return f"Did you mean {lowest}?{faster}"


def _without_punctuation(name: str) -> str:
    return re.sub(r"[\W_]", "", name)
