"""The value of one element.

    Expr = Const | Index | NonNegative          numbers, sizes and tests on sizes
         | Load | Local                         memory and registers
         | Apply | Cast | Select | Guard        arithmetic and choice
         | Bfloat                               a rounding that only a schedule's `precision` asks for
         | Check                                a test on data that ends the run when it fails
         | Reduce                               in `reductions`, and only until a schedule turns it into loops
         | Splat | VectorLoad | PerLane | ...   in `vector`

Nodes are interned, so `is` compares structure. Build them with the operators and the functions below, which
check types and simplify. The floats of 8 and 16 bits are storage types: they are loaded, cast and chosen between, but
never computed with.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np

from compiler.ir import sizes
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType, convert
from compiler.ir.interned import Interned
from compiler.ir.offsets import flatten
from compiler.ir.primitives import PRIMITIVES
from compiler.ir.sizes import Atom, Bounds, Shape, Size, Term, Var
from compiler.ir.types import TensorType

OnExpr: TypeAlias = "Callable[[Expr], Expr]"
OnSize: TypeAlias = "Callable[[Size], Size]"

_flatten = lru_cache(maxsize=1 << 14)(flatten)


HOST = "cpu"


class Scope(StrEnum):
    """The kind of memory that a buffer lies in, on its device."""

    GLOBAL = "global"  # It is an input, an output or a part of the arena.
    WEIGHTS = "weights"  # It is a constant. Only a kernel's parameters have this scope.
    SHARED = "shared"  # The threads of one block share it.
    LOCAL = "local"  # It belongs to one task or one thread.


class _InternedBuffer(Interned):
    def __call__(cls, name: str, dtype: DType, shape: Shape, device: str = HOST, scope: Scope = Scope.GLOBAL) -> Any:
        return super().__call__(name, dtype, shape, device, scope)


@dataclass(frozen=True, eq=False)
class Buffer(metaclass=_InternedBuffer):
    """A dense, row-major tensor in memory."""

    name: str
    dtype: DType
    shape: Shape
    device: str = HOST
    scope: Scope = Scope.GLOBAL

    def on(self, device: str) -> Buffer:
        """The same tensor in that device's memory."""
        return Buffer(self.name, self.dtype, self.shape, device, self.scope)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @cached_property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def __getitem__(self, indices: Size | Iterable[Size]) -> Load:
        given = (indices,) if isinstance(indices, int | Term) else tuple(indices)
        if len(given) != self.rank:
            raise TypeError(f"{self.name}: {self.type} takes {self.rank} indices, not {len(given)}")
        return Load(self, given)

    __iter__ = None


def _operator(op: str, *, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    """The method for a binary operator of Python that applies the primitive `op`."""
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Expr(metaclass=Interned):
    dtype: DType

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        """This node with `expr` applied to its child expressions. A node that holds sizes, or that can be simplified,
        overrides this method."""
        return type(self)(*(expr(x) if isinstance(x, Expr) else x for x in self._fields())) if self.parts[0] else self

    def _fields(self) -> list[Any]:
        return [getattr(self, name) for name in type(self).__match_args__]  # type: ignore[attr-defined]

    @cached_property
    def parts(self) -> tuple[tuple[Expr, ...], tuple[Term, ...]]:
        """The expressions and the sizes directly inside this node."""
        inside = [item for field in self._fields() for item in (field if isinstance(field, tuple) else (field,))]
        return tuple(x for x in inside if isinstance(x, Expr)), tuple(x for x in inside if isinstance(x, Term))

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        """The expressions directly inside this node, including those that its indices look up."""
        exprs, terms = self.parts
        return (*exprs, *(atom.value for term in terms for atom in term.atoms if isinstance(atom, Lookup)))

    @cached_property
    def variables(self) -> frozenset[Var]:
        """The axes and dimensions that the value depends on."""
        exprs, terms = self.parts
        return frozenset().union(*(x.variables for x in exprs), *map(sizes.variables, terms))

    @cached_property
    def lanes(self) -> int:
        return max((part.lanes for part in self.parts[0]), default=1)

    @cached_property
    def text(self) -> str:
        """The node as text. Shared parts are repeated, so a very long text is cut short and ends in a checksum."""
        text = self._spell()
        return text if len(text) <= 2000 else f"{text[:1000]}...{zlib.crc32(text.encode()):08x}"

    def _spell(self) -> str:
        return f"{type(self).__name__.lower()}({', '.join(map(str, self._fields()))})"

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value at compile time; use select() or guard()")

    __add__ = _operator("add")
    __radd__ = _operator("add", swapped=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swapped=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", swapped=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swapped=True)
    __lt__ = _operator("less")
    __le__ = _operator("at_most")
    __gt__ = _operator("less", swapped=True)
    __ge__ = _operator("at_most", swapped=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)


Operand: TypeAlias = Expr | Term | float


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: int | float
    dtype: DType

    def _spell(self) -> str:
        return str(self.dtype.numpy.type(self.value))


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expr):
    """A size as an int64 value."""

    size: Term
    dtype = DType.INT64

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return index(size(self.size))


@dataclass(frozen=True, eq=False, repr=False)
class NonNegative(Expr):
    size: Term
    dtype = DType.BOOL

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return non_negative(size(self.size))

    def _spell(self) -> str:
        return f"({self.size} >= 0)"


class Derived(Expr):
    """A node whose type follows from its fields."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", self._dtype())

    def _dtype(self) -> DType:
        return self.parts[0][-1].dtype


@dataclass(frozen=True, eq=False, repr=False)
class Load(Derived):
    buffer: Buffer
    indices: Shape

    @cached_property
    def offset(self) -> Size:
        return _flatten(self.indices, self.buffer.shape)

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return Load(self.buffer, tuple(map(size, self.indices)))

    def _dtype(self) -> DType:
        return self.buffer.dtype

    def _spell(self) -> str:
        return f"{self.buffer.name}[{', '.join(map(str, self.indices))}]"


@dataclass(frozen=True, eq=False, repr=False)
class Local(Expr):
    """A register that statements assign to."""

    name: str
    dtype: DType
    width: int

    @cached_property
    def lanes(self) -> int:
        return self.width

    def _spell(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Derived):
    op: str
    args: tuple[Expr, ...]

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return _simplified(self.op, tuple(map(expr, self.args)))

    def _dtype(self) -> DType:
        return DType.BOOL if PRIMITIVES[self.op].compares else self.args[0].dtype

    def _spell(self) -> str:
        infix = PRIMITIVES[self.op].infix
        return f"({self.args[0]} {infix} {self.args[1]})" if infix else f"{self.op}({', '.join(map(str, self.args))})"


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Expr):
    """A conversion to `dtype`, by the rules of `dtypes.convert`."""

    value: Expr
    dtype: DType

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return cast(expr(self.value), self.dtype)

    def _spell(self) -> str:
        return f"{self.dtype}({self.value})"


@dataclass(frozen=True, eq=False, repr=False)
class Rounding(Cast):
    """A cast to a float of 16 bits that the model itself asks for. `widening` may drop any other such cast."""

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return explicit_cast(expr(self.value), self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Bfloat(Expr):
    """A conversion from float32 to the uint16 bits of the nearest bfloat16, or back."""

    value: Expr
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class _Choice(Derived):
    condition: Expr
    then: Expr
    otherwise: Expr

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return _choice(type(self), expr(self.condition), expr(self.then), expr(self.otherwise))


class Select(_Choice):
    """A choice between two values that may both be computed."""


class Guard(_Choice):
    """A choice that computes only the chosen value, since the other may load out of bounds."""


@dataclass(frozen=True, eq=False, repr=False)
class Check(Derived):
    """`value`, provided that the condition holds. Otherwise the run ends with the message."""

    condition: Expr
    value: Expr
    message: str

    def rebuild(self, expr: OnExpr, size: OnSize) -> Expr:
        return check(expr(self.condition), expr(self.value), self.message)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Atom):
    """An index that comes from data. Whoever builds one has made sure that `0 <= value < limit`."""

    value: Expr
    limit: int

    @cached_property
    def bounds(self) -> Bounds:
        return 0, max(self.limit - 1, 0)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.value.variables

    @cached_property
    def text(self) -> str:
        return f"lookup({self.value})"

    def rebuild(self, change: OnSize) -> Size:
        def visit(node: Expr) -> Expr:
            if node not in done:
                done[node] = node.rebuild(visit, change)
            return done[node]

        done: dict[Expr, Expr] = {}
        return trusted_index(visit(self.value), self.limit)


# Building expressions


def const(value: float, dtype: DType) -> Const:
    """The number, rounded to the type."""
    with np.errstate(over="ignore"):
        return Const(dtype.numpy.type(value).item(), dtype)


TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


@lru_cache(maxsize=1 << 12)
def index(size: Size) -> Expr:
    return Index(size) if isinstance(size, Term) else const(size, DType.INT64)


def as_expr(value: Operand, dtype: DType) -> Expr:
    """A number or a size as a value of the type. An expression must have the type already."""
    if not isinstance(value, Expr):
        return cast(Index(value), dtype) if isinstance(value, Term) else const(value, dtype)
    if value.dtype != dtype:
        raise TypeError(f"{value} is {value.dtype}, where {dtype} is needed")
    return value


def _with_common_dtype(*values: Operand) -> tuple[Expr, ...]:
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), DType.INT64)
    return tuple(as_expr(value, dtype) for value in values)


def apply(op: str, *operands: Operand) -> Expr:
    """Applies a primitive. Numbers and sizes among the operands take the type of the expressions."""
    args = _with_common_dtype(*operands)
    if args[0].dtype.is_storage:
        raise TypeError(f"{op} of {args[0].dtype}: cast to float32 first")
    if op in ("div", "rem") and args[0].dtype.is_integer:
        args = args[0], check(~equal(args[1], 0), args[1], "integer division by zero")
    return _simplified(op, args)


def _simplified(op: str, args: tuple[Expr, ...]) -> Expr:
    numbers = [arg.dtype.numpy.type(arg.value) for arg in args if isinstance(arg, Const)]
    if len(numbers) == len(args):
        with np.errstate(all="ignore"):
            value = PRIMITIVES[op].evaluate(*numbers)
        return const(value, DType.BOOL if PRIMITIVES[op].compares else args[0].dtype)
    match op, args:
        case ("mul", (x, Const(1)) | (Const(1), x)) | ("div", (x, Const(1))):
            return x
        case "and" | "or", (Const(value, DType.BOOL) as known, x) | (x, Const(value, DType.BOOL) as known):
            return x if value == (op == "and") else known
        case "pow", (x, Const(1 | 2 | 3 as power)):
            return reduce(Expr.__mul__, [x] * int(power))
        case _, (Index() | Const(_, DType.INT64) as a, Index() | Const(_, DType.INT64) as b) if op in _ON_SIZES:
            left, right = trusted_index(a, 0), trusted_index(b, 0)
            result = _ON_SIZES[op](left, right)
            # Sizes are as wide as the target's pointers, so arithmetic that may need 64 bits stays as it is.
            if all(max(map(abs, sizes.bounds(x.size))) < 1 << 31 for x in _sizes_in(result)):
                return result
    return Apply(op, args)


def _sizes_in(value: Expr) -> list[Index | NonNegative]:
    return [value] if isinstance(value, Index | NonNegative) else [x for p in value.parts[0] for x in _sizes_in(p)]


_ON_SIZES: dict[str, Callable[[Size, Size], Expr]] = {
    "add": lambda a, b: index(a + b),
    "sub": lambda a, b: index(a - b),
    "mul": lambda a, b: index(a * b),
    "max": lambda a, b: index(sizes.greatest(a, b)),
    "min": lambda a, b: index(sizes.least(a, b)),
    "less": lambda a, b: below(a, b),
    "at_most": lambda a, b: non_negative(b - a),
    "equal": lambda a, b: same(a, b),
}


def equal(a: Operand, b: Operand) -> Expr:
    return apply("equal", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("min", a, b)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(convert(np.array(value.value, value.dtype.numpy), dtype).item(), dtype)
    return Cast(value, dtype)


def explicit_cast(value: Expr, dtype: DType) -> Expr:
    """A cast that the model asks for, whose rounding to 16 bits must therefore be kept."""
    result = cast(value, dtype)
    return Rounding(value, dtype) if dtype.is_half and dtype != value.dtype and isinstance(result, Cast) else result


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return _choice(Select, condition, then, otherwise)


def guard(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return _choice(Guard, condition, then, otherwise)


def _choice(kind: type[_Choice], condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    a, b = _with_common_dtype(then, otherwise)
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    return kind(as_expr(condition, DType.BOOL), a, b)


def check(condition: Expr, value: Expr, message: str) -> Expr:
    return value if condition is TRUE else Check(condition, value, message)


def non_negative(size: Size) -> Expr:
    if sizes.never_negative(size):
        return TRUE
    return NonNegative(size) if isinstance(size, Term) and not sizes.never_negative(-1 - size) else FALSE


def below(a: Size, b: Size) -> Expr:
    return non_negative(b - a - 1)


def same(a: Size, b: Size) -> Expr:
    return non_negative(a - b) & non_negative(b - a)


def trusted_index(value: Expr, extent: Size) -> Size:
    """An integer value as an index. The caller has clamped or guarded it into `0 <= value < extent`."""
    match cast(value, DType.INT64):
        case Const(number):
            return int(number)
        case Index(size):
            return size
        case wide:
            return Lookup(wide, sizes.largest(extent))
