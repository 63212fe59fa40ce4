"""Bounded integer expressions, which serve shapes and indices alike.

    Size  = int | Term
    Term  = Atom | Poly                      a sum of integer multiples of products of atoms
    Atom  = Dim | Axis | Div | Mod | Min | Max | Broadcast | OrElse | (expr.Lookup)

Arithmetic keeps the polynomial in one canonical form, so `batch * (past + new)` and `new * batch + batch * past`
are the same object, and a result that is constant is a plain `int`. Every term knows its bounds, and division,
remainder, minimum and maximum use them to disappear where they can: `(32 * head + lane) // 32` is `head`
when `lane` is an axis of extent 32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import TypeAlias
from zlib import crc32

from compiler.ir.cached import cached_property
from compiler.ir.interned import Interned
from compiler.limits import OPEN

Monomial: TypeAlias = "tuple[Atom, ...]"
Bounds: TypeAlias = tuple[int, int]

_LONGEST_SPELLING = 80


class Term(metaclass=Interned):
    """A size that is not a constant. `//` and `%` round down, and their divisor must not be negative."""

    @cached_property
    def bounds(self) -> Bounds:
        """The least and greatest values, inclusive. They may be wider than the true range, never narrower."""
        raise NotImplementedError

    @cached_property
    def variables(self) -> frozenset[Var]:
        raise NotImplementedError

    @cached_property
    def text(self) -> str:
        raise NotImplementedError

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Every atom in the term, outermost first. The parts of a named atom are listed only once."""
        named: set[Atom] = set()

        def inside(part: Size) -> Iterator[Atom]:
            for monomial, _ in terms(part):
                for atom in monomial:
                    yield atom
                    if isinstance(atom, Binary) and atom not in named:
                        named.update([atom] if atom.is_named else [])
                        yield from inside(atom.left)
                        yield from inside(atom.right)

        return tuple(inside(self))

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __sub__(self, other: Size) -> Size:
        return _add(self, -other)

    def __rsub__(self, other: Size) -> Size:
        return _add(other, -self)

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return _modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _modulo(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Term
Shape: TypeAlias = tuple[Size, ...]


class Atom(Term):
    """A factor of a polynomial."""

    def rebuild(self, change: Callable[[Size], Size]) -> Size:
        """This atom with `change` applied to the sizes directly inside it."""
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Var(Atom):
    name: str

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset([self])

    @cached_property
    def text(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Dim(Var):
    """A size that the host knows at run time: an input's dimension, or a data-dependent size."""

    low: int
    high: int
    typical: int

    @cached_property
    def bounds(self) -> Bounds:
        return self.low, self.high


class OpenDim(Dim):
    """A size for which the user has stated no maximum. Its `high` serves proofs, and no memory is planned for it."""


class OpenInputDim(OpenDim):
    """An open size that is read from an input's shape, and so is known before the run begins."""


class DrawCount(Dim):
    """How often a random operator has run in this context. It starts at 0, and lasts from one run to the next."""


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Var):
    """A loop variable, which runs from 0 up to its extent."""

    extent: Size

    @cached_property
    def bounds(self) -> Bounds:
        return 0, max(bounds(self.extent)[1] - 1, 0)

    @property
    def index(self) -> Size:
        """The axis as an index, which is plain 0 if its extent is 1."""
        return 0 if self.extent == 1 else self


Axes: TypeAlias = tuple[Axis, ...]


def extents(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom):
    left: Size
    right: Size

    @cached_property
    def variables(self) -> frozenset[Var]:
        return variables(self.left) | variables(self.right)

    @cached_property
    def spelling(self) -> str:
        return f"{type(self).__name__.lower()}({self.left}, {self.right})"

    @cached_property
    def is_named(self) -> bool:
        """Whether this is a long formula of dimensions, which is printed as a name and is opaque to proofs. Formulas
        share their parts, so their full text could otherwise double in length with each operator."""
        return len(self.spelling) > _LONGEST_SPELLING and all(isinstance(var, Dim) for var in self.variables)

    @cached_property
    def text(self) -> str:
        return f"size_{crc32(self.spelling.encode()):08x}" if self.is_named else self.spelling

    def rebuild(self, change: Callable[[Size], Size]) -> Size:
        return _BUILDERS[type(self)](change(self.left), change(self.right))


class Div(Binary):
    @cached_property
    def bounds(self) -> Bounds:
        corners = [a // max(b, 1) for a in bounds(self.left) for b in bounds(self.right)]
        return min(corners), max(corners)

    @cached_property
    def spelling(self) -> str:
        return f"({_grouped(self.left)} // {_grouped(self.right)})"


class Mod(Binary):
    @cached_property
    def bounds(self) -> Bounds:
        return 0, max(bounds(self.right)[1] - 1, 0)

    @cached_property
    def spelling(self) -> str:
        return f"({_grouped(self.left)} % {_grouped(self.right)})"


class Min(Binary):
    @cached_property
    def bounds(self) -> Bounds:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        return min(a, c), min(b, d)


class Max(Binary):
    @cached_property
    def bounds(self) -> Bounds:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        return max(a, c), max(b, d)


class _Either(Binary):
    @cached_property
    def bounds(self) -> Bounds:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        return min(a, c), max(b, d)


class Broadcast(_Either):
    """The left size, or the right one where the left is 1."""


class OrElse(_Either):
    """The left size, or the right one where the left is 0."""


@dataclass(frozen=True, eq=False, repr=False)
class Poly(Term):
    """Monomials with their coefficients, highest degree first; the constant term has the empty monomial."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def bounds(self) -> Bounds:
        low = high = 0
        for monomial, coefficient in self.terms:
            corners = [coefficient]
            for atom in monomial:
                corners = [a * b for a in (min(corners), max(corners)) for b in atom.bounds]
            low, high = low + min(corners), high + max(corners)
        if not all(isinstance(var, Dim) for var in self.variables):
            return low, high
        for monomial, coefficient in self.terms:
            match monomial:
                case (Div(left, int(by)) as atom,) if atom.variables & variables(rest := self - atom * coefficient):
                    # Intervals miss that the terms of `x - 2 * (x // 2)` move together. Undoing the division shows it.
                    (a, b), slack = bounds(rest * by + left * coefficient), coefficient * (by - 1)
                    return max(low, -((max(slack, 0) - a) // by)), min(high, (b - min(slack, 0)) // by)
        return low, high

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def text(self) -> str:
        return spell(self, str)


def spell(size: Size, atom_text: Callable[[Atom], str]) -> str:
    """The polynomial in the notation that Python and C share, with each atom written by `atom_text`."""
    text = ""
    for monomial, coefficient in sorted(terms(size), key=lambda term: term[1] < 0):
        factors = [atom_text(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return text[3:] if text.startswith(" +") else f"-{text[3:]}" if text else "0"


def _grouped(size: Size) -> str:
    return f"({size})" if isinstance(size, Poly) else str(size)


# Reading a size


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Term) else (size, size)


def largest(size: Size) -> int:
    return bounds(size)[1]


def variables(size: Size) -> frozenset[Var]:
    return size.variables if isinstance(size, Term) else frozenset()


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    """The size as a sum of (monomial, coefficient) pairs."""
    if isinstance(size, Poly):
        return size.terms
    if isinstance(size, Atom):
        return (((size,), 1),)
    assert not isinstance(size, Term)
    return (((), int(size)),) if size else ()


def is_open(size: Size) -> bool:
    """Whether the size depends on a dimension that has no stated maximum."""
    return any(isinstance(var, OpenDim) for var in variables(size))


def covering_dim(name: str, options: Sequence[Size]) -> Dim:
    """A dimension whose range holds each of the sizes. It is open if any of them is."""
    low, high = max(min(bounds(size)[0] for size in options), 0), max(map(largest, options))
    expected = max(low, *map(typical, options))
    if any(map(is_open, options)):
        return OpenDim(name, low, min(high, OPEN - 1), min(expected, OPEN - 1))
    return Dim(name, low, high, expected)


def is_unbounded(size: Size) -> bool:
    """Whether the size is open, and the model does not limit it either, as it does the length of a Slice."""
    return is_open(size) and largest(size) >= OPEN // 64


def atoms(size: Size) -> tuple[Atom, ...]:
    return size.atoms if isinstance(size, Term) else ()


def stride(size: Size, var: Var) -> Size | None:
    """How much `size` grows when `var` grows by one, or None if it is not linear in `var`."""
    found: dict[Monomial, int] = {}
    for monomial, coefficient in terms(size):
        users = [atom for atom in monomial if var in atom.variables]
        if users and users != [var]:
            return None
        if users:
            found[tuple(atom for atom in monomial if atom is not var)] = coefficient
    return _from_terms(found)


def value_at(size: Size, values: Mapping[Var, int]) -> int:
    """The number that `size` is when its variables have these values."""
    result = substitute(size, values)
    if isinstance(result, Term):
        raise KeyError(f"{size} has variables without a value: {result}")
    return result


def least_at(size: Size, values: Mapping[Var, int]) -> int:
    """A lower bound on an extent, when some of its variables have these values."""
    return max(bounds(substitute(size, values))[0], 0)


@lru_cache(maxsize=1 << 14)
def typical(size: Size) -> int:
    """The value that tiles and estimates assume. A `Dim` is at its typical value, and all else at its largest."""
    return largest(substitute(size, {var: _typical_value(var) for var in variables(size)}))


def _typical_value(var: Var) -> int:
    if isinstance(var, Axis) and is_open(var.extent):
        return max(typical(var.extent) - 1, 0)
    return var.typical if isinstance(var, Dim) else var.bounds[1]


@lru_cache(maxsize=1 << 16)
def never_negative(size: Size) -> bool:
    """Whether `size >= 0` can be proved. Beyond intervals, it uses that an axis stays below its extent."""
    low, high = bounds(size)
    if low >= 0 or high < 0:
        return low >= 0
    for monomial, _ in terms(size):
        for atom in monomial:
            if isinstance(atom, Binary) and atom.is_named:
                continue
            slope = _from_terms({_without(m, (atom,)): c for m, c in terms(size) if atom in m})
            if atom in atoms(slope):
                continue
            rising, falling = bounds(slope)[0] >= 0, bounds(slope)[1] <= 0
            worst: list[Size] = []
            if isinstance(atom, Axis) and falling:
                worst = [atom.extent - 1]
            elif isinstance(atom, Mod) and falling:
                worst = [atom.right - 1]
            elif (isinstance(atom, Min) and falling) or (isinstance(atom, Max) and rising):
                worst = [atom.left, atom.right]
            if worst:
                return any(never_negative(size + slope * (value - atom)) for value in worst)
    return False


# Building a size


def total(sizes: Iterable[Size]) -> Size:
    found: dict[Monomial, int] = {}
    for size in sizes:
        if not isinstance(size, Term | int):
            raise TypeError(f"a size cannot be added to {type(size).__name__}")
        for monomial, coefficient in terms(size):
            found[monomial] = found.get(monomial, 0) + coefficient
    return _from_terms(found)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def least(a: Size, b: Size) -> Size:
    return a if never_negative(b - a) else b if never_negative(a - b) else _extremum(Min, a, b)


def greatest(a: Size, b: Size) -> Size:
    return b if never_negative(b - a) else a if never_negative(a - b) else _extremum(Max, a, b)


def _extremum(kind: type[Min | Max], a: Size, b: Size) -> Size:
    """Builds the atom, and drops a side of an inner one that never wins: `max(max(x, 0) - 1, 0)` is `max(x - 1, 0)`."""
    sign = 1 if kind is Max else -1
    for nested, other in ((a, b), (b, a)) if all(isinstance(x, Dim) for x in variables(a) | variables(b)) else ():
        for monomial, coefficient in terms(nested):
            match monomial:
                case (Min() | Max() as atom,) if isinstance(atom, kind) == (coefficient > 0):
                    left, right = (nested + (side - atom) * coefficient for side in (atom.left, atom.right))
                    for loser, rest in (left, right), (right, left):
                        if bounds((other - loser) * sign)[0] >= 0:
                            return _BUILDERS[kind](rest, other)
    return kind(*sorted((a, b), key=str))


def broadcast(a: Size, b: Size) -> Size:
    """What two sizes broadcast to, given that they do. The formula is the same for any order and grouping."""

    def sources(size: Size) -> set[Size]:
        return sources(size.left) | sources(size.right) if isinstance(size, Broadcast) else {size}

    ordered = sorted((sources(a) | sources(b)) - {1}, key=lambda size: (isinstance(size, Term), str(size)))
    never_one = [size for size in ordered if not bounds(size)[0] <= 1 <= bounds(size)[1]]
    return never_one[0] if never_one else reduce(Broadcast, ordered) if ordered else 1


def or_else(a: Size, b: Size) -> Size:
    low, high = bounds(a)
    return b if a == 0 else a if b in (a, 0) or not low <= 0 <= high else OrElse(a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return least(greatest(size, low), high)


def rewrite(size: Size, change: Callable[[Atom], Size]) -> Size:
    """`size` with each of its factors replaced by `change(factor)`."""
    if isinstance(size, Atom):
        return change(size)
    return total(product(map(change, monomial)) * coefficient for monomial, coefficient in terms(size))


def substitute(size: Size, values: Mapping[Var, Size]) -> Size:
    """Replaces the variables all at once, and simplifies."""
    if variables(size).isdisjoint(values):
        return size
    done: dict[Atom, Size] = {}

    def change(atom: Atom) -> Size:
        if atom not in done:
            done[atom] = values.get(atom, atom) if isinstance(atom, Var) else atom.rebuild(visit)
        return done[atom]

    def visit(part: Size) -> Size:
        return part if variables(part).isdisjoint(values) else rewrite(part, change)

    return rewrite(size, change)


@lru_cache(maxsize=1 << 14)
def recombine(size: Size) -> Size:
    """Undoes a split: `n * (x // n) + x % n` is `x`."""

    def divisions(s: Size) -> set[Atom]:
        return {atom for monomial, _ in terms(s) for atom in monomial if isinstance(atom, Div | Mod)}

    if len(before := divisions(size)) < 2:
        return size
    for mod in (atom for monomial, _ in terms(size) for atom in monomial if isinstance(atom, Mod)):
        quotient = _floor_divide(mod.left, mod.right)
        candidate = rewrite(size, lambda atom: mod.left - mod.right * quotient if atom is mod else atom)  # noqa: B023
        if len(after := divisions(candidate)) < len(before) and after.isdisjoint(divisions(quotient)):
            return recombine(candidate)
    return size


# The canonical form of a polynomial


def _order(atom: Atom) -> tuple[str, Bounds]:
    return atom.text, atom.bounds


def _from_terms(found: Mapping[Monomial, int]) -> Size:
    kept = [(monomial, coefficient) for monomial, coefficient in found.items() if coefficient]
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    kept.sort(key=lambda term: (-len(term[0]), [_order(atom) for atom in term[0]]))
    return Poly(tuple(kept))


@lru_cache(maxsize=1 << 14, typed=True)
def _add(a: Size, b: Size) -> Size:
    return total((a, b))


@lru_cache(maxsize=1 << 14, typed=True)
def _multiply(a: Size, b: Size) -> Size:
    if not isinstance(b, Term | int):
        raise TypeError(f"a size cannot be multiplied by {type(b).__name__}")
    found: dict[Monomial, int] = {}
    for left, c in terms(a):
        for right, d in terms(b):
            monomial = tuple(sorted(left + right, key=_order)) if left and right else left or right
            found[monomial] = found.get(monomial, 0) + c * d
    return _from_terms(found)


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    rest = list(monomial)
    for factor in factors:
        rest.remove(factor)
    return tuple(rest)


# Division and remainder


def _long_divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Returns `(quotient, rest)` with `size == quotient * divisor + rest`, and every exact multiple taken out."""
    (lead, scale), *_ = terms(divisor)
    quotient: Size = 0
    while exact := {
        _without(monomial, lead): coefficient // scale
        for monomial, coefficient in terms(size)
        if coefficient % scale == 0 and all(monomial.count(atom) >= lead.count(atom) for atom in lead)
    }:
        step = _from_terms(exact)
        if len(terms(size - step * divisor)) > len(terms(size)):
            break
        quotient, size = quotient + step, size - step * divisor
    if isinstance(divisor, int):
        whole = dict(terms(size)).get((), 0) // divisor
        quotient, size = quotient + whole, size - whole * divisor
    return quotient, size


def _is_index_below(size: Size, limit: Size) -> bool:
    return never_negative(size) and never_negative(limit - 1 - size)


def _common_factor(size: Size, divisor: Size) -> tuple[int, Size, Size] | None:
    """A factor `g` of the divisor with `size == g * high + low` and `0 <= low < g`, as `(g, high, low)`."""
    scale = math.gcd(*(coefficient for _, coefficient in terms(divisor)))
    for factor in sorted({math.gcd(scale, coefficient) for _, coefficient in terms(size)} - {1}, reverse=True):
        high, low = _long_divide(size, factor)
        if _is_index_below(low, factor):
            return factor, high, low
    return None


@lru_cache(maxsize=1 << 16)
def _floor_divide(size: Size, divisor: Size) -> Size:
    if divisor == 0:
        return 0  # Only the indices of an empty tensor get here, and they are never used.
    quotient, rest = _long_divide(recombine(size), divisor)
    low, high = bounds(rest)
    if isinstance(divisor, int) and low // divisor == high // divisor:
        return quotient + low // divisor
    if rest == 0 or _is_index_below(rest, divisor):
        return quotient
    if split := _common_factor(rest, divisor):
        return quotient + _floor_divide(split[1], _long_divide(divisor, split[0])[0])
    for monomial, coefficient in terms(rest):
        match monomial, coefficient:
            case (Div(inner, by) as atom,), 1 if isinstance(by, int) or rest is atom:
                # (x // a + y) // b == (x + a * y) // (a * b)
                return quotient + _floor_divide(inner + (rest - atom) * by, by * divisor)
    return quotient + Div(rest, divisor)


@lru_cache(maxsize=1 << 16)
def _modulo(size: Size, divisor: Size) -> Size:
    if divisor == 0:
        return 0
    _, rest = _long_divide(recombine(size), divisor)
    low, high = bounds(rest)
    if isinstance(divisor, int) and low // divisor == high // divisor:
        return rest - low // divisor * divisor
    if rest == 0 or _is_index_below(rest, divisor):
        return rest
    if split := _common_factor(rest, divisor):
        factor, upper, lower = split
        return _modulo(upper, _long_divide(divisor, factor)[0]) * factor + lower
    if isinstance(rest, Mod) and _long_divide(rest.right, divisor)[1] == 0:
        return _modulo(rest.left, divisor)
    return Mod(rest, divisor)


_BUILDERS: dict[type, Callable[[Size, Size], Size]] = {
    Div: _floor_divide,
    Mod: _modulo,
    Min: least,
    Max: greatest,
    Broadcast: broadcast,
    OrElse: or_else,
}
