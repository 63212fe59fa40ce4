"""A placement, added up by backend, region, kernel and reason. These records are also what `--json` prints.

A `share` is of the model's FLOPs, and a time is for one whole run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from app.cli.explain.precisions import PrecisionGroup, precisions_of
from app.cli.explain.profile import Profile
from app.cli.explain.scaling import SpeedUp, speed_ups
from app.cli.figures import NATIVE, descending, label, share_of
from compiler.spec import Declined, NodeReport, Placement, RegionReport


@dataclass(frozen=True)
class Measurement:
    case: str | None
    threads: int | None
    runs: int
    seconds: float
    devices: list[str]
    device_types: list[str]
    statistic: str


@dataclass(frozen=True)
class Cost:
    share: float
    estimate_seconds: float | None
    measured_seconds: float | None


@dataclass(frozen=True)
class Backend(Cost):
    device: str
    backend: str
    nodes: int
    regions: int


@dataclass(frozen=True)
class Region(Cost):
    id: int
    device: str
    backend: str
    ops: dict[str, int]
    example: str | None


@dataclass(frozen=True)
class Kernel(Cost):
    name: str
    device: str
    backend: str
    launches: float


@dataclass(frozen=True)
class Fallback:
    """The nodes of one operator that one backend left to `native` with one code. `reason` is the largest node's."""

    by: str
    device: str
    code: str
    op: str
    share: float
    reason: str
    names: list[str]


@dataclass(frozen=True)
class Explanation:
    measured: Measurement | None
    backends: list[Backend]
    regions: list[Region]
    kernels: list[Kernel]
    fallbacks: list[Fallback]
    speed_ups: list[SpeedUp]
    precisions: list[PrecisionGroup]


def explanation_of(placement: Placement, profile: Profile | None) -> Explanation:
    return Explanation(
        measured=_measurement(profile) if profile else None,
        backends=backends_of(placement, profile),
        regions=sorted(_regions(placement, profile), key=lambda it: descending(it.measured_seconds, it.share)),
        kernels=sorted(
            _kernels(placement, profile), key=lambda it: descending(it.measured_seconds, it.estimate_seconds, it.share)
        ),
        fallbacks=sorted(_fallbacks(placement), key=lambda it: descending(it.share, len(it.names))),
        speed_ups=speed_ups(placement.kernels),
        precisions=precisions_of(placement),
    )


def backends_of(placement: Placement, profile: Profile | None = None) -> list[Backend]:
    """Adds up the regions of each backend. A backend that was asked for and got no node is listed too."""
    regions: dict[tuple[str, str], list[RegionReport]] = defaultdict(list)
    for region in placement.regions:
        regions[region.device, region.backend].append(region)
    idle = {(it.device, it.by) for node in placement.nodes for it in node.declined} - regions.keys()
    regions |= {owner: [] for owner in sorted(idle)}
    nodes = Counter((node.device, node.backend) for node in placement.nodes)
    backends = (
        Backend(*_cost(own, placement, profile), device, backend, nodes[device, backend], len(own))
        for (device, backend), own in regions.items()
    )
    return sorted(backends, key=lambda it: descending(it.share))


def _measurement(profile: Profile) -> Measurement:
    seconds = sum(it.seconds for it in profile.kernels)
    devices = profile.devices, profile.device_types
    return Measurement(profile.case, profile.threads, profile.runs, seconds, *devices, profile.statistic)


def _regions(placement: Placement, profile: Profile | None) -> Iterator[Region]:
    nodes: dict[int | None, list[NodeReport]] = defaultdict(list)
    for node in _largest_first(placement.nodes):
        nodes[node.region].append(node)
    for region in placement.regions:
        ops, example = _ops(nodes[region.id]), next(map(label, nodes[region.id]), None)
        yield Region(*_cost([region], placement, profile), region.id, region.device, region.backend, ops, example)


def _ops(nodes: Sequence[NodeReport]) -> dict[str, int]:
    """Counts the nodes of each operator, and puts the operators with the most work first."""
    counts, flops = Counter(node.op for node in nodes), Counter[str]()
    for node in nodes:
        flops[node.op] += node.flops or 0
    return {op: counts[op] for op in sorted(counts, key=lambda op: descending(flops[op], counts[op]))}


def _cost(
    regions: Sequence[RegionReport], placement: Placement, profile: Profile | None
) -> tuple[float, float, float | None]:
    """Returns the fields of a `Cost` for the regions together."""
    ids = {region.id for region in regions}
    return (
        share_of(sum(region.flops for region in regions), placement),
        sum(region.estimate_seconds for region in regions),
        sum(it.seconds for it in profile.kernels if it.region in ids) if profile else None,
    )


def _kernels(placement: Placement, profile: Profile | None) -> Iterator[Kernel]:
    """Yields each kernel's cost for a whole run.

    The report's figures are for one launch, and under a Loop or an If only a profile knows how many launches a run has.
    """
    for kernel in placement.kernels:
        timings = [it for it in profile.kernels if it.name == kernel.name] if profile else []
        launches = sum(it.launches for it in timings) if profile else kernel.launches
        yield Kernel(
            share=share_of(kernel.flops * kernel.launches, placement),
            estimate_seconds=kernel.estimate_seconds and kernel.estimate_seconds * launches,
            measured_seconds=sum(it.seconds for it in timings) if profile else None,
            name=kernel.name,
            device=kernel.device,
            backend=kernel.backend,
            launches=launches,
        )


def _fallbacks(placement: Placement) -> Iterator[Fallback]:
    groups: dict[tuple[str, str, str, str], list[tuple[NodeReport, Declined]]] = defaultdict(list)
    for node in _largest_first(placement.nodes):
        for declined in node.declined if node.backend == NATIVE else ():
            groups[declined.by, declined.device, declined.code, node.op].append((node, declined))
    for (by, device, code, op), group in groups.items():
        share = share_of(sum(node.flops or 0 for node, _ in group), placement)
        yield Fallback(by, device, code, op, share, group[0][1].reason, [label(node) for node, _ in group])


def _largest_first(nodes: Sequence[NodeReport]) -> list[NodeReport]:
    return sorted(nodes, key=lambda node: descending(node.flops))
