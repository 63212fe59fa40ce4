"""Shorthands for parts of a spec, which the form and the command line lay over the spec's JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.errors import InvalidSpec
from compiler.spec import read_json


def merge_spec(fields: Mapping[str, Any], *, target: str | None, dims: Sequence[str] = ()) -> dict[str, Any]:
    """`target` is a preset's name or a JSON object. Each of `dims` is `NAME=SIZE` or `NAME=MIN..MAX`."""
    merged = dict(fields)
    if target is not None:
        merged["target"] = read_json(target) if target.lstrip().startswith("{") else target
    if dims and isinstance(bound := merged.get("dims", {}), dict):  # Anything else is for validation to refuse.
        merged["dims"] = bound | dict(map(_dim, dims))
    try:
        json.dumps(merged, ensure_ascii=False).encode()  # JSON can escape half a character, which nothing can store.
    except UnicodeEncodeError as error:
        raise InvalidSpec(f"The spec holds {error.object[error.start]!r}, which is not valid Unicode.") from None
    return merged


def _dim(text: str) -> tuple[str, int | dict[str, int]]:
    match = re.fullmatch(r"(.+)=\s*(\d{1,18})(?:\.\.(\d{1,18}))?\s*", text)
    if match is None:
        raise InvalidSpec(f"--dim {text!r} is not NAME=SIZE or NAME=MIN..MAX, as in batch=1 or length=1..256.")
    name, low, high = match.groups()
    return name.strip(), int(low) if high is None else {"min": int(low), "max": int(high)}
