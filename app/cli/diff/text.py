"""Prints the difference between two compiles as tables."""

from collections.abc import Iterator

from rich.filesize import decimal

from app.cli.diff.difference import Change, Difference, Totals
from app.cli.diff.speed import Speed
from app.cli.figures import UNKNOWN, percent, time
from app.cli.screen import Row, Table, print_all
from app.cli.sizes import size_sentences
from app.cli.source import Source
from compiler.errors import counted
from compiler.spec import Placement

_MOST_KERNELS = 5


def print_difference(difference: Difference, old: Source, new: Source) -> None:
    changes = {"moved": difference.moved, "added": difference.added, "removed": difference.removed}
    moved, added, removed = (sum(len(change.names) for change in group) for group in changes.values())
    sentences = [
        f"{counted(moved, 'node')} moved, {added} added, {removed} removed.",
        f"Regression: {' '.join(difference.regressions)}" if difference.regressions else "No regression.",
        *_sizes(old.placement, new.placement),
        *_speed(difference.speed, old, new),
    ]
    heading = ["", "POLICY", "OFFLOAD", "REGIONS", "COPIES", "ESTIMATED"]
    tables = [Table(heading, [_totals("old", difference.old), _totals("new", difference.new)])]
    tables += _measured(difference.speed, old, new)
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


def _speed(speed: Speed | None, old: Source, new: Source) -> Iterator[str]:
    if speed is None:
        if old.benchmark or new.benchmark:
            yield f"Speed is not compared: only the {'old' if old.benchmark else 'new'} one was measured."
    elif speed.obstacle:
        yield f"Speed is not compared: {speed.obstacle}."
    else:
        drift = "" if speed.drift is None else f" onnxruntime's changed by {speed.drift:+.0%} on the same work."
        yield f"The latency changed by {speed.change:+.0%}, and the noise is {speed.noise:.0%}.{drift}"


def _measured(speed: Speed | None, old: Source, new: Source) -> list[Table]:
    """Returns a table of the sides that were measured, and one of the kernels whose times differ most."""
    rows = []
    for side, it in ("old", old.benchmark), ("new", new.benchmark):
        if it:
            times = [each and each / 1e3 for each in (it.latency_ms, it.p99_ms, it.onnxruntime.latency_ms)]
            cells = [side, *map(time, times), decimal(it.peak_memory_bytes), str(it.threads), str(it.hardware)]
            rows.append(Row(cells, it.notes))
    kernels = speed.kernels[:_MOST_KERNELS] if speed else []
    return [
        Table(["", "LATENCY", "P99", "ONNXRUNTIME", "MEMORY", "THREADS", "HARDWARE"], rows),
        Table(["KERNEL", "OLD", "NEW"], [Row([it.name, time(it.old_seconds), time(it.new_seconds)]) for it in kernels]),
    ]


def _totals(side: str, it: Totals) -> Row:
    return Row([side, it.policy, percent(it.offload), str(it.regions), str(it.copies), time(it.estimate_seconds)])


def _change(it: Change) -> Row:
    new = f"{it.new} (fell back)" if it.fell_back else it.new
    way = [cell or UNKNOWN for cell in (it.old, new, it.code)]
    return Row([it.op, str(len(it.names)), percent(it.share), *way, it.names[0]], [it.reason] if it.reason else [])
