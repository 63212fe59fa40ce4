"""A spec's JSON text. People write it by hand, so a fault is named in their terms, and not in the parser's."""

import json
import re
from collections import Counter
from typing import Any

from compiler.errors import InvalidSpec

# Each pattern matches a common mistake at the place where the parser stopped, and maps to its explanation.
_SLIPS = {
    r"//|/\*|#": "JSON has no comments.",
    r",\s*[\]}]": "JSON allows no comma after the last item.",
    r"['\u2018\u2019\u201c\u201d]": 'JSON takes only straight double quotes, as in "target".',
    r"True|False|None": "JSON spells these true, false and null.",
    r"\\": r"A backslash in a string is written twice, as \\.",
}


def read_json(text: str | bytes, what: str = "spec") -> dict[str, Any]:
    """Parses the text of a spec, or of a part of one, into its fields, without validating them."""
    if not isinstance(fields := read_value(text, what), dict):
        example = ', as in {"target": "x86-64-v3"}' if what == "spec" else ""
        raise InvalidSpec(f"The {what} must be a JSON object{example}.")
    return fields


def read_value(text: str | bytes, what: str) -> Any:
    """Parses any JSON value, which errors call `what`. Bytes may be UTF-8, -16 or -32, even with a byte-order mark."""
    try:
        return json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=distinct_keys)
    except json.JSONDecodeError as error:
        raise InvalidSpec(f"The {what} is not JSON: {_cause(error)}") from None
    except UnicodeError as error:
        raise InvalidSpec(f"The {what} is not JSON: {error}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidSpec(f"The {what} is not JSON: {error}.") from None


def distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object, but refuses a repeated key. Otherwise a second `require` would silently drop the first."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise InvalidSpec(f"The spec has the key {repeated[0]!r} twice in one object. Merge the two.")
    return dict(pairs)


def _cause(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty."
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and rest.startswith(("]", "}")):  # Before Python 3.13, the parser stops after the comma.
        error, rest = json.JSONDecodeError(error.msg, error.doc, len(before) - 1), f",{rest}"
    slip = next((meaning for pattern, meaning in _SLIPS.items() if re.match(pattern, rest)), None)
    found = repr(rest[:20].splitlines()[0]) if rest else "the end"
    return f"line {error.lineno}, column {error.colno}, at {found}. {slip or error.msg.removesuffix(' at') + '.'}"
