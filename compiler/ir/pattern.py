"""Patterns over calls.

    x = Value("x")
    swish = Op("Mul", x, Op("Sigmoid", x))

A name stands for the same value or call wherever it appears. The operands of Add and Mul match in either order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function

_COMMUTATIVE = ("Add", "Mul")


@dataclass(frozen=True)
class Value:
    """Matches any value, or only a constant if `constant` is set."""

    name: str
    constant: bool = False


@dataclass(frozen=True)
class Number:
    """Matches a constant of one element that equals this number, within float32's precision."""

    value: float


class Op:
    """Matches the first result of a call of `op`. Operands beyond those that are listed may be anything."""

    def __init__(self, op: str, *operands: Pattern, name: str | None = None) -> None:
        self.op, self.operands, self.name = op, operands, name


class OneOf:
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


Pattern: TypeAlias = Value | Number | Op | OneOf


@dataclass(frozen=True)
class Match:
    """`calls` holds every call that was matched, each after those that it reads."""

    calls: tuple[Call, ...] = ()
    values: Mapping[str, Buffer] = field(default_factory=dict)
    named: Mapping[str, Call] = field(default_factory=dict)


def match(pattern: Pattern, call: Call, function: Function) -> Match | None:
    return next(matches(pattern, call, function), None)


def matches(pattern: Pattern, call: Call, function: Function) -> Iterator[Match]:
    """Yields each match that ends in `call`, and whose intermediate values have no other reader and are no `Value`."""

    def is_private(value: Buffer, found: Match) -> bool:
        return value not in function.outputs and all(user in found.calls for user in function.consumers.get(value, ()))

    for found in _matches(pattern, call.results[0], function, Match()):
        inside = [value for inner in found.calls for value in inner.results if value != call.results[0]]
        if all(is_private(value, found) and value not in found.values.values() for value in inside):
            yield found


def _matches(pattern: Pattern, value: Buffer | None, function: Function, so_far: Match) -> Iterator[Match]:
    if value is None:
        return
    data, call = function.constants.get(value), function.producers.get(value)
    match pattern:
        case Value(name, constant) if so_far.values.get(name, value) is value and (data is not None or not constant):
            yield replace(so_far, values={**so_far.values, name: value})
        case Number(number) if data is not None and data.size == 1 and math.isclose(data.item(), number, rel_tol=1e-6):
            yield so_far
        case OneOf():
            for choice in pattern.choices:
                yield from _matches(choice, value, function, so_far)
        case Op() if call and call.op == pattern.op and value is call.results[0]:
            if len(call.operands) < len(pattern.operands) or so_far.named.get(pattern.name or "", call) is not call:
                return
            for operands in (call.operands, call.operands[::-1]) if call.op in _COMMUTATIVE else (call.operands,):
                partial = [so_far]
                for inner, operand in zip(pattern.operands, operands):
                    partial = [longer for each in partial for longer in _matches(inner, operand, function, each)]
                for found in partial:
                    named = {**found.named, pattern.name: call} if pattern.name else found.named
                    yield Match(tuple(dict.fromkeys((*found.calls, call))), found.values, named)
