"""Shorthands for parts of a spec, which the form and the command line lay over the spec's JSON."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.errors import InvalidSpec
from compiler.spec import read_json

MAX_DEPTH = 64


def merge_spec(fields: Mapping[str, Any], *, target: str | None, dims: Sequence[str] = ()) -> dict[str, Any]:
    """`target` is a preset's name or a JSON object. Each of `dims` is `NAME=SIZE` or `NAME=MIN..MAX`."""
    merged = dict(fields)
    if target is not None:
        merged["target"] = read_json(target) if target.lstrip().startswith("{") else target
    if dims and isinstance(bound := merged.get("dims", {}), dict):  # Anything else is for validation to refuse.
        merged["dims"] = bound | dict(map(_dim, dims))
    _check_writable(merged)
    return merged


def _check_writable(value: Any, depth: int = 0) -> None:
    """JSON can say things that could not be written back: half a character, or nesting without end."""
    if depth > MAX_DEPTH:
        raise InvalidSpec(f"The spec is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, str) and re.search(r"[\ud800-\udfff]", value):
        raise InvalidSpec(f"The spec holds {value!r}, which is not valid Unicode.")
    for part in [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_writable(part, depth + 1)


def _dim(text: str) -> tuple[str, int | dict[str, int]]:
    match = re.fullmatch(r"(.+)=\s*(\d{1,18})(?:\.\.(\d{1,18}))?\s*", text)
    if match is None:
        raise InvalidSpec(f"--dim {text!r} is not NAME=SIZE or NAME=MIN..MAX, as in batch=1 or length=1..256.")
    name, low, high = match.groups()
    return name.strip(), int(low) if high is None else {"min": int(low), "max": int(high)}
