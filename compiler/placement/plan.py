"""A plan: one candidate for every call, the regions that follow from that, and what they are estimated to cost."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.ir.cached import cached_property
from compiler.ir.devices import DEVICE_COPY
from compiler.ir.expr import HOST, Buffer
from compiler.ir.graph import Call, Function
from compiler.placement.annotate import Annotation, Candidate
from compiler.placement.backend import Backend, Refusal, checked_seconds
from compiler.placement.copies import insert_copies
from compiler.placement.float16 import keep_float32
from compiler.placement.partition import owner_of, partition


@dataclass(frozen=True, eq=False)
class Plan:
    """`choices` has the candidate for each call, by position. A pattern's candidate appears at each of its calls."""

    annotation: Annotation
    choices: Sequence[Candidate]

    @cached_property
    def function(self) -> Function:
        """The calls that backends are given, with their copies. Each has the attributes `device` and `backend`."""
        calls = (
            x.call.with_attr("device", x.backend.device).with_attr("backend", x.backend.name) for x in self._distinct
        )
        external = {x.name for x in self.annotation.backends if x.device == HOST} - {self.annotation.fallback.name}
        placed = replace(self.annotation.function, calls=tuple(calls))
        return insert_copies(keep_float32(placed, is_ours=lambda call: call.attrs["backend"] not in external))

    @cached_property
    def placed(self) -> Mapping[Call, Candidate]:
        """Maps each call of `function`, except the copies, to the candidate that it came from."""
        return dict(zip((call for call in self.function.calls if call.op != DEVICE_COPY), self._distinct, strict=True))

    @cached_property
    def regions(self) -> list[Function]:
        loose = [each for each in self.annotation.backends if each.device != HOST or each is self.annotation.fallback]
        regions = partition(self.function, {(each.device, each.name) for each in loose})
        return [replace(region, state=self._state_within(region)) for region in regions]

    @cached_property
    def seconds(self) -> float:
        return sum(self.seconds_within(region) + self.seconds_crossing(region) for region in self.regions)

    def backend_of(self, region: Function) -> Backend:
        return next(each for each in self.annotation.backends if (each.device, each.name) == owner_of(region))

    def seconds_within(self, region: Function) -> float:
        return sum(self.placed[call].seconds for call in region.calls if call in self.placed)

    def seconds_crossing(self, region: Function) -> float:
        """A device pays for its copies, and nothing for what it keeps from one of its regions to the next."""
        backend = self.backend_of(region)
        copied = [call.results[0].on(HOST) for call in region.calls if call.op == DEVICE_COPY]
        tensors = (*region.inputs, *region.outputs) if backend.device == HOST else copied
        return sum(crossing(self.annotation, backend, tensor) for tensor in tensors)

    def _state_within(self, region: Function) -> tuple[tuple[Buffer, Buffer], ...]:
        """The states that the region writes, and that no other region reads."""
        own, readers = set(region.calls), self.function.consumers
        written = (pair for pair in self.function.state if pair[1] in region.producers)
        return tuple(pair for pair in written if all(own.issuperset(readers.get(x, ())) for x in pair))

    @cached_property
    def _distinct(self) -> list[Candidate]:
        return [each for position, each in enumerate(self.choices) if position == max(each.shares)]


def crossing(annotation: Annotation, backend: Backend, tensor: Buffer) -> float:
    """Returns the seconds that a tensor costs at a region's edge. The model's ports are free to the fallback."""
    if backend is annotation.fallback and tensor in annotation.ports:
        return 0.0
    with backend.answering(f"the cost of crossing for {tensor.name!r}"):
        return checked_seconds(backend.crossing(tensor, annotation.target))


def first_to_accept(annotation: Annotation, backends: Iterable[Backend]) -> Plan:
    """Lets each backend in turn take the calls that are left, from the outputs backwards and longest patterns first."""
    choices = _forced_patterns(annotation)
    for backend in backends:
        for position, candidates in reversed(list(enumerate(annotation.candidates))):
            ending = (each for each in candidates if each.backend is backend and max(each.shares) == position)
            if free := [each for each in ending if choices.keys().isdisjoint(each.shares)]:
                longest = max(free, key=lambda each: len(each.shares))
                choices.update(dict.fromkeys(longest.shares, longest))
    return Plan(annotation, [choices[position] for position in sorted(choices)])


def _forced_patterns(annotation: Annotation) -> dict[int, Candidate]:
    """A call may be pinned to a backend that takes it only in a pattern, whose other calls must then go with it."""
    choices: dict[int, Candidate] = {}
    for position, (demand, offers) in reversed(list(enumerate(zip(annotation.demands, annotation.candidates)))):
        if demand and position not in choices and all(len(each.shares) > 1 for each in offers):
            if not (free := [each for each in offers if choices.keys().isdisjoint(each.shares)]):
                overlap = Refusal("overlap", "it takes it only in a pattern, a part of which another pin needs")
                raise demand.unmet(annotation.function.calls[position], {offers[0].backend: overlap})
            longest = max(free, key=lambda each: len(each.shares))
            choices.update(dict.fromkeys(longest.shares, longest))
    return choices
