"""Fits tables of any length on one screen, and counts what it leaves out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from textwrap import wrap

from app.cli.figures import percent
from app.cli.output import aligned, printable

HEIGHT, WIDTH = 40, 120

_INDENT = "    "


@dataclass(frozen=True)
class Row:
    """The `remarks` are lines below it. `share` is the row's part of what its table `measures`."""

    cells: Sequence[str]
    remarks: Sequence[str] = ()
    share: float | None = None


@dataclass(frozen=True)
class Table:
    """The `rows` are sorted largest first, so the ones that a screen leaves out matter least."""

    heading: Sequence[str]
    rows: Sequence[Row]
    measures: str = "the FLOPs"


def print_all(sentences: Sequence[str], tables: Sequence[Table]) -> None:
    print(*map(printable, sentences), sep="\n")
    for table in (table for table in tables if table.rows):
        print("", *_lines(table.heading, table.rows), sep="\n")


def print_screen(sentences: Sequence[str], tables: Sequence[Table]) -> None:
    tables = [replace(table, rows=list(map(_wrapped, table.rows))) for table in tables if table.rows]
    lines = [line for sentence in sentences for line in _two_lines(sentence, WIDTH)]
    print(*lines, sep="\n")
    for table, count in zip(tables, _rows_that_fit(tables, HEIGHT - len(lines))):
        print("", *_lines(table.heading, _narrowed(table.heading, table.rows[:count])), sep="\n")
        if rest := table.rows[count:]:
            shares = [row.share for row in rest if row.share is not None]
            weight = f", with {percent(sum(shares))} of {table.measures}" if shares else ""
            print(f"... and {len(rest)} more{weight}. --all shows them.")


def _lines(heading: Sequence[str], rows: Sequence[Row]) -> Iterator[str]:
    first, *lines = aligned([heading, *(row.cells for row in rows)])
    yield first
    for line, row in zip(lines, rows):
        yield line
        yield from (_INDENT + printable(remark) for remark in row.remarks)


def _wrapped(row: Row) -> Row:
    return replace(row, remarks=_two_lines(" ".join(row.remarks), WIDTH - len(_INDENT)))


def _two_lines(text: str, width: int) -> list[str]:
    return wrap(printable(text), width, max_lines=2, placeholder="...")


def _rows_that_fit(tables: Sequence[Table], height: int) -> list[int]:
    """Returns how many rows of each table fit in `height` lines.

    The tables take one row each in turn, so a short table leaves its room to the others.
    """

    def needed(counts: Sequence[int]) -> int:
        return sum(
            2 + sum(1 + len(row.remarks) for row in table.rows[:count]) + (count < len(table.rows))
            for table, count in zip(tables, counts)
        )

    counts = [1] * len(tables)
    for _ in range(height):
        for turn, table in enumerate(tables):
            more = [*counts[:turn], min(counts[turn] + 1, len(table.rows)), *counts[turn + 1 :]]
            counts = more if needed(more) <= height else counts
    return counts


def _narrowed(heading: Sequence[str], rows: Sequence[Row]) -> list[Row]:
    """Cuts the cells of the widest columns until the table fits the screen's width."""
    columns = zip(heading, *(row.cells for row in rows))
    widths = [min(max(len(printable(cell)) for cell in column), WIDTH) for column in columns]
    while sum(widths) + 2 * (len(widths) - 1) > WIDTH:
        widths[widths.index(max(widths))] -= 1
    return [replace(row, cells=list(map(_keep_end, row.cells, widths))) for row in rows]


def _keep_end(text: str, width: int) -> str:
    """Cuts `text` to `width` at its start, because long names are paths that begin alike."""
    text = printable(text)
    return text if len(text) <= width else f"...{text[3 - width :]}"
