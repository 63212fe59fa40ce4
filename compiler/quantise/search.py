"""Finds the layers that cost the most accuracy, and widens them until the model is accurate enough.

A **loss** is 1 minus a cosine. The roundings of different layers are nearly independent, so their losses add up. Each
layer is therefore tried alone, with all the others in float, on a few cases. The layer with the largest loss takes the
next wider form and is tried again, until the sum promises enough. The held-out cases then say whether it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from compiler.ir.dtypes import Array
from compiler.quantise.forms import Form
from compiler.quantise.layers import Layer
from compiler.quantise.rewrite import Ladders, Plan
from compiler.quantise.similarity import Similarity

Try = Callable[[Plan], Similarity]
"""Measures a plan. A layer that the plan leaves out is in float."""

_MARGIN = 0.8
_LEAST_LOSS = 1e-9  # Layers whose loss is too small to be seen count as equal.
_LEAST_EXPLAINED = 0.1
_MOST_GAIN = 2  # A round promises at most this factor, since the sum is only an estimate.


@dataclass
class Widening:
    """`alone` has, for each layer that was widened, the similarity that each form that it gave up had left."""

    plan: dict[Layer, Form]
    similarity: Similarity
    alone: dict[Layer, dict[Form, float]] = field(default_factory=dict)


def holds(similarity: Similarity, required: float) -> bool:
    """Other inputs, and the library's own rounding, give a slightly different figure. So a fifth of the loss that is
    allowed is kept in hand."""
    return 1 - similarity.least <= _allowed(required)


def widen(
    start: Widening, ladders: Ladders, required: float, on_probes: Try, on_held_out: Try, *, may_give_up: bool
) -> Widening | None:
    """Widens layers until the plan holds, or until every layer is in float.

    If it `may_give_up`, it returns None once the probes' losses are too small to explain that of the held-out cases.
    It would otherwise widen innocent layers, and come to the guilty one last."""
    found = Widening(plan := dict(start.plan), start.similarity)

    def loss_of(layer: Layer) -> Array:
        return (1 - on_probes({layer: plan[layer]}).by_output).clip(min=_LEAST_LOSS)

    losses = {layer: loss_of(layer) for layer in plan if plan[layer] is not Form.FLOAT}
    while losses and not holds(found.similarity, required):
        output = int(found.similarity.by_output.argmin())
        actual, explained = 1 - found.similarity.least, sum(loss[output] for loss in losses.values())
        if may_give_up and explained < _LEAST_EXPLAINED * actual:
            return None
        goal = explained * max(_allowed(required) / actual, 1 / _MOST_GAIN)
        while losses and sum(loss[output] for loss in losses.values()) > goal:
            layer = max(losses, key=lambda each: losses[each][output])
            found.alone.setdefault(layer, {})[plan[layer]] = 1 - float(losses.pop(layer)[output])
            plan[layer] = _next_after(plan[layer], ladders[layer])
            if plan[layer] is not Form.FLOAT:
                losses[layer] = loss_of(layer)
        found.similarity = on_held_out(plan)
    return found


def _allowed(required: float) -> float:
    return (1 - required) * _MARGIN


def _next_after(form: Form, forms: Sequence[Form]) -> Form:
    return forms[forms.index(form) + 1]
