"""Builds placement.json from the calls and launches, each of which remembers the nodes that it came from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from compiler.ir.devices import DEVICE_COPY
from compiler.ir.expr import HOST, Buffer
from compiler.ir.graph import Call, Module
from compiler.ir.loops import LoopFunction
from compiler.ir.origins import Origin
from compiler.ir.sizes import is_open, is_unbounded
from compiler.ir.steps import Kernel, Launch, Program, all_steps, blocks, launches
from compiler.lower.work import bytes_of, flops
from compiler.placement.plan import Plan
from compiler.placement.policy import Decision
from compiler.placement.work import work_of
from compiler.spec import (
    Copy,
    Declined,
    KernelReport,
    NodeReport,
    OpenSizes,
    Placement,
    Range,
    RegionReport,
    Summary,
    TensorReport,
)


class _Place(NamedTuple):
    """A call that computes a node. `share` is the fraction of the call's work that is attributed to that node."""

    position: int
    region: int
    share: float
    flops: int
    seconds: float


def report_placement(module: Module, decision: Decision, programs: Sequence[Program]) -> Placement:
    """Returns the report. It lists no kernels if `programs` is empty, as when only a plan is wanted."""
    plan, signature = decision.plan, module.signature
    launched = [launch for program in programs for launch in launches(program.steps)]
    launches_of: dict[Origin, list[Launch]] = defaultdict(list)
    for launch in launched:
        for origin in launch.origins:
            launches_of[origin].append(launch)
    places: dict[Origin, list[_Place]] = defaultdict(list)
    for origin, place in _places(plan):
        places[origin].append(place)

    nodes = [
        _placed(origin, places[origin], module, decision, launches_of[origin] if programs else None)
        if origin in places
        else _node(origin, module.fates[origin].kind, module.fates[origin].reason + _idle_pin(origin, module))
        for origin in module.nodes
    ]
    regions = _regions(module, plan)
    total = sum(region.flops or 0 for region in regions)
    offloaded = sum(region.flops or 0 for region in regions if region.backend != plan.annotation.fallback.name)
    a_launch_of = {launch.kernel: launch for launch in launched}
    counts = Counter(launch.kernel for launch in launched)
    fates, seconds = Counter(node.fate for node in nodes), _seconds_by_kernel(places, launches_of)
    return Placement(
        inputs=[TensorReport.of(port) for port in signature.inputs],
        outputs=[TensorReport.of(port) for port in signature.outputs],
        dims={dim.name: Range.of(dim) for dim in signature.dims},
        open_sizes=_open_sizes(module) if signature.is_open else None,
        nodes=nodes,
        regions=regions,
        kernels=[_kernel(a_launch_of[kernel], regions, count, seconds.get(kernel)) for kernel, count in counts.items()],
        copies=_copies(module, plan),
        summary=Summary(
            offload=offloaded / max(total, 1),
            flops=total,
            placed=fates["placed"],
            folded=fates["folded"],
            removed=fates["removed"],
            policy=decision.policy,
            estimate_seconds=plan.seconds,
            other_plans_estimate_seconds={name: other.seconds for name, other in decision.others.items()},
        ),
    )


def _open_sizes(module: Module) -> OpenSizes:
    """A data-dependent size is named `TENSOR#...`. Only a node's output is listed, since `bounds` takes no other."""
    signature = module.signature
    sized_by_data = {dim.name.rpartition("#")[0] for dim in signature.data_dims if is_unbounded(dim)}
    return OpenSizes(
        dims=[dim.name for dim in signature.dims if is_open(dim)],
        tensors=[name for origin in module.nodes for name in origin.outputs if name in sized_by_data],
    )


def _places(plan: Plan) -> Iterator[tuple[Origin, _Place]]:
    for number, region in enumerate(plan.regions):
        chosen = (plan.placed[call] for call in region.calls if call.op != DEVICE_COPY)
        for position, seconds in (share for choice in chosen for share in choice.shares.items()):
            call = plan.annotation.function.calls[position]
            total = work_of(call).flops
            for origin, share in _shares(call, total).items():
                yield origin, _Place(position, number, share, round(total * share), seconds * share)


def _shares(call: Call, total: int) -> dict[Origin, float]:
    """Divides the call's `total` FLOPs among nodes. A subgraph's nodes get their own stages, the call's the rest."""
    shares = dict.fromkeys(call.origins, 0.0)
    for step in all_steps(call.definition.steps):
        shares |= {origin: 0.0 for origin in step.origins if origin not in shares}
        if isinstance(step, LoopFunction) and step.origins:
            shares[step.origins[0]] += flops(step.body) / max(total, 1)
    owners = [origin for origin in call.origins if origin.op == call.op] or call.origins
    rest = max(1 - sum(shares.values()), 0)
    return shares | {origin: shares[origin] + rest / len(owners) for origin in owners}


def _placed(
    origin: Origin, places: Sequence[_Place], module: Module, decision: Decision, own: Sequence[Launch] | None
) -> NodeReport:
    """A node that is several calls, as in an unrolled loop, is reported where most of its work is."""
    plan, fate = decision.plan, module.fates[origin]
    calls = plan.annotation.function.calls
    places = [place for place in places if not calls[place.position].host_duty] or places
    position, region, share, _, _ = max(places, key=lambda place: place.flops)
    call, choice = calls[position], plan.choices[position]
    sentences = [decision.reason(position) + (_idle_pin(origin, module) if call.host_duty else "")]
    if origin not in call.origins and call.origins:
        sentences.append(f"It is inside {call.origins[-1]}, which is placed as a whole.")
    if choice.backend.device != HOST and any(map(blocks, call.definition.steps)):
        sentences.append("The host decides which of its kernels run, and how often, from sizes alone.")
    if others := sorted({plan.choices[place.position].backend.label for place in places} - {choice.backend.label}):
        sentences.append(f"It is {len(places)} calls, and some of them are on {' and '.join(others)}.")
    if fate.kind == "placed":
        sentences.append(fate.reason)
    if own is not None and not own:
        sentences.append("It has no kernel: its result is empty, constant, unused or a view, or the host computes it.")
    backend, declined = choice.backend.name, decision.declined(position)
    if own and all(launch.facts.left_to for launch in own) and own[0].facts.left_to:
        backend, why = own[0].facts.left_to
        sentences.append(f"No kernel of {choice.backend.name} suits it, so it has one of {backend} in that region.")
        refusal = Declined(by=choice.backend.name, device=choice.backend.device, code="schedule", reason=why)
        declined = [refusal, *(each for each in declined if (each.by, each.device) != (backend, refusal.device))]
    return _node(
        origin,
        "placed",
        " ".join(sentences),
        device=choice.backend.device,
        backend=backend,
        region=region,
        pattern=None if choice.call is call else choice.call.op,
        kernels=list(dict.fromkeys(launch.kernel.name for launch in own or ())),
        flops=sum(place.flops for place in places),
        estimate_seconds=sum(place.seconds for place in places),
        declined=[
            each.model_copy(update={"estimate_seconds": each.estimate_seconds and each.estimate_seconds * share})
            for each in declined
        ],
    )


def _node(origin: Origin, fate: str, reason: str, **placed: object) -> NodeReport:
    fields = {name: getattr(origin, name) for name in ("index", "path", "name", "op", "scope", "inputs", "outputs")}
    return NodeReport.model_validate({**fields, "fate": fate, "reason": reason, **placed})


def _idle_pin(origin: Origin, module: Module) -> str:
    """Returns a sentence on what the node's pin means, for a node that has no work of its own to place."""
    if not (pin := module.pins.get(origin)):
        return ""
    if any(origin.encloses(node) for node in module.nodes if node.path):
        return f" So {pin.label} holds for the nodes inside it."
    return f" So {pin.label} holds trivially: there is no work on data to place."


def _names(module: Module) -> Callable[[Iterable[Buffer]], list[str]]:
    """Returns a function that gives the model's own names for tensors, whichever device they are on."""
    ports = dict(zip(module.main.inputs + module.main.outputs, module.signature.inputs + module.signature.outputs))
    return lambda tensors: [ports.get(x, x).name for x in dict.fromkeys(tensor.on(HOST) for tensor in tensors)]


def _copies(module: Module, plan: Plan) -> list[Copy]:
    """Lists the copies in the order in which a run makes them: each region's incoming ones, then its outgoing ones."""
    names, copies = _names(module), []
    for region in plan.regions:
        ends = [(call.given[0], call.results[0]) for call in region.calls if call.op == DEVICE_COPY]
        for x, y in sorted(ends, key=lambda pair: pair[1].device == HOST):
            is_port = x in module.main.inputs or y in module.main.outputs
            fields = {"from": x.device, "to": y.device, "bytes": bytes_of([x]), "boundary": is_port}
            copies.append(Copy.model_validate({"tensor": names([x])[0], **fields}))
    return copies


def _regions(module: Module, plan: Plan) -> list[RegionReport]:
    names = _names(module)
    return [
        RegionReport(
            id=number,
            device=plan.backend_of(region).device,
            backend=plan.backend_of(region).name,
            inputs=names(region.inputs),
            outputs=names(region.outputs),
            flops=sum(work_of(call).flops for call in region.calls if call.op != DEVICE_COPY),
            estimate_seconds=plan.seconds_within(region) + plan.seconds_crossing(region),
            crossing_estimate_seconds=plan.seconds_crossing(region),
        )
        for number, region in enumerate(plan.regions)
    ]


def _seconds_by_kernel(
    places: Mapping[Origin, Sequence[_Place]], launches_of: Mapping[Origin, Sequence[Launch]]
) -> dict[Kernel, float]:
    """Divides each node's estimate among its kernels, in proportion to their work."""
    found: dict[Kernel, float] = defaultdict(float)
    for origin, own in launches_of.items():
        weights = [launch.facts.flops + 1 for launch in own]
        each = sum(place.seconds for place in places.get(origin, ())) / max(sum(weights), 1)
        for launch, weight in zip(own, weights):
            found[launch.kernel] += each * weight
    return found


def _kernel(launch: Launch, regions: Sequence[RegionReport], count: int, seconds: float | None) -> KernelReport:
    kernel, facts, region = launch.kernel, launch.facts, regions[launch.region]
    fields = {name: getattr(facts, name) for name in ("op_pattern", "intrinsics", "flops", "bytes", "tasks")}
    backend = facts.left_to[0] if facts.left_to else region.backend
    fields |= {"device": region.device, "backend": backend, "schedule": facts.description}
    fields |= {"precision": kernel.rounds_to} if isinstance(kernel, LoopFunction) else {}
    return KernelReport(name=kernel.name, launches=count, estimate_seconds=seconds and seconds / count, **fields)
