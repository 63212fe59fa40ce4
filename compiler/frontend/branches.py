"""Imports If. A condition that is known at compile time leaves only its branch; the host decides any other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from compiler.errors import InvalidModel
from compiler.frontend.files import subgraphs
from compiler.frontend.importer import Importer, structured
from compiler.frontend.nodes import all_origins, inner_path
from compiler.frontend.site import Site, Value, described, flattened, names_for, regrouped, tensor
from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Const, Expr, Load, index
from compiler.ir.graph import Fate
from compiler.ir.sizes import Dim, Size
from compiler.ir.tensor import Malformed, Unsupported, branch, copy, declare, fail, inline, read_size
from compiler.ir.types import TensorType
from compiler.ops.common import scalar
from compiler.transform import GraphBuilder
from compiler.transform.symbolic import as_size

_BRANCHES = ("then_branch", "else_branch")


def condition_of(graph: GraphBuilder, value: Value) -> Expr:
    """The value of a one-element bool tensor: a constant, a formula over sizes, or a load of its data."""
    flag = tensor(value, "the condition")
    if flag.dtype != DType.BOOL or flag.size != 1:
        raise Malformed(f"the condition must be one bool, but is {flag.type}")
    return graph.elements(flag)[0]


def known_truth(condition: Expr) -> bool | None:
    known = condition.value if isinstance(condition, Const) else as_size(condition)
    return bool(known) if isinstance(known, int) else None


@structured("If")
def _if(scope: Importer, site: Site) -> Sequence[Value]:
    condition = condition_of(scope.graph, site.argument(0))
    if (taken := known_truth(condition)) is not None:
        return _import_taken_branch(scope, site, _BRANCHES[not taken])

    sides = [_Branch.of(scope, site, name) for name in _BRANCHES]
    viable = [side for side in sides if isinstance(side, _Branch)]
    if not viable:
        raise next(fault for fault in sides if isinstance(fault, Exception))
    then, otherwise = viable[0].values, viable[-1].values
    if list(map(_dtype_and_rank, then)) != list(map(_dtype_and_rank, otherwise)):
        by_data = isinstance(condition, Load)
        advice = "the input that decides it through `constants`" if by_data else "the sizes that it tests"
        forms = " and ".join(f"({', '.join(map(_dtype_and_rank, values))})" for values in (then, otherwise))
        raise Unsupported(f"its branches must give the same types and ranks, but give {forms}; fix {advice}")
    if not flattened(then):
        return then
    label, flag = site.names[0], tensor(site.argument(0), "the condition")
    bodies = {side: side.scope.definition([], flattened(side.values), label) for side in viable}
    operands = list(dict.fromkeys([flag, *(x for body in bodies.values() for x in body.params)]))
    types = _common_types(flattened(then), flattened(otherwise), label)

    def define(*given: Buffer) -> list[Buffer]:
        def run(side: _Branch | Exception) -> None:
            if isinstance(side, Exception):
                fail(f"its branch cannot run on these sizes: {side}")
                return
            ys = inline(bodies[side], [given[operands.index(x)] for x in bodies[side].params])
            differing = {dim: size for y, z in zip(ys, types) for size, dim in zip(y.shape, z.shape) if size != dim}
            for dim, size in differing.items():
                assert isinstance(dim, Dim)
                read_size(index(size), dim)
            for y, result in zip(ys, results):
                copy(y, into=result)

        results = [declare(each.dtype, each.shape) for each in types]
        value = scalar(given[0]) if isinstance(condition, Load) else condition
        branch(value, partial(run, sides[0]), partial(run, sides[1]))
        return results

    for side in viable:
        scope.graph.fates.update(side.scope.graph.fates)
    return regrouped(scope.define(site, define, operands, names_for(then, site.names)), then)


@dataclass(frozen=True, eq=False)
class _Branch:
    """A branch, imported in a scope of its own."""

    scope: Importer
    values: Sequence[Value]

    @classmethod
    def of(cls, scope: Importer, site: Site, name: str) -> "_Branch | Exception":
        """Imports a branch, or returns its error: a branch that suits other sizes fails only a run that takes it."""
        if (given := len(site.subgraph(name).output)) < len(site.names):
            raise Malformed(f"it has {len(site.names)} outputs, but its {name} gives {given}")
        inner = scope.with_own_builder()
        try:
            return cls(inner, inner.run_subgraph(site, name)[: len(site.names)])
        except (InvalidModel, Malformed) as fault:
            return fault


def _import_taken_branch(scope: Importer, site: Site, taken: str) -> Sequence[Value]:
    for origin in site.origins:
        scope.graph.fates[origin] = Fate("folded", f"Its condition is known, and always picks the {taken}.")
        for name, body in subgraphs(site.node):
            unused = [] if name == taken else all_origins(body, inner_path(origin, name))
            never = Fate("removed", "Its branch is never taken.")
            scope.graph.fates.update({scope.model.origins[each.path, each.index]: never for each in unused})
    return scope.run_subgraph(site, taken)


def _dtype_and_rank(value: Value) -> str:
    if isinstance(value, Buffer):
        return f"{value.dtype} of rank {value.rank}"
    return f"[{', '.join(map(_dtype_and_rank, value))}]" if isinstance(value, tuple) else described(value)


def _common_types(then: Sequence[Buffer], otherwise: Sequence[Buffer], label: str) -> list[TensorType]:
    """The types of the If's results. Where the branches differ in a size, it becomes a data-dependent size."""
    joined: dict[tuple[Size, Size], Dim] = {}

    def join(*pair: Size) -> Size:
        a, b = pair
        low, high = max(min(sizes.bounds(a)[0], sizes.bounds(b)[0]), 0), max(map(sizes.largest, pair))
        either = Dim(f"{label}#{len(joined)}", low, high, max(low, *map(sizes.typical, pair)))
        return a if a == b else joined.setdefault((a, b), either)

    return [TensorType(x.dtype, tuple(map(join, x.shape, y.shape))) for x, y in zip(then, otherwise)]
