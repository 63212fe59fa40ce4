"""Einsum, as a series of contractions of two operands, each of which can be scheduled as a matrix product."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

from compiler.ir import sizes, tensor
from compiler.ir.expr import Buffer, Expr
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, require
from compiler.ops.common import broadcast, broadcast_shape, require_equal, show
from compiler.ops.registry import operator

Labels = tuple[str, ...]
"""Each axis is labelled by a letter. Under an ellipsis, the last axis is `.1`, the one before is `.2`, and so on."""

_SUBSCRIPTS = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


@dataclass(frozen=True, eq=False)
class _Factor:
    values: Buffer
    labels: Labels


@operator("Einsum")
def einsum(*operands: Buffer, equation: str) -> Buffer:
    factors, result = _parse(equation.replace(" ", ""), operands)
    extents = _extents(factors)

    def live_labels(*group: _Factor) -> Labels:
        """Returns the labels of `group` that the result or another factor still needs."""
        needed = {*result, *(label for other in factors if other not in group for label in other.labels)}
        return tuple(label for label in _labels_of(group) if label in needed)

    def work(pair: Sequence[_Factor]) -> int:
        return math.prod(sizes.typical(extents[label]) for label in _labels_of(pair))

    def presummed(factor: _Factor) -> _Factor:
        """Sums over the labels that only this factor has, which is cheaper before a product than within it."""
        kept = live_labels(factor)
        return factor if set(kept) == set(factor.labels) else _contract([factor], kept, extents)

    if len(factors) > 1:
        factors = list(map(presummed, factors))
    while len(factors) > 2:
        pair = min(combinations(factors, 2), key=work)
        factors = [_contract(pair, live_labels(*pair), extents), *(other for other in factors if other not in pair)]
    return _contract(factors, result, extents).values


def _labels_of(factors: Sequence[_Factor]) -> Labels:
    return tuple(dict.fromkeys(label for factor in factors for label in factor.labels))


def _contract(factors: Sequence[_Factor], kept: Labels, extents: Mapping[str, Size]) -> _Factor:
    """Multiplies the factors, and sums over all their labels but those that are `kept`."""
    summed = tuple(label for label in _labels_of(factors) if label not in kept)

    def term(point: Shape) -> Expr:
        at = dict(zip(kept + summed, point))
        return reduce(Expr.__mul__, (broadcast(f.values, [at[label] for label in f.labels]) for f in factors))

    def element(i: Shape) -> Expr:
        return tensor.reduce("add", [extents[label] for label in summed], lambda k: term(i + k))

    return _Factor(compute([extents[label] for label in kept], element), kept)


def _extents(factors: Sequence[_Factor]) -> dict[str, Size]:
    """Returns the size of each label. A size of 1 broadcasts between operands, but not along a diagonal."""
    extents: dict[str, Size] = {}
    for factor in factors:
        for label, extent in zip(factor.labels, factor.values.shape):
            require_equal(factor.values.shape[factor.labels.index(label)], extent, f"the sizes of diagonal {label!r}")
            (extents[label],) = broadcast_shape([extents.get(label, 1)], [extent])
    return extents


def _parse(equation: str, operands: Sequence[Buffer]) -> tuple[list[_Factor], Labels]:
    """Labels the operands and the result. The implicit result is the ellipsis and then the unique letters, sorted."""
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"{equation!r} has {len(terms)} terms for {len(operands)} operands")
    for term in (*terms, right):
        require(bool(_SUBSCRIPTS.fullmatch(term)), f"a term must be letters and at most one '...', but is {term!r}")

    factors = []
    for term, x in zip(terms, operands):
        labels = _expand_ellipsis(term, x.rank - len(term.replace("...", "")))
        require(len(labels) == x.rank, f"the term {term!r} does not fit an operand of shape {show(x.shape)}")
        factors.append(_Factor(x, labels))

    uses = Counter(label for factor in factors for label in factor.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in uses.items() if count == 1 and label.isalpha()))
    result = _expand_ellipsis(right, sum(not label.isalpha() for label in uses))
    require(len(set(result)) == len(result), f"the result {right!r} repeats a letter")
    require(set(result) <= set(uses), f"the result {right!r} has a letter that {left!r} lacks")
    return factors, result


def _expand_ellipsis(term: str, hidden: int) -> Labels:
    """Returns the labels of a term whose ellipsis, if it has one, stands for `hidden` axes."""
    before, ellipsis, after = term.partition("...")
    return (*before, *(f".{n}" for n in range(hidden if ellipsis else 0, 0, -1)), *after)
