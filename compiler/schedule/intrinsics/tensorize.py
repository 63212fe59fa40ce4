"""Replaces a nest of loops by an intrinsic's implementation, if the nest is the intrinsic's description.

    nest         for y, x, ch:  for r < 6:  for n < 64:   acc[r, n] += w[y, x, ch, n] * in[row(r) + y, x, ch]
    description  for k:         for i < 6:  for j < 64:     c[i, j] += a[i, k] * b[k, j]

Loops are paired first: i with r, j with n, and k with all three of y, x and ch. Then the two values are unified, up
to the order of commuting operands, and each operand of the description is bound to a part of the nest's value. It
is bound as a function of the loops, and not as a pointer with strides, so the rows of a tile may lie anywhere, and
an operand may be computed.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import permutations

from compiler.ir import sizes
from compiler.ir.expr import Apply, Bfloat, Buffer, Cast, Expr, Index, Load
from compiler.ir.loops import (
    Block,
    For,
    LoopFunction,
    Prefetch,
    Stmt,
    Store,
    Threads,
    expressions,
    rewrite,
    statements,
    variables_in,
)
from compiler.ir.sizes import Axis, Dim, Size, Var
from compiler.ir.traverse import Rewriter, Substitution, substitute, walk
from compiler.ir.vector import VectorLoad
from compiler.schedule.common.vectorize import vectorize
from compiler.schedule.intrinsics.registry import TensorIntrin

_COMMUTING = {"add", "mul", "max", "min", "and", "or", "xor", "equal"}

Pairing = Mapping[Size, tuple[Axis, ...]]
Bindings = Mapping[Load, Expr]


class Mismatch(Exception):
    """The nest is not what the intrinsic computes. The message says why."""


@dataclass(frozen=True)
class _Nest:
    """`spatial` loops move the store, and `summed` ones do not."""

    spatial: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    store: Store
    hints: Block


def tensorize(loops: Block, intrin: TensorIntrin) -> Block:
    """Raises `Mismatch` to decline. A prefetch in the nest goes into the implementation's reduction loop."""
    nest, described = _nest(loops), _nest(intrin.description.body)
    pairing = _pair_loops(described, nest)
    found = list(_unify(described.store.value, nest.store.value, {described.store.target: nest.store.target}, pairing))
    if not found:
        raise Mismatch(f"the loops compute {nest.store.value}, and the intrinsic {described.store.value}")
    vectors = _vector_buffers(intrin.implementation) | intrin.matrices
    faults = [next(_faults(bindings, pairing, vectors, intrin.matrices), None) for bindings in found]
    if all(faults):
        raise Mismatch(faults[0])
    hints = nest.hints
    for own in reversed(described.summed):  # One step of the implementation does the work of these loops at once.
        if not _is_open(own) and pairing[own][0] in variables_in(hints):
            hints = (For(pairing[own][0], hints),)
    return _instantiate(intrin.implementation, found[faults.index(None)], pairing, hints)


def _nest(block: Block) -> _Nest:
    axes: list[Axis] = []
    hints: list[Stmt] = []
    while True:
        hints += [stmt for stmt in block if isinstance(stmt, Prefetch)]
        match [stmt for stmt in block if not isinstance(stmt, Prefetch)]:
            case [For(axis, body)] if axis.extent == 1:
                block = rewrite(body, Substitution({axis: 0}))
            case [For(axis, body)]:
                axes.append(axis)
                block = body
            case [Store() as store]:
                spatial = tuple(axis for axis in axes if axis in store.target.variables)
                return _Nest(spatial, tuple(axis for axis in axes if axis not in spatial), store, tuple(hints))
            case _:
                raise Mismatch("the loops are not one nest around one store")


def _pair_loops(described: _Nest, nest: _Nest) -> Pairing:
    """For each loop of the description, those of the nest that it stands for."""
    is_open = bool(described.summed) and isinstance(described.summed[0].extent, Dim)
    fixed = described.summed[is_open:]
    outer = max(len(nest.summed) - len(fixed), 0) if is_open else 0
    pairing: dict[Size, tuple[Axis, ...]] = {described.summed[0]: nest.summed[:outer]} if is_open else {}
    for kind, own, given in ("tile", described.spatial, nest.spatial), ("reduction", fixed, nest.summed[outer:]):
        wanted, found = [axis.extent for axis in own], [axis.extent for axis in given]
        if wanted != found:
            raise Mismatch(f"the {kind} has the extents {found}, and the intrinsic's has {wanted}")
        pairing |= {mine: (theirs,) for mine, theirs in zip(own, given)}
    return pairing


def _unify(pattern: Expr, value: Expr, bindings: Bindings, pairing: Pairing) -> Iterator[Bindings]:
    """Every way to bind the pattern's loads so that it is the value."""
    if pattern.dtype != value.dtype:
        return
    match pattern, value:
        case Load(), _ if bindings.get(pattern, value) is value:
            yield {**bindings, pattern: value}
        case (Cast(inner), Cast(other)) | (Bfloat(inner), Bfloat(other)) if isinstance(value, type(pattern)):
            yield from _unify(inner, other, bindings, pairing)
        case Apply(op, args), Apply(other_op, other_args) if op == other_op:
            for ordered in permutations(other_args) if op in _COMMUTING else [other_args]:
                partial = [bindings]
                for inner, other in zip(args, ordered, strict=True):
                    partial = [more for each in partial for more in _unify(inner, other, each, pairing)]
                yield from partial
        case Index(), Index():  # The description computes with the variable of a loop, as to shift a field.
            paired: dict[Var, Size] = {own: axes[0] for own, axes in pairing.items() if isinstance(own, Axis) and axes}
            yield from [bindings] * (substitute(pattern, paired) is value)
        case _ if pattern is value:
            yield bindings


def _vector_buffers(implementation: LoopFunction) -> dict[Buffer, int]:
    """For each buffer, the most neighbouring elements that the implementation loads or stores at once."""
    loaded = [(x.first.buffer, x.width) for x in walk(*expressions(implementation.body)) if isinstance(x, VectorLoad)]
    stored = [(x.target.buffer, x.value.lanes) for x in statements(implementation.body) if isinstance(x, Store)]
    return dict(sorted([*loaded, *stored], key=lambda pair: pair[1]))


def _faults(
    bindings: Bindings, pairing: Pairing, vectors: Mapping[Buffer, int], matrices: Container[Buffer]
) -> Iterator[str]:
    """The reasons why the intrinsic cannot take the operands as they are bound."""
    (target, accumulator), *operands = bindings.items()
    assert isinstance(accumulator, Load)
    for operand, value in bindings.items():
        allowed = {axis for index in operand.indices for axis in pairing.get(index, ())}
        if extra := [axis for axes in pairing.values() for axis in axes if axis in value.variables - allowed]:
            yield f"{value} moves with the loop over {extra[0]}, and the intrinsic's {operand} does not"
        fixed = [pairing[index][0] for index in operand.indices if isinstance(index, Axis) and not _is_open(index)]
        for along in fixed if operand.buffer in matrices else ():
            if not isinstance(value, Load) or sizes.stride(value.offset, along) is None:
                yield f"{value} is not evenly spaced along {along}, and the intrinsic takes {operand} as a matrix"
        spanned: Size = 1
        for index in reversed(operand.indices):
            if sizes.largest(spanned) < vectors.get(operand.buffer, 1):
                (along, *more) = pairing[index]
                is_computed = (
                    operand is not target
                    and not isinstance(value, Load)
                    and sizes.largest(along.extent) >= vectors[operand.buffer]
                )
                is_contiguous = isinstance(value, Load) and sizes.stride(value.offset, along) == spanned
                if more or not (is_contiguous or (is_computed and spanned == 1)):
                    yield f"{value} is not contiguous along {along}, and the intrinsic takes {operand} as vectors"
                spanned *= along.extent
    for _, value in operands:
        if any(isinstance(node, Load) and node.buffer is accumulator.buffer for node in walk(value)):
            yield f"{value} reads what the loops write, and the intrinsic reads only {target}"


def _instantiate(implementation: LoopFunction, bindings: Bindings, pairing: Pairing, hints: Block) -> Block:
    """The implementation, with the nest's operands and reduction loops in the place of its own."""
    operands = {operand.buffer: operand for operand in bindings}
    open_loops = {own.extent: axes for own, axes in pairing.items() if isinstance(own, Axis) and _is_open(own)}

    def bound(load: Load) -> Expr:
        if load.buffer not in operands:
            return load
        operand = operands[load.buffer]
        pairs = ((own, at) for own, at in zip(operand.indices, load.indices) if isinstance(own, Axis))
        values: dict[Var, Size] = {pairing[own][0]: at for own, at in pairs if not _is_open(own)}
        return substitute(bindings[operand], values)

    class Binding(Rewriter):
        def expr(self, node: Expr) -> Expr:
            """A vector of an operand that is computed, as a widened weight is, is computed in registers."""
            if isinstance(node, VectorLoad) and not isinstance(bound(node.first), Load):
                *outer, last = node.first.indices
                lane = Axis("own_lane", node.width)
                return vectorize(bound(node.first.buffer[(*outer, last + lane)]), lane)
            return super().expr(node)

    def expanded(stmt: Stmt) -> Block:
        """The loop over the symbolic extent becomes the nest's own. Other loops get names that cannot clash."""
        if not isinstance(stmt, For | Threads):
            return (stmt,)
        body = tuple(inner for each in stmt.body for inner in expanded(each))
        if stmt.axis.extent not in open_loops:
            axis = Axis(f"own_{stmt.axis.name}", stmt.axis.extent)
            return (replace(stmt, axis=axis, body=rewrite(body, Substitution({stmt.axis: axis}))),)
        body = hints + body
        for axis in reversed(open_loops[stmt.axis.extent]):
            body = (For(axis, body),)
        return body

    block = tuple(inner for stmt in implementation.body for inner in expanded(stmt))
    hinted = set(walk(*expressions(hints)))
    return rewrite(block, Binding(lambda node: bound(node) if isinstance(node, Load) and node not in hinted else node))


def _is_open(axis: Axis) -> bool:
    return isinstance(axis.extent, Dim)
