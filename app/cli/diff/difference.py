"""What differs between two compiles, and which of it is a regression. These records are also what `--json` prints.

Kernels and the wording of reasons are not compared, so a plan does not differ from its compile. Speed is compared only
if both sides were measured.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from app.cli.diff.matching import pair_nodes
from app.cli.diff.speed import Speed, speed_of
from app.cli.figures import HOST, NATIVE, descending, label, percent, place, share_of
from app.cli.measured import milliseconds
from app.cli.source import Source
from compiler.errors import counted
from compiler.spec import NodeReport, Placement

# Any edit to a model or to its sizes moves the offload a little.
_OFFLOAD_TOLERANCE = 0.001


@dataclass(frozen=True)
class Totals:
    policy: str
    offload: float
    regions: int
    copies: int
    estimate_seconds: float
    dims: dict[str, Any]
    open_sizes: dict[str, Any] | None
    latency_ms: float | None
    peak_memory_bytes: int | None

    @classmethod
    def of(cls, source: Source) -> Self:
        placement, benchmark = source.placement, source.benchmark
        measured = (benchmark.latency_ms, benchmark.peak_memory_bytes) if benchmark else (None, None)
        summary, regions = placement.summary, len(placement.regions)
        totals = summary.policy, summary.offload, regions, placement.inner_copies, summary.estimate_seconds
        sizes = placement.model_dump(include={"dims", "open_sizes"})
        return cls(*totals, sizes["dims"], sizes.get("open_sizes"), *measured)


@dataclass(frozen=True)
class Change:
    """Nodes of one operator that moved between the same places. `old` or `new` is None if that model lacks them."""

    op: str
    share: float
    names: list[str]
    old: str | None = None
    new: str | None = None
    fell_back: bool = False
    code: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Difference:
    old: Totals
    new: Totals
    moved: list[Change]
    added: list[Change]
    removed: list[Change]
    speed: Speed | None
    regressions: list[str]


def difference_of(old_source: Source, new_source: Source) -> Difference:
    old, new = old_source.placement, new_source.placement
    pairs = pair_nodes(old.nodes, new.nodes)
    kept, known = {id(before) for before, _ in pairs}, {id(after) for _, after in pairs}

    moved = _grouped(_move(before, after, old, new) for before, after in pairs if _where(before) != _where(after))
    added = _grouped(_arrival(node, new) for node in new.nodes if id(node) not in known)
    removed = _grouped(_departure(node, old) for node in old.nodes if id(node) not in kept)
    totals = Totals.of(old_source), Totals.of(new_source)
    before, after = old_source.benchmark, new_source.benchmark
    speed = speed_of(before, after) if before and after else None
    return Difference(*totals, moved, added, removed, speed, list(_regressions(*totals, moved, speed)))


def _arrival(node: NodeReport, new: Placement, left: str | None = None) -> Change:
    """Describes where `node` is now, and why.

    The reason is the refusal of the backend that the node has `left`. For a node on `native` that left no backend, it
    is the first refusal. Otherwise it is the node's own reason.
    """
    refusals = (it for it in node.declined if place(it.device, it.by) == left or (not left and node.backend == NATIVE))
    refusal = next(refusals, None)
    code, reason = (refusal.code, f"{refusal.by}: {refusal.reason}") if refusal else (None, node.reason)
    return Change(node.op, _share(node, new), [label(node)], new=_where(node), code=code, reason=reason)


def _departure(node: NodeReport, old: Placement) -> Change:
    return Change(node.op, _share(node, old), [label(node)], old=_where(node))


def _move(before: NodeReport, after: NodeReport, old: Placement, new: Placement) -> Change:
    left = None if before.backend in (NATIVE, None) else _where(before)
    left_a_device = before.device not in (None, HOST) and after.device == HOST
    return replace(
        _arrival(after, new, left),
        share=_share(after, new) if after.fate == "placed" else _share(before, old),
        old=_where(before),
        fell_back=left_a_device or (left is not None and after.backend == NATIVE),
    )


def _where(node: NodeReport) -> str:
    return place(node.device, node.backend) if node.fate == "placed" else node.fate


def _share(node: NodeReport, placement: Placement) -> float:
    return share_of(node.flops or 0, placement)


def _grouped(changes: Iterable[Change]) -> list[Change]:
    """Merges the changes that have the same operator, places and code.

    The groups and the names in each are sorted largest first, and a group's reason is that of its largest node.
    """
    groups: dict[tuple[str | None, ...], list[Change]] = defaultdict(list)
    for change in sorted(changes, key=lambda it: descending(it.share)):
        groups[change.op, change.old, change.new, change.code].append(change)
    merged = (
        replace(group[0], share=sum(it.share for it in group), names=[name for it in group for name in it.names])
        for group in groups.values()
    )
    return sorted(merged, key=lambda it: descending(it.share, len(it.names)))


def _regressions(old: Totals, new: Totals, moved: Sequence[Change], speed: Speed | None) -> Iterator[str]:
    if count := sum(len(change.names) for change in moved if change.fell_back):
        yield f"{counted(count, 'node')} fell back."
    if new.offload < old.offload - _OFFLOAD_TOLERANCE:
        yield f"The offload fell from {percent(old.offload)} to {percent(new.offload)}."
    if new.copies > old.copies:
        yield f"The copies between devices rose from {old.copies} to {new.copies}."
    if speed and speed.is_slower and old.latency_ms and new.latency_ms:
        yield f"The latency rose from {milliseconds(old.latency_ms)} to {milliseconds(new.latency_ms)}."
