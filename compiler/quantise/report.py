"""Turns the placement of the quantised graph into that of the submitted model, with each node's precision."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from compiler.ir.graph import Module
from compiler.ir.loops import LoopFunction
from compiler.ir.origins import Place
from compiler.ir.steps import all_steps
from compiler.quantise.reasons import Verdict
from compiler.spec import NodeReport, Placement

_NO_FORM = Verdict(None, "op", "Only matrix products, convolutions and tables with weights are quantised.")
_INTO_WEIGHT = "It only prepares a weight, which was quantised."
_OWN_FIELDS = ("index", "path", "name", "op", "scope", "inputs", "outputs")


def as_submitted(
    original: Placement,
    types: Mapping[Place, str],
    sources: Mapping[Place, Place],
    verdicts: Mapping[Place, Verdict],
    placement: Placement,
) -> Placement:
    """`original` is the float model's placement, and `types` are those of its nodes' results. `placement` is the
    quantised graph's."""
    parts: dict[Place, list[NodeReport]] = defaultdict(list)
    for node in placement.nodes:
        parts[sources[node.path, node.index]].append(node)
    nodes = []
    for node in original.nodes:
        place = node.path, node.index
        if (merged := _merged(node, parts[place])).fate == "placed":
            precision, code, reason = verdicts.get(place, _NO_FORM)
            fields = {"precision": precision or types.get(place, "float32"), "precision_code": code}
            merged = merged.model_copy(update={**fields, "precision_reason": reason})
        nodes.append(merged)
    fates = {fate: sum(node.fate == fate for node in nodes) for fate in ("placed", "folded", "removed")}
    return placement.model_copy(update={"nodes": nodes, "summary": placement.summary.model_copy(update=fates)})


def result_types(module: Module) -> dict[Place, str]:
    """Returns the type of the first result of each node that has a call, or a stage within one."""
    types: dict[Place, str] = {}
    for call in module.main.calls:
        stages = (x for x in all_steps(call.definition.steps) if isinstance(x, LoopFunction) and x.outputs)
        types |= {node.place: x.outputs[0].dtype.value for x in stages for node in x.origins}
        types |= {node.place: call.results[0].dtype.value for node in call.origins}
    return types


def _merged(node: NodeReport, parts: Sequence[NodeReport]) -> NodeReport:
    """A node that became several is reported where most of their work is, with the work and kernels of all."""
    own = {name: getattr(node, name) for name in _OWN_FIELDS}
    if not parts:
        return NodeReport(**own, fate="folded", reason=_INTO_WEIGHT) if node.fate == "placed" else node
    if not (placed := [part for part in parts if part.fate == "placed"]):
        return parts[-1].model_copy(update=own)
    totals = {
        "kernels": list(dict.fromkeys(kernel for part in placed for kernel in part.kernels)),
        "flops": sum(part.flops or 0 for part in placed),
        "estimate_seconds": sum(part.estimate_seconds or 0 for part in placed),
    }
    return max(placed, key=lambda part: (part.op == node.op, part.flops or 0)).model_copy(update=own | totals)
