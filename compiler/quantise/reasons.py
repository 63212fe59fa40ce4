"""Says in which precision each node of a layer is, and why."""

from collections.abc import Mapping
from typing import NamedTuple

from compiler.ir.origins import Place
from compiler.quantise.forms import Form, Ladder
from compiler.quantise.layers import Layer, Use
from compiler.quantise.search import Widening
from compiler.spec import Spec
from compiler.spec.report import PrecisionCode


class Verdict(NamedTuple):
    """A `precision` of None is the type that the submitted model has there."""

    precision: str | None
    code: PrecisionCode
    reason: str


def verdicts_of(
    ladders: Mapping[Layer, Ladder], found: Widening, obstacles: Mapping[Place, str], spec: Spec
) -> dict[Place, Verdict]:
    verdicts = {place: Verdict(None, "operands", reason) for place, reason in obstacles.items()}
    for layer, ladder in ladders.items():
        for use in layer.uses:
            verdicts[use.place] = _verdict(layer, use, ladder, found, spec)
    return verdicts


def _verdict(layer: Layer, use: Use, ladder: Ladder, found: Widening, spec: Spec) -> Verdict:
    if layer not in found.plan:
        return Verdict(None, "speed", ladder.note)
    form, is_table = found.plan[layer], use.operator.kind == "table"
    if form is Form.FLOAT or (form is Form.WEIGHTS and not is_table):
        precision = None
    else:
        precision = "int4" if form is Form.INT4 else "int8"
    held = f"It has {form.value}."
    if is_table and precision:
        held = f"Its table has {'4 bits, in blocks' if form is Form.INT4 else '8 bits, with a scale for each row'}."
    if not (alone := found.alone.get(layer)):
        return Verdict(precision, "quantised" if precision else "speed", f"{held} {ladder.note}".strip())
    (_, first), *others = alone.items()
    who = "it" if len(layer.uses) == 1 else f"its weight, which {len(layer.uses)} nodes share,"
    why = f"It is kept wider for accuracy: quantising {who} alone gave a similarity of {first:.6g}"
    why += f", and the whole model must reach {spec.min_similarity}."
    tried = [f"With {given_up.value}, it gave {similarity:.6g}." for given_up, similarity in others]
    return Verdict(precision, "accuracy", " ".join([why, held, *([] if is_table else tried)]))
