"""The precisions of a quantised compile's nodes, added up by their reason."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from app.cli.figures import descending, label, percent, share_of
from app.cli.screen import Row, Table
from compiler.spec import NodeReport, Placement


@dataclass(frozen=True)
class PrecisionGroup:
    """The nodes that have one precision for one reason, the largest first. `share` is of the model's FLOPs."""

    precision: str
    code: str
    share: float
    reason: str
    names: list[str]


def precisions_of(placement: Placement) -> list[PrecisionGroup]:
    """The nodes that were kept wider for accuracy come first. The list is empty unless the compile quantised."""
    groups: dict[tuple[str, str, str], list[NodeReport]] = defaultdict(list)
    for node in sorted(placement.nodes, key=lambda node: descending(node.flops)):
        if node.precision and node.precision_code and node.precision_reason:
            groups[node.precision, node.precision_code, node.precision_reason].append(node)
    found = [
        PrecisionGroup(precision, code, share_of(sum(x.flops or 0 for x in own), placement), why, list(map(label, own)))
        for (precision, code, why), own in groups.items()
    ]
    return sorted(found, key=lambda it: descending(it.code == "accuracy", it.share))


def precision_sentence(groups: Sequence[PrecisionGroup]) -> str:
    shares, nodes = defaultdict[str, float](float), Counter[str]()
    for group in groups:
        if group.code in ("quantised", "accuracy") and group.precision in ("int4", "int8"):
            shares[group.precision] += group.share
            nodes[group.precision] += len(group.names)
    parts = [f"{nodes[name]} in {name}, with {percent(shares[name])} of the FLOPs" for name in sorted(shares)]
    for code, why in ("accuracy", "kept wider for accuracy"), ("speed", "left in float as no faster"):
        if count := sum(len(group.names) for group in groups if group.code == code):
            parts.append(f"{count} {why}")
    return "; ".join(parts if shares else ["no node is quantised", *parts])


def precision_table(groups: Sequence[PrecisionGroup]) -> Table:
    rows = [
        Row([it.precision, str(len(it.names)), percent(it.share), it.code, it.names[0]], [it.reason], it.share)
        for it in groups
    ]
    return Table(["PRECISION", "NODES", "FLOPS", "CODE", "EXAMPLE"], rows)
