"""The table of operators in docs/models.md. `python -m tests.support.operator_table` refreshes it."""

from itertools import groupby
from pathlib import Path

from compiler.ops import catalogue

PAGE = Path(__file__).parents[2] / "docs/models.md"
_START, _END = "<!-- operators: generated -->\n", "<!-- end of operators -->\n"


def refreshed(page):
    """The page's text, with the table that the definitions give now."""
    before, rest = page.split(_START)
    return f"{before}{_START}{_table()}{_END}{rest.split(_END)[1]}"


def _table():
    def row(op):
        return op.domain, op.since

    lines = ["| Domain | From opset | Operators |", "|---|---|---|"]
    for (domain, since), ops in groupby(sorted(catalogue(), key=row), key=row):
        names = ", ".join(op.name + "†" * (op.how == "function") for op in ops)
        lines.append(f"| {f'`{domain}`' if domain else 'default'} | {since} | {names} |")
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
