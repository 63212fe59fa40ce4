"""Imports If. A condition that is known at compile time leaves only its branch. One on sizes splits the import into
cases, as `alternatives` describes. The host decides any other."""

from collections.abc import Sequence

from compiler.errors import InvalidModel
from compiler.frontend.control.assumptions import Assumptions
from compiler.frontend.control.joins import Way, join, kind_of
from compiler.frontend.files import subgraphs
from compiler.frontend.importer import Importer, structured
from compiler.frontend.nodes import all_origins
from compiler.frontend.site import Site, Value, tensor
from compiler.ir.dtypes import DType
from compiler.ir.expr import Const, Expr, Load
from compiler.ir.graph import Fate
from compiler.ir.origins import inner_path
from compiler.ir.tensor import Malformed, Unsupported
from compiler.ops.common import scalar
from compiler.transform import GraphBuilder
from compiler.transform.symbolic import as_size

_BRANCHES = {True: "then_branch", False: "else_branch"}


def condition_of(graph: GraphBuilder, value: Value) -> Expr:
    """The value of a one-element bool tensor: a constant, a formula over sizes, or a load of its data."""
    flag = tensor(value, "the condition")
    if flag.dtype != DType.BOOL or flag.size != 1:
        raise Malformed(f"the condition must be one bool, but is {flag.type}")
    (known,) = graph.elements(flag)
    return scalar(flag) if isinstance(known, Load) else known


def known_truth(condition: Expr) -> bool | None:
    known = condition.value if isinstance(condition, Const) else as_size(condition)
    return bool(known) if isinstance(known, int) else None


@structured("If")
def _if(scope: Importer, site: Site) -> Sequence[Value]:
    condition = condition_of(scope.graph, site.argument(0))
    if (holds := known_truth(condition)) is not None:
        _record_taken(scope, site, _BRANCHES[holds])
    elif (holds := scope.decide(condition, site)) is not None:
        scope.graph.fates.update(dict.fromkeys(site.origins, Fate("folded", "The sizes decide its condition.")))
    else:
        return _import_both_branches(scope, site, condition)
    return _import_branch(scope, site, _BRANCHES[holds], passes_on_cases=True)


def _import_branch(scope: Importer, site: Site, name: str, *, passes_on_cases: bool = False) -> Sequence[Value]:
    if (given := len(site.subgraph(name).output)) < len(site.names):
        raise Malformed(f"it has {len(site.names)} outputs, but its {name} gives {given}")
    return scope.run_subgraph(site, name, passes_on_cases=passes_on_cases)[: len(site.names)]


def _record_taken(scope: Importer, site: Site, taken: str) -> None:
    for origin in site.origins:
        scope.graph.fates[origin] = Fate("folded", f"Its condition is known, and always picks the {taken}.")
        for name, body in subgraphs(site.node):
            unused = [] if name == taken else all_origins(body, inner_path(origin.place, name))
            never = Fate("removed", "Its branch is never taken.")
            scope.graph.fates.update({scope.model.origins[each.place]: never for each in unused})


def _import_both_branches(scope: Importer, site: Site, condition: Expr) -> Sequence[Value]:
    """A branch that is malformed may suit other sizes, so it fails only the runs that take it."""
    ways: list[Way] = []
    faults: dict[Assumptions, Exception] = {}
    for holds, name in _BRANCHES.items():
        when, inner = Assumptions({condition: holds}), scope.with_own_builder()
        try:
            ways.append(Way(when, inner, _import_branch(inner, site, name)))
        except (InvalidModel, Malformed) as fault:
            faults[when] = fault
    if not ways:
        raise next(iter(faults.values()))
    kinds = [", ".join(map(kind_of, way.values)) for way in ways]
    if len(set(kinds)) > 1:
        advice = (
            "the input that decides it through `constants`"
            if isinstance(condition, Load)
            else "the sizes that it tests"
        )
        raise Unsupported(
            f"its branches must give the same types and ranks, but give ({kinds[0]}) and ({kinds[1]}); fix {advice}"
        )
    checks = {when.violation: f"its branch cannot run on these sizes: {fault}" for when, fault in faults.items()}
    results = join(scope, ways, checks, site.names, site.origins)
    for way in ways:
        scope.graph.fates.update(way.scope.graph.fates)
    return results
