"""Offers each call, and each match of a pattern, to the backends, and keeps every answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.errors import CompilerBug
from compiler.ir.cached import cached_property
from compiler.ir.expr import HOST, Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.pattern import Match, matches
from compiler.placement.backend import Backend, Refusal, checked_seconds
from compiler.placement.demands import Demand, demands_of
from compiler.placement.work import work_of
from compiler.target import Target


@dataclass(frozen=True, eq=False)
class Candidate:
    """A backend's offer to take `call`, which is one of the function's calls or a pattern of them.

    `shares` maps the position of each covered call, in order, to its share of the estimated seconds."""

    backend: Backend
    call: Call
    shares: Mapping[int, float]

    @property
    def seconds(self) -> float:
        return sum(self.shares.values())


@dataclass(frozen=True)
class Annotation:
    """For each call of the function, by position: what pins demand, the candidates that cover it, and the refusals.

    The `backends` are in priority order. The host's last one is the fallback, which takes any unpinned call."""

    function: Function
    backends: Sequence[Backend]
    target: Target
    demands: Sequence[Demand | None]
    candidates: Sequence[Sequence[Candidate]]
    refusals: Sequence[Mapping[Backend, Refusal]]

    @cached_property
    def fallback(self) -> Backend:
        return next(backend for backend in reversed(self.backends) if backend.device == HOST)

    @cached_property
    def ports(self) -> frozenset[Buffer]:
        return frozenset((*self.function.inputs, *self.function.outputs))


def annotate(function: Function, backends: Sequence[Backend], target: Target) -> Annotation:
    function = replace(function, calls=tuple(_with_constants(call, function) for call in function.calls))
    positions = {call: position for position, call in enumerate(function.calls)}
    candidates: list[list[Candidate]] = [[] for _ in positions]
    refusals: list[dict[Backend, Refusal]] = [{} for _ in positions]
    demands = demands_of(function)
    for backend in backends:
        for call in (*function.calls, *_composites(backend, function, positions)):
            covered = [positions[part] for part in call.parts]
            with backend.answering(call.label):
                refusal = _pinned_away(backend, call, [demands[each] for each in covered]) or backend.refusal(call)
                seconds = 0.0 if refusal else checked_seconds(backend.estimate(call, target))
            if refusal is None:
                candidate = Candidate(backend, call, dict(zip(covered, _divided(seconds, call))))
                for position in covered:
                    candidates[position].append(candidate)
                continue
            for answers in (refusals[position] for position in covered):
                if backend not in answers or answers[backend].code == "op":  # A pattern's refusal is more specific.
                    answers[backend] = refusal
    for call, demand, offers, answers in zip(function.calls, demands, candidates, refusals):
        if not offers and demand:
            raise demand.unmet(call, {backend: why for backend, why in answers.items() if demand.admits(backend)})
        if not offers:
            raise CompilerBug(f"No backend takes {call.op}.")
    return Annotation(function, backends, target, demands, candidates, refusals)


def _pinned_away(backend: Backend, call: Call, demands: Sequence[Demand | None]) -> Refusal | None:
    """Returns a refusal if a pin keeps any part of the call away from the backend."""
    for part, demand in zip(call.parts, demands):
        if demand and not demand.admits(backend):
            subject = "" if part is call else f"its pattern {call.op} includes {part.label}, and "
            return Refusal("pinned", f"{subject}{demand}")
    return None


def _with_constants(call: Call, function: Function) -> Call:
    return replace(call, constants={x: function.constants[x] for x in call.given if x in function.constants})


def _composites(backend: Backend, function: Function, positions: Mapping[Call, int]) -> Iterator[Call]:
    """Yields a composite call for each match of one of the backend's patterns."""
    for name, pattern in backend.patterns.items():
        for call in function.calls:
            with backend.answering(f"its pattern {name!r}"):
                found = list(matches(pattern, call, function))
            yield from (
                _composite(name, each, sorted(each.calls, key=positions.__getitem__), function) for each in found
            )


def _composite(name: str, found: Match, parts: Sequence[Call], function: Function) -> Call:
    inside = {result for part in parts for result in part.results}
    operands = tuple(dict.fromkeys(x for part in parts for x in part.given if x not in inside))
    results, origins = parts[-1].results[:1], tuple(origin for part in parts for origin in part.origins)
    definition = Function(name, operands, results, tuple(parts), {}).expand()
    call = Call(name, operands, {**found.values, **found.named}, results, definition, origins, tuple(parts))
    return _with_constants(call, function)


def _divided(seconds: float, call: Call) -> list[float]:
    """Divides `seconds` among the call's parts, in proportion to their FLOPs."""
    weights = [work_of(part).flops + 1 for part in call.parts]
    return [seconds * weight / sum(weights) for weight in weights]
