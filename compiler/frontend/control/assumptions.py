"""What is known of the sizes in one part of a graph, because only the runs that meet certain conditions get there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import and_, or_

from compiler.frontend.ports.relations import conjuncts
from compiler.ir import sizes
from compiler.ir.cached import cached_property
from compiler.ir.expr import FALSE, TRUE, Apply, Const, Expr, NonNegative, non_negative
from compiler.ir.sizes import Atom, Size
from compiler.ir.traverse import Rewriter


@dataclass(frozen=True, eq=False)
class Assumptions:
    """`truths` says of each condition whether it holds."""

    truths: Mapping[Expr, bool] = field(default_factory=dict)

    def __or__(self, other: "Assumptions") -> "Assumptions":
        return Assumptions({**self.truths, **other.truths})

    @cached_property
    def condition(self) -> Expr:
        """The condition under which all the assumptions hold."""
        return reduce(and_, (each if holds else negation(each) for each, holds in self.truths.items()), TRUE)

    @property
    def violation(self) -> Expr:
        """The condition under which one of the assumptions fails."""
        return reduce(or_, (negation(each) if holds else each for each, holds in self.truths.items()), FALSE)

    @cached_property
    def fixed(self) -> Mapping[Atom, int]:
        """The sizes that the assumptions leave only one value, as `batch == 1` does."""
        non_negatives = [each.size for each in conjuncts(self.condition) if isinstance(each, NonNegative)]
        found: dict[Atom, int] = {}
        for zero in (size for size in non_negatives if -size in non_negatives or sizes.largest(size) == 0):
            match sizes.terms(zero):
                case [((atom,), 1 | -1 as sign), *_] if isinstance(offset := zero - atom * sign, int):
                    found[atom] = -offset * sign
        return found

    def truth_of(self, condition: Expr) -> bool | None:
        """Returns whether the condition holds, or None if the assumptions do not decide that."""
        known = self.simplified(condition)
        return bool(known.value) if isinstance(known, Const) else None

    def simplified(self, value: Expr) -> Expr:
        return self._rewriter.expr(value) if self.truths else value

    def simplified_size(self, size: Size) -> Size:
        return self._rewriter.size(size)

    @cached_property
    def _rewriter(self) -> Rewriter:
        return _Simplifier(self)


class _Simplifier(Rewriter):
    def __init__(self, assumptions: Assumptions) -> None:
        super().__init__()
        self._sizes: dict[Atom, Size] = dict(assumptions.fixed)
        opposites = {negation(each): not holds for each, holds in assumptions.truths.items()}
        self._truths = {**opposites, **assumptions.truths}

    def expr(self, node: Expr) -> Expr:
        if node in self._truths:
            return TRUE if self._truths[node] else FALSE
        return super().expr(node)

    def size(self, size: Size) -> Size:
        return sizes.rewrite(size, self._atom)

    def _atom(self, atom: Atom) -> Size:
        if atom not in self._sizes:
            self._sizes[atom] = atom.rebuild(self.size)
        return self._sizes[atom]


def negation(condition: Expr) -> Expr:
    """Returns the opposite condition, without a `not` where it can, so that `relations` can solve it."""
    match condition:
        case Apply("not", (inner,)):
            return inner
        case NonNegative(size):
            return non_negative(-1 - size)
    return ~condition
