"""Prints the difference between two placements as tables."""

from app.cli.diff.difference import Change, Difference, Totals
from app.cli.figures import UNKNOWN, counted, percent, time
from app.cli.screen import Row, Table, print_all


def print_difference(difference: Difference) -> None:
    changes = {"moved": difference.moved, "added": difference.added, "removed": difference.removed}
    moved, added, removed = (sum(len(change.names) for change in group) for group in changes.values())
    sentences = [
        f"{counted(moved, 'node')} moved, {added} added, {removed} removed.",
        f"Regression: {' '.join(difference.regressions)}" if difference.regressions else "No regression.",
    ]
    heading = ["", "POLICY", "OFFLOAD", "REGIONS", "COPIES", "ESTIMATED"]
    tables = [Table(heading, [_totals("old", difference.old), _totals("new", difference.new)])]
    for kind, group in changes.items():
        heading = [kind.upper(), "NODES", "FLOPS", "OLD", "NEW", "CODE", "EXAMPLE"]
        tables.append(Table(heading, list(map(_change, group))))
    print_all(sentences, tables)


def _totals(side: str, it: Totals) -> Row:
    return Row([side, it.policy, percent(it.offload), str(it.regions), str(it.copies), time(it.estimate_seconds)])


def _change(it: Change) -> Row:
    new = f"{it.new} (fell back)" if it.fell_back else it.new
    way = [cell or UNKNOWN for cell in (it.old, new, it.code)]
    return Row([it.op, str(len(it.names)), percent(it.share), *way, it.names[0]], [it.reason] if it.reason else [])
