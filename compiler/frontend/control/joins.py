"""Joins values that different runs compute in different ways, in one call that branches between the ways."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from compiler.frontend.control.assumptions import Assumptions
from compiler.frontend.control.packing import packed, parts_of, ragged_axis
from compiler.frontend.control.pieces import Pieces, Tail
from compiler.frontend.site import Value, flattened, names_for, regrouped
from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr, Load, index
from compiler.ir.loops import LoopFunction
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.origins import Origin
from compiler.ir.sizes import Dim, Shape, Size
from compiler.ir.steps import Definition, Require, is_size_check
from compiler.ir.tensor import branch, compute, copy, declare, fail, inline, read_size, require, trace
from compiler.ir.traverse import find, renaming
from compiler.ops.common import replaced
from compiler.ops.registry import call_of
from compiler.ops.stepping import zeros

if TYPE_CHECKING:
    from compiler.frontend.importer import Importer

Checks = Mapping[Expr, str]
"""Conditions that a run must meet, each with the message for a run that does not."""


@dataclass(frozen=True, eq=False)
class Way:
    """The runs that meet `when` compute `values` by the calls in the builder of `scope`."""

    when: Assumptions
    scope: Importer
    values: Sequence[Value]


def kind_of(value: Value) -> str:
    """Describes a value. Values can be joined if their descriptions are equal."""
    if isinstance(value, Buffer):
        return f"{value.dtype} of rank {value.rank}"
    if isinstance(value, Tail):
        return f"the loop's sequence {value.label!r}"
    return "nothing" if value is None else "a sequence"


def layout_of(value: Value) -> object:
    """Values with equal layouts can be joined tensor by tensor. Other sequences must be packed first."""
    if isinstance(value, tuple):
        return tuple(map(layout_of, value))
    if isinstance(value, Tail):
        return value.label, layout_of(value.added)
    return value if isinstance(value, Pieces) else kind_of(value)


def join(
    scope: Importer, ways: Sequence[Way], checks: Checks, names: Sequence[str], origins: tuple[Origin, ...]
) -> list[Value]:
    """Adds the call, and returns the joined values. Each run that passes the `checks` must take one of the `ways`."""
    columns = [_in_one_layout(ways, [way.values[n] for way in ways], name) for n, name in enumerate(names)]
    ways = [replace(way, values=values) for way, values in zip(ways, zip(*columns))]
    like = list(ways[0].values)
    if not flattened(like):
        return like
    bodies = [way.scope.definition([], flattened(way.values), f"{names[0]}~way{n}") for n, way in enumerate(ways)]
    flags = (load.buffer for each in (*checks, ways[0].when.condition) for load in find(each, Load))
    operands = list(dict.fromkeys([*flags, *(x for body in bodies for x in body.params)]))
    shapes, sizes_set = _common_shapes(ways, bodies, names[0])
    sources = None if sizes_set[0] else _common_sources(ways, bodies)

    def as_views(param_of: Mapping[Buffer, Buffer], viewed: Sequence[Buffer]) -> list[Buffer]:
        for way, body in zip(ways, bodies):
            for step in (step for step in body.steps if isinstance(step, Require)):
                require(way.when.violation | way.when.simplified(step.value), step.message)
        return [_view(param_of[x], shape) for x, shape in zip(viewed, shapes)]

    def by_branches(param_of: Mapping[Buffer, Buffer]) -> list[Buffer]:
        def take(n: int) -> None:
            ys = inline(bodies[n], [param_of[x] for x in bodies[n].params])
            for dim, size in sizes_set[n].items():
                read_size(index(size), dim)
            for y, result in zip(ys, results):
                copy(y, into=result)

        def choose_from(n: int) -> None:
            if n == len(ways) - 1:
                take(n)
            else:
                branch(renaming(param_of).expr(ways[n].when.condition), partial(take, n), partial(choose_from, n + 1))

        results = [declare(y.dtype, shape) for y, shape in zip(flattened(like), shapes)]
        choose_from(0)
        return results

    def define(*params: Buffer) -> list[Buffer]:
        param_of = dict(zip(operands, params))
        for condition, message in checks.items():
            _check(renaming(param_of).expr(condition), message)
        return as_views(param_of, sources) if sources else by_branches(param_of)

    if sources:  # The nodes of the ways leave no steps, so the call itself must stand for them.
        origins = tuple(dict.fromkeys([*origins, *(x for body in bodies for step in body.steps for x in step.origins)]))
    definition = trace(define, [x.type for x in operands])
    return regrouped(scope.add(call_of("If", definition, operands, {}, names_for(like, names), origins)), like)


def _check(condition: Expr, message: str) -> None:
    """A condition on data stays a branch, from which verification learns that the model has an If there."""
    if find(condition, Load):
        branch(condition, lambda: None, partial(fail, message))
    else:
        require(condition, message)


def _in_one_layout(ways: Sequence[Way], values: Sequence[Value], name: str) -> Sequence[Value]:
    """Returns the value of each way. If they are sequences that differ in their layout, they are packed alike."""
    if len(set(map(layout_of, values))) == 1:
        return values
    sequences = [x.added if isinstance(x, Tail) else x for x in values if isinstance(x, tuple | Pieces | Tail)]
    axis = ragged_axis(ways[0].scope, [part for items in sequences for part in parts_of(items)])
    labels = [f"{name}~way{n}" for n in range(len(ways))]
    filled = [items and packed(way.scope, parts_of(items), axis, x) for way, items, x in zip(ways, sequences, labels)]
    like = next(each for each in filled if isinstance(each, Pieces))
    alike = [each or _empty(way.scope, like, label) for way, each, label in zip(ways, filled, labels)]
    return [Tail(values[0].label, each) for each in alike] if isinstance(values[0], Tail) else alike


def _empty(scope: Importer, like: Pieces, name: str) -> Pieces:
    """Returns a sequence without items. Its sizes are those of `like`, but 0 where only another way computes them."""
    known = [size if sizes.variables(size) <= scope.model.input_dims else 0 for size in like.whole.shape]
    shapes = replaced(known, like.axis, 0), (0,)  # The second is for the item sizes of a ragged sequence.
    tensors = (
        scope.graph.define("EmptySequence", partial(zeros, x.dtype, shape), [], f"{name}~empty{n}")[0]
        for n, (x, shape) in enumerate(zip(like.tensors, shapes))
    )
    return like.with_tensors(tensors)


def _common_shapes(
    ways: Sequence[Way], bodies: Sequence[Definition], label: str
) -> tuple[list[Shape], list[dict[Dim, Size]]]:
    """Returns the shapes of the results, and the data-dependent sizes that each way must set in them.

    One way's size serves for all if it equals each way's own under that way's assumptions. So `batch` serves for a way
    that gives 1 where `batch == 1`.
    """
    dims: dict[Shape, Dim] = {}

    def common(*options: Size) -> Size:
        for size in options:
            if all(way.when.simplified_size(size - own) == 0 for way, own in zip(ways, options)):
                return size
        return dims.setdefault(options, sizes.covering_dim(f"{label}#{len(dims)}", options))

    shapes = [tuple(map(common, *(y.shape for y in ys))) for ys in zip(*(body.results for body in bodies))]
    return shapes, [{dim: options[n] for options, dim in dims.items()} for n in range(len(ways))]


def _common_sources(ways: Sequence[Way], bodies: Sequence[Definition]) -> list[Buffer] | None:
    """Returns the tensor that each result is a view of, if the ways agree on that and so need no branch."""
    if find(ways[0].when.condition, Load):
        return None
    first, *others = (_viewed_params(body, way.when) for way, body in zip(ways, bodies))
    return first if all(each == first for each in others) else None


def _viewed_params(body: Definition, when: Assumptions) -> list[Buffer] | None:
    """Returns the parameter that each result is a view of, if the body only gives its parameters other shapes."""
    source = {x: x for x in body.params}
    for step in (step for step in body.steps if not is_size_check(step)):
        stage = step.compute if isinstance(step, LoopFunction) else None
        if not (stage and isinstance(load := stage.value, Load) and load.buffer in source):
            return None
        if when.simplified_size(load.offset - stage.target.offset) != 0:
            return None
        source[stage.output] = source[load.buffer]
    return [source[y] for y in body.results] if source.keys() >= set(body.results) else None


def _view(x: Buffer, shape: Shape) -> Buffer:
    return compute(shape, lambda i: x[unflatten(flatten(i, shape), x.shape)])
