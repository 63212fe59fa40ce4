"""Chooses among the candidates, and says why each of the others lost."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from compiler.ir.expr import HOST
from compiler.ir.graph import Call
from compiler.lower.choices import Choices
from compiler.placement.annotate import Annotation, Candidate
from compiler.placement.backend import Backend
from compiler.placement.cost import least_cost
from compiler.placement.plan import Plan, first_to_accept
from compiler.spec import Declined, Policy, duration

_ESTIMATED = "least estimated time"


@dataclass(frozen=True)
class Decision:
    """`others` are the plans that `plan` is compared with: `native` wherever the pins allow, and `priority`.

    If the plan `is_tuned`, it is one of those, which timing found faster than the plan of least estimated time."""

    policy: Policy
    plan: Plan
    others: Mapping[str, Plan]
    is_tuned: bool = False

    def declined(self, position: int) -> list[Declined]:
        """Returns the reason why each of the other backends did not get the call."""
        losers = (each for each in self.plan.annotation.backends if each is not self.plan.choices[position].backend)
        return [self._declined(position, backend) for backend in losers]

    def reason(self, position: int) -> str:
        """Says why the call is on its device, and then why its backend has it, if the device has several."""
        annotation, winner = self.plan.annotation, self.plan.choices[position].backend
        demand, default = annotation.demands[position], annotation.backends[0]
        default = [each for each in annotation.backends if each.device == default.device][-1]  # This takes the most.
        is_alone = sum(each.device == winner.device for each in annotation.backends) == 1
        if demand:
            why = f"It must run on {winner.device!r}: {demand}."
            is_alone = is_alone or sum(map(demand.admits, annotation.backends)) == 1
        elif default.device not in (HOST, winner.device) and (refusal := annotation.refusals[position].get(default)):
            why = f"The default device {default.device!r} does not take it: {refusal.reason}."
            is_alone = is_alone and (self.policy == "priority" or len(annotation.backends) == 2)
        elif self.policy == "priority" and any(each.device != HOST for each in annotation.backends):
            why = f"The default device is {winner.device!r}."
        else:
            return self._among_backends(position)
        return why if is_alone else f"{why} {self._among_backends(position)}"

    def _among_backends(self, position: int) -> str:
        annotation, winner = self.plan.annotation, self.plan.choices[position]
        name, is_pattern = winner.backend.label, winner.call is not annotation.function.calls[position]
        if len(annotation.backends) == 1:
            return "No other backend was asked for."
        if winner.backend is annotation.fallback and all(each.code != "cost" for each in self.declined(position)):
            return "No other backend takes it."
        if self.is_tuned:
            verdict = f"The plan that tuning found fastest has it on {name}"
        elif self.policy == "cost":
            verdict = f"The plan of least estimated time has it on {name}"
        else:
            verdict = f"{name} is the first of the backends to take it"
        return f"{verdict}, as a part of the pattern {winner.call.op}." if is_pattern else f"{verdict}."

    def _declined(self, position: int, backend: Backend) -> Declined:
        annotation, winner = self.plan.annotation, self.plan.choices[position].backend
        declined = partial(Declined, by=backend.name, device=backend.device)
        offers = [each for each in annotation.candidates[position] if each.backend is backend]
        if not offers:
            refusal = annotation.refusals[position][backend]
            return declined(code=refusal.code, reason=refusal.reason)
        best = min(offers, key=lambda offer: offer.seconds - self._as_placed(offer))
        if self.policy == "cost":
            code, reason = "cost", self._comparison(best, winner)
        elif annotation.backends.index(backend) < annotation.backends.index(winner):
            code, reason = "overlap", self._overlap(best, position)
        elif backend.device not in (winner.device, HOST):
            code, reason = "priority", f"{backend.device!r} is not the default device, and no pin names it"
        else:
            code, reason = "priority", f"{winner.label} comes before it"
        return declined(code=code, reason=reason, estimate_seconds=best.shares[position])

    def _overlap(self, offer: Candidate, position: int) -> str:
        if len(offer.shares) == 1:
            return f"it is a part of the pattern {self.plan.choices[position].call.op}, which a pin needs"
        return f"it takes it only in the pattern {offer.call.op}, a part of which was taken"

    def _as_placed(self, offer: Candidate) -> float:
        """Returns the plan's own estimate for the calls that the offer covers."""
        return sum(self.plan.choices[position].shares[position] for position in offer.shares)

    def _comparison(self, offer: Candidate, winner: Backend) -> str:
        theirs, ours = offer.seconds, self._as_placed(offer)
        is_single = len(offer.shares) == 1
        subject, place = ("it", f"on {winner.label}") if is_single else (f"its pattern {offer.call.op}", "as placed")
        catch = ", and the plan as a whole would not gain by that" if theirs < ours else ""
        return f"{subject} is estimated at {duration(theirs)} there and {duration(ours)} {place}{catch}"


def decide(annotation: Annotation, policy: Policy, choices: Choices | None = None) -> Decision:
    """Chooses a plan by the policy. Under `cost`, it is never estimated to be slower than `native` or `priority`."""
    priority = first_to_accept(annotation, annotation.backends)
    if len(annotation.backends) == 1:
        return Decision(policy, priority, {})
    others = {"native": first_to_accept(annotation, [annotation.fallback, *annotation.backends])}
    if policy == "priority":
        return Decision(policy, priority, others)
    others["priority"] = priority
    devices = (each for each in annotation.backends[1:] if each.device != HOST)
    known = [*others.values(), *(first_to_accept(annotation, [each, *annotation.backends]) for each in devices)]
    plans = {_ESTIMATED: least_cost(annotation, known)}
    plans |= {name: plan for name, plan in others.items() if plan.choices != plans[_ESTIMATED].choices}
    calls = annotation.function.calls
    structure = " ".join([*(each.label for each in annotation.backends), *map(_structure, calls)])
    nodes = (node for call in calls for node in call.origins)
    name = (choices or Choices()).pick_for("plan", structure, nodes, _ESTIMATED, plans.keys)
    return Decision(policy, plans[name], others, is_tuned=name != _ESTIMATED)


def _structure(call: Call) -> str:
    return f"{call.op}{[str(y.type) for y in call.results]}"
