"""Writes C text safely. Names from a model reach the generated code only through these functions."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_PLAIN = frozenset(b" !#$%&'()*+,-./:;<=>@[]^_`{|}~")


def c_string(text: str) -> str:
    """Returns a string literal of the UTF-8 bytes of `text`."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if b in _PLAIN or bytes([b]).isalnum() else f"\\{b:03o}" for b in data) + '"'


def c_comment(text: str) -> str:
    """Returns a one-line comment. A character that could end it, continue it or open another becomes an underscore."""
    printable = re.sub(r"[^ -~]|[\\?]", "_", text)
    return f"/* {re.sub(r'[*](?=/)|(?<=/)[*]', '_', printable)} */"


def c_identifier(text: str) -> str:
    """Returns a name of lower-case letters, digits and single underscores. The name may still be a keyword."""
    name = "_".join(re.findall("[a-z0-9]+", text.lower()))[:40].rstrip("_")
    return name if name[:1].isalpha() else f"v{name}"


class Lines:
    """Collects lines of source text, and indents those inside a block."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def add(self, line: str = "") -> None:
        self._lines.append("    " * self._depth + line if line else "")

    def extend(self, other: "Lines") -> None:
        for line in other._lines:
            self.add(line)

    @contextmanager
    def block(self, head: str, tail: str = "}") -> Iterator[None]:
        if head.split()[0] == "else":
            self._lines[-1] += f" {head} {{"
        else:
            self.add(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add(tail)

    def fields(self, **values: object) -> None:
        """Adds a designated initialiser for each of these fields of a struct."""
        for name, value in values.items():
            self.add(f".{name} = {value},")

    def array_field(self, name: str, element_type: str, rows: Sequence[Sequence[object]]) -> None:
        """Initialises a struct's pointer field with an array of structs. Without rows, the field is left NULL."""
        if rows:
            with self.block(f".{name} = (const {element_type}[])", "},"):
                for row in rows:
                    self.add(f"{{{', '.join(map(str, row))}}},")

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)
