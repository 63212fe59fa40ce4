"""Gives attention over a long cache a second form, for runs that bring a single token.

The tasks of a chain of contractions share out its rows, and one token has too few: a head's whole cache falls to one
thread. In the second form each member of the chain is a stage again, whose schedule can share out the cache instead.

    if tokens == 1 and the cache is long:   scores = q * keys;   shares = softmax(scores);   y = shares * values
    else:                                   the chain
"""

from collections.abc import Mapping
from dataclasses import replace

from compiler.ir import sizes
from compiler.ir.expr import FALSE, TRUE, Buffer, Expr, Scope, non_negative, same
from compiler.ir.loops import Compute, Group, LoopFunction, Stmt, statements
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis, Size, Var
from compiler.ir.steps import Branch, Step
from compiler.ir.traverse import Rewriter, Substitution, renaming
from compiler.lower.axes import normalised
from compiler.lower.contraction import analyse
from compiler.lower.op_patterns import OpPattern

_LONG_CACHE = 128  # A shorter cache is too little work to share out.


def unchained_for_one_token(stage: LoopFunction) -> Step:
    chain = stage.group
    last = analyse(chain.body[-1]) if chain and isinstance(chain.body[-1], Compute) else None
    if not (chain and last and last.reads_state):
        return stage
    one_token: dict[Var, Size] = dict.fromkeys(sizes.variables(last.m), 1)
    applies = non_negative(last.k - _LONG_CACHE)
    for dim in one_token:
        applies &= same(dim, 1)
    if applies is FALSE:
        return stage
    results = [_results(member)[-1] for member in chain.body]
    stored = {x: replace(x, name=f"{results[-1].name}~{x.name}", scope=Scope.GLOBAL) for x in results[:-1]}
    buffers = {x: _resized(stored.get(x, x), one_token) for x in _results(chain)[:-1]}
    members = []
    for member, result in zip(chain.body, results):
        pattern = OpPattern.REDUCTION if isinstance(member, Group) else OpPattern.OUT_FUSABLE
        body = (_specialised(member, one_token, buffers),)
        members.append(
            replace(stage, outputs=(buffers.get(result, result),), body=body).with_attr("op_pattern", pattern)
        )
    return Branch(applies, tuple(members), () if applies is TRUE else (stage,), origins=stage.origins)


def _results(stmt: Stmt) -> list[Buffer]:
    return [each.output for each in statements((stmt,)) if isinstance(each, Compute)]


def _resized(buffer: Buffer, values: Mapping[Var, Size]) -> Buffer:
    return replace(buffer, shape=tuple(sizes.substitute(size, values) for size in buffer.shape))


def _specialised(stmt: Stmt, values: Mapping[Var, Size], buffers: Mapping[Buffer, Buffer]) -> Stmt:
    """The statement for runs whose sizes have these `values`, with its `buffers` replaced."""
    if isinstance(stmt, Group):
        body = tuple(_specialised(each, values, buffers) for each in stmt.body)
        return Group(sizes.substitute(stmt.rows, values), body)
    assert isinstance(stmt, Compute)
    axes = {axis: Axis(axis.name, sizes.substitute(axis.extent, values)) for axis in stmt.all_axes}
    substitution = Substitution(dict[Var, Size](axes.items()) | dict(values))

    def over_new_axes(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        return Reduce(node.op, tuple(axes[axis] for axis in node.axes), substitution.expr(node.body))

    compute = stmt.rewritten(Rewriter(over_new_axes)).rewritten(substitution).rewritten(renaming(buffers))
    return normalised(replace(compute, axes=tuple(axes[axis] for axis in stmt.axes)))
