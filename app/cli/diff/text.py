"""Prints the difference between two placements as tables."""

from app.cli.diff.difference import Change, Difference, Totals
from app.cli.figures import UNKNOWN, counted, percent, time
from app.cli.screen import Row, Table, print_all
from app.cli.sizes import size_sentences
from compiler.spec import Placement


def print_difference(difference: Difference, old: Placement, new: Placement) -> None:
    changes = {"moved": difference.moved, "added": difference.added, "removed": difference.removed}
    moved, added, removed = (sum(len(change.names) for change in group) for group in changes.values())
    sentences = [
        f"{counted(moved, 'node')} moved, {added} added, {removed} removed.",
        f"Regression: {' '.join(difference.regressions)}" if difference.regressions else "No regression.",
        *_sizes(old, new),
    ]
    heading = ["", "POLICY", "OFFLOAD", "REGIONS", "COPIES", "ESTIMATED"]
    tables = [Table(heading, [_totals("old", difference.old), _totals("new", difference.new)])]
    for kind, group in changes.items():
        heading = [kind.upper(), "NODES", "FLOPS", "OLD", "NEW", "CODE", "EXAMPLE"]
        tables.append(Table(heading, list(map(_change, group))))
    print_all(sentences, tables)


def _sizes(old: Placement, new: Placement) -> list[str]:
    """Describes the sizes, for each side if they differ, since the estimates are then for different work."""
    before, after = (list(size_sentences(it.dims, it.open_sizes)) or ["Every size is fixed."] for it in (old, new))
    if before == after:
        return after if new.open_sizes else []
    return [f"Old: {' '.join(before)}", f"New: {' '.join(after)}"]


def _totals(side: str, it: Totals) -> Row:
    return Row([side, it.policy, percent(it.offload), str(it.regions), str(it.copies), time(it.estimate_seconds)])


def _change(it: Change) -> Row:
    new = f"{it.new} (fell back)" if it.fell_back else it.new
    way = [cell or UNKNOWN for cell in (it.old, new, it.code)]
    return Row([it.op, str(len(it.names)), percent(it.share), *way, it.names[0]], [it.reason] if it.reason else [])
