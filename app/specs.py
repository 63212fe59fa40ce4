"""Shorthands for parts of a spec, which the form and the command line lay over the spec's JSON."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.errors import InvalidSpec
from compiler.spec import Range
from compiler.spec.text import read_value

MAX_DEPTH = 64
MAX_VALUES = 20_000

_RANGE = re.compile(r"(?:(?P<min>\d{1,18})?\.\.(?P<max>\d{1,18})?)?(?:@(?P<typical>\d{1,18}))?")
_FORMS = "A size is a number, or MIN..MAX with either end optional. @TYPICAL may follow a range, or stand alone."


def merge_spec(
    fields: Mapping[str, Any], *, target: str | None, dims: Sequence[str] = (), shapes: Sequence[str] = ()
) -> dict[str, Any]:
    """Lays `target`, `dims` and `shapes` over a spec's `fields`.

    `target` is names of presets, or JSON. Each of `dims` is `NAME=SIZE`, and each of `shapes` is `INPUT=SIZE,SIZE,...`.
    """
    merged = dict(fields)
    if target is not None:
        merged["target"] = _target(target)
    for section, given in ("dims", dict(map(_dim, dims))), ("shapes", dict(map(_shape, shapes))):
        if given and isinstance(before := merged.get(section, {}), dict):  # Anything else is for validation to refuse.
            merged[section] = before | given
    # Validation could report an error for every value. Constants do not count, since any JSON is valid there.
    if _count_values(merged) - _count_values(merged.get("constants")) > MAX_VALUES:
        raise InvalidSpec(f"The spec has over {MAX_VALUES} keys and values outside `constants`.")
    return merged


def looks_like_a_file(text: str) -> bool:
    """Whether somebody has given a file's name where its content belongs."""
    return re.fullmatch(r'@.+|[^{\["=\n]{1,255}\.(json|ya?ml|txt)', text, re.IGNORECASE) is not None


def _target(text: str) -> Any:
    if text.lstrip().startswith(("{", "[", '"')):
        return read_value(text, "target")
    if looks_like_a_file(text):
        raise InvalidSpec(
            f"The target {text!r} is a file's name, where its content belongs. With curl, write `-F target=@FILE`, "
            'and with kiln, `--target "$(cat FILE)"`.'
        )
    return text


def _count_values(value: Any, depth: int = 0) -> int:
    """Counts the keys and values in `value`.

    Refuses lone surrogates and deep nesting, which JSON can express but which could not be written back.
    """
    if depth > MAX_DEPTH:
        raise InvalidSpec(f"The spec is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, str) and re.search(r"[\ud800-\udfff]", value):
        raise InvalidSpec(f"The spec holds {value!r}, which is not valid Unicode.")
    parts = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(_count_values(part, depth + 1) for part in parts)


def spell_range(dim: Range) -> str:
    """Writes a range as `--dim` takes it."""
    span = "" if dim.min == 0 and dim.max is None else f"{dim.min or ''}..{'' if dim.max is None else dim.max}"
    return (span or "..") if dim.typical is None else f"{span}@{dim.typical}"


def _size(text: str) -> int | dict[str, int] | None:
    """Reads a number or a range, and returns None for anything else."""
    if re.fullmatch(r"\d{1,18}", text):
        return int(text)
    match = _RANGE.fullmatch(text) if text else None
    return {field: int(digits) for field, digits in match.groupdict().items() if digits} if match else None


def _dim(text: str) -> tuple[str, int | dict[str, int]]:
    name, _, value = (part.strip() for part in text.rpartition("="))
    if not name or (size := _size(value)) is None:
        raise InvalidSpec(f"--dim {text!r} is not NAME=SIZE, as in batch=1, length=1..256 or length=@128. {_FORMS}")
    if re.search(r"=[\d.@]+[,; ]", name):
        raise InvalidSpec(
            f"--dim {text!r} has several sizes. Repeat --dim for each, as in --dim batch=1 --dim length=8."
        )
    return name, size


def _shape(text: str) -> tuple[str, list[int | dict[str, int] | None]]:
    """A scalar has nothing after the equals sign."""
    name, _, value = (part.strip() for part in text.rpartition("="))
    sizes = [_size(entry.strip()) for entry in value.split(",")] if value else []
    if not name or None in sizes:
        raise InvalidSpec(f"--shape {text!r} is not INPUT=SIZE,SIZE,..., as in image=1..8,3,..,@224. {_FORMS}")
    return name, sizes
