"""Finds what a model requires of its inputs' sizes, so that verification can choose sizes that the model takes."""

from collections.abc import Iterator, Sequence, Set
from itertools import product

from compiler.ir.expr import TRUE, Expr, Load
from compiler.ir.graph import Module
from compiler.ir.sizes import Dim
from compiler.ir.steps import Branch, Repeat, Require, Steps, blocks
from compiler.ir.traverse import find

_MOST_PAIRED = 12  # Only this many conditions of a branch are paired with those of the other.


def size_conditions(module: Module) -> list[Expr]:
    """Returns the conditions that the sizes must meet for any run to succeed."""
    return _required(tuple(step for call in module.main.calls for step in call.definition.steps), _dims(module))


def branch_conditions(module: Module) -> list[Sequence[Expr]]:
    """Returns, for each branch that data chooses, the conditions of that branch and of the branches around it."""
    dims = _dims(module)

    def inside(steps: Steps, around: tuple[Expr, ...]) -> Iterator[tuple[Expr, ...]]:
        for step in steps:
            is_chosen_by_data = isinstance(step, Branch) and not _is_about(step.value, dims)
            for block in blocks(step):
                own = (*around, *_required(block, dims)) if is_chosen_by_data else around
                yield own
                yield from inside(block, own)

    return list(dict.fromkeys(each for call in module.main.calls for each in inside(call.definition.steps, ()) if each))


def _dims(module: Module) -> Set[Dim]:
    return set(module.signature.dims)


def _is_about(condition: Expr, dims: Set[Dim]) -> bool:
    return condition.variables <= dims and not find(condition, Load)


def _required(steps: Steps, dims: Set[Dim]) -> list[Expr]:
    """Returns conditions that every run through the steps must meet. A loop is taken to make at least one trip."""
    found: list[Expr] = []
    for step in steps:
        match step:
            case Require(condition) if _is_about(condition, dims):
                found.append(condition)
            case Repeat(body=body):
                found += _required(body, dims)
            case Branch(test, then, otherwise) if _is_about(test, dims):
                found += [~test | each for each in _required(then, dims)]
                found += [test | each for each in _required(otherwise, dims)]
            case Branch(_, then, otherwise):
                found += _either(_required(then, dims), _required(otherwise, dims))
    return [each for each in dict.fromkeys(found) if each is not TRUE]


def _either(first: Sequence[Expr], second: Sequence[Expr]) -> list[Expr]:
    """Says that all of the `first` conditions hold, or all of the `second`. It does so in many small conditions and
    not in one large one, because the search for sizes meets conditions one at a time."""
    common = [each for each in first if each in second]
    rests = ([each for each in side if each not in common][:_MOST_PAIRED] for side in (first, second))
    return common + [a | b for a, b in product(*rests)]
