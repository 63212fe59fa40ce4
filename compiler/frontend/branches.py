"""If. A condition that is known at compile time leaves only its branch; any other is decided by the host."""

from collections.abc import Sequence
from functools import partial

from compiler.frontend.files import subgraphs
from compiler.frontend.importer import Importer, structured
from compiler.frontend.nodes import all_origins, inner_path
from compiler.frontend.site import Site, Value, flattened, names_for, regrouped, tensor
from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Const, Expr, Load, index
from compiler.ir.graph import Fate
from compiler.ir.sizes import Dim, Size
from compiler.ir.steps import Definition
from compiler.ir.tensor import Malformed, Unsupported, branch, copy, declare, inline, learn, trace
from compiler.ir.types import TensorType
from compiler.ops.common import scalar
from compiler.ops.registry import call_of
from compiler.transform import GraphBuilder
from compiler.transform.symbolic import as_size

_BRANCHES = ("then_branch", "else_branch")


def condition_of(graph: GraphBuilder, value: Value) -> Expr:
    """A constant, a formula over sizes, or the load of the data."""
    flag = tensor(value, "the condition")
    if flag.dtype != DType.BOOL or flag.size != 1:
        raise Malformed(f"the condition must be one bool, but is {flag.type}")
    return graph.elements(flag)[0]


def decided(condition: Expr) -> bool | None:
    known = condition.value if isinstance(condition, Const) else as_size(condition)
    return bool(known) if isinstance(known, int) else None


@structured("If")
def _if(scope: Importer, site: Site) -> Sequence[Value]:
    condition = condition_of(scope.graph, site.argument(0))
    if (taken := decided(condition)) is not None:
        return _only(scope, site, _BRANCHES[not taken])

    sides = [scope.apart(), scope.apart()]
    then, otherwise = (side.run_subgraph(site, name) for side, name in zip(sides, _BRANCHES))
    if not len(then) == len(otherwise) >= len(site.names):
        raise Malformed(f"it has {len(site.names)} outputs, but its branches give {len(then)} and {len(otherwise)}")
    then, otherwise = then[: len(site.names)], otherwise[: len(site.names)]
    if list(map(_form, then)) != list(map(_form, otherwise)):
        advice = (
            "the input that decides it through `constants`" if isinstance(condition, Load) else "the sizes it tests"
        )
        forms = " and ".join(f"({', '.join(map(_form, values))})" for values in (then, otherwise))
        raise Unsupported(f"its branches must give the same types and ranks, but give {forms}; fix {advice}")
    if not flattened(then):
        return then
    label, flag = site.names[0], tensor(site.argument(0), "the condition")
    bodies = [side.definition([], flattened(values), label) for side, values in zip(sides, (then, otherwise))]
    operands = list(dict.fromkeys([flag, *bodies[0].params, *bodies[1].params]))
    types = _common_types(flattened(then), flattened(otherwise), label)

    def define(*given: Buffer) -> list[Buffer]:
        def run(body: Definition) -> None:
            ys = inline(body, [given[operands.index(x)] for x in body.params])
            differing = {dim: size for y, z in zip(ys, types) for size, dim in zip(y.shape, z.shape) if size != dim}
            for dim, size in differing.items():
                assert isinstance(dim, Dim)
                learn(index(size), dim)
            for y, result in zip(ys, results):
                copy(y, into=result)

        results = [declare(each.dtype, each.shape) for each in types]
        value = scalar(given[0]) if isinstance(condition, Load) else condition
        branch(value, partial(run, bodies[0]), partial(run, bodies[1]))
        return results

    scope.graph.fates.update(sides[0].graph.fates | sides[1].graph.fates)
    definition = trace(define, [x.type for x in operands])
    call = call_of("If", definition, operands, {}, names_for(then, site.names), site.origins)
    return regrouped(scope.add(call, site), then)


def _only(scope: Importer, site: Site, taken: str) -> Sequence[Value]:
    for origin in site.origins:
        scope.graph.fates[origin] = Fate("folded", f"Its condition is known, and always picks the {taken}.")
        for name, body in subgraphs(site.node):
            unused = [] if name == taken else all_origins(body, inner_path(origin, name))
            never = Fate("removed", "Its branch is never taken.")
            scope.graph.fates.update({scope.model.origins[each.path, each.index]: never for each in unused})
    return scope.run_subgraph(site, taken)


def _form(value: Value) -> str:
    if isinstance(value, Buffer):
        return f"{value.dtype} of rank {value.rank}"
    return "nothing" if value is None else f"[{', '.join(map(_form, value))}]"


def _common_types(then: Sequence[Buffer], otherwise: Sequence[Buffer], label: str) -> list[TensorType]:
    """Each pair of sizes that differ becomes one size, which the branch that runs learns."""
    joined: dict[tuple[Size, Size], Dim] = {}

    def join(*pair: Size) -> Size:
        a, b = pair
        low, high = max(min(sizes.bounds(a)[0], sizes.bounds(b)[0]), 0), max(map(sizes.largest, pair))
        either = Dim(f"{label}#{len(joined)}", low, high, max(low, *map(sizes.typical, pair)))
        return a if a == b else joined.setdefault((a, b), either)

    return [TensorType(x.dtype, tuple(map(join, x.shape, y.shape))) for x, y in zip(then, otherwise)]
