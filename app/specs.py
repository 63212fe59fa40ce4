"""Shorthands for parts of a spec, which the form and the command line lay over the spec's JSON."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.errors import InvalidSpec
from compiler.spec.text import read_value

MAX_DEPTH = 64
MAX_VALUES = 20_000


def merge_spec(fields: Mapping[str, Any], *, target: str | None, dims: Sequence[str] = ()) -> dict[str, Any]:
    """Lays `target` and `dims` over a spec's `fields`.

    `target` is names of presets, or JSON. Each of `dims` is `NAME=SIZE` or `NAME=MIN..MAX`.
    """
    merged = dict(fields)
    if target is not None:
        merged["target"] = _target(target)
    if dims and isinstance(bound := merged.get("dims", {}), dict):  # Anything else is for validation to refuse.
        merged["dims"] = bound | dict(map(_dim, dims))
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


def _dim(text: str) -> tuple[str, int | dict[str, int]]:
    match = re.fullmatch(r"(.+)=\s*(\d{1,18})(?:\.\.(\d{1,18}))?\s*", text)
    if match is None:
        raise InvalidSpec(f"--dim {text!r} is not NAME=SIZE or NAME=MIN..MAX, as in batch=1 or length=1..256.")
    name, low, high = match.groups()
    if re.search(r"=[\d.]+[,; ]", name):
        raise InvalidSpec(
            f"--dim {text!r} has several sizes. Repeat --dim for each, as in --dim batch=1 --dim length=8."
        )
    return name.strip(), int(low) if high is None else {"min": int(low), "max": int(high)}
