"""Arithmetic, comparison and logic, element by element."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from inspect import Parameter, Signature, signature

from compiler.ir.dtypes import DType
from compiler.ir.expr import FALSE, Buffer, Expr, apply, cast, const, equal, explicit_cast, maximum, minimum, select
from compiler.ir.tensor import Unsupported, converted, require
from compiler.ops.common import dtype_of, elementwise, one_of, scalar
from compiler.ops.float8 import to_float8
from compiler.ops.registry import operator


def pointwise(name: str, function: Callable[..., Expr]) -> None:
    """Defines an operator by its value at one element. The parameters that have defaults are its attributes."""

    def define(*operands: Buffer, **options: float) -> Buffer:
        return elementwise(partial(function, **options), *operands)

    given = signature(function).parameters.values()
    options = [p.replace(kind=p.KEYWORD_ONLY) for p in given if p.default is not p.empty]
    define.__signature__ = Signature([Parameter("operands", Parameter.VAR_POSITIONAL), *options])  # type: ignore[attr-defined]
    operator(name)(define)


def is_nan(x: Expr) -> Expr:
    return ~equal(x, x) if x.dtype.is_float else FALSE


def _combined(combine: Callable[[Expr, Expr], Expr], xs: Sequence[Expr]) -> Expr:
    """Combines `xs` from left to right. A long list is halved, or it would nest too deeply for recursive passes."""
    if len(xs) <= 32:
        return reduce(combine, xs)
    return combine(_combined(combine, xs[: len(xs) // 2]), _combined(combine, xs[len(xs) // 2 :]))


def _rounding(op: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(op, x) if x.dtype.is_float else x


def _through_float(op: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(op, x) if x.dtype.is_float else cast(apply(op, cast(x, DType.FLOAT64)), x.dtype)


def _modulo(x: Expr, y: Expr, fmod: int = 0) -> Expr:
    """With `fmod` the result takes the dividend's sign, and without it the divisor's."""
    rest = apply("rem", x, y)
    if fmod:
        return rest
    if x.dtype.is_float:
        rest = select(equal(rest, 0), select(y < 0, const(-0.0, x.dtype), 0), rest)
    return select(~equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


for _name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Erf", "Tanh", "Sin", "Cos", "Tan", "Sinh", "Cosh"):
    pointwise(_name, _through_float(_name.lower()))
for _name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"):
    pointwise(_name, _through_float(_name.lower()))
for _name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Equal", "Less", "And", "Or", "Xor", "Not"):
    pointwise(_name, partial(apply, _name.lower()))
for _name in ("And", "Or", "Xor", "Not"):
    pointwise(f"Bitwise{_name}", partial(apply, _name.lower()))

pointwise("Mod", _modulo)
pointwise("Floor", _rounding("floor"))
pointwise("Ceil", _rounding("ceil"))
pointwise("Round", _rounding("rint"))
pointwise("Reciprocal", lambda x: 1 / x)
pointwise("Sign", lambda x: select(x > 0, const(1, x.dtype), select(x < 0, -const(1, x.dtype), x)))
pointwise("Greater", lambda a, b: a > b)
pointwise("GreaterOrEqual", lambda a, b: a >= b)
pointwise("LessOrEqual", lambda a, b: a <= b)
pointwise("IsNaN", is_nan)
pointwise("Where", select)
pointwise("Max", lambda *xs: _combined(maximum, xs))
pointwise("Min", lambda *xs: _combined(minimum, xs))
pointwise("Sum", lambda *xs: _combined(Expr.__add__, xs))
pointwise("Mean", lambda *xs: _combined(Expr.__add__, xs) / len(xs))


@operator("Pow", moves_data=True)
def power(x: Buffer, y: Buffer) -> Buffer:
    """The exponent may have another type than the base."""
    if x.dtype.is_integer and y.dtype.is_integer:
        return elementwise(_integer_power, x, y)
    wide = DType.FLOAT32 if x.dtype.is_float and DType.FLOAT64 not in (x.dtype, y.dtype) else DType.FLOAT64
    return elementwise(lambda a, b: cast(apply("pow", cast(a, wide), cast(b, wide)), x.dtype), x, y)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Computes a power exactly, by squaring. For exponents outside 0..63, any base but 1 and -1 gives 0."""
    powers, square = [], base
    for bit in range(6):
        powers.append(select(equal(exponent & (1 << bit), 0), 1, square))
        square = square * square
    beyond = select(equal(abs(base), 1), powers[0], 0)
    return select((exponent >= 0) & (exponent < 64), reduce(Expr.__mul__, powers), beyond)


@operator("BitShift")
def bit_shift(x: Buffer, y: Buffer, *, direction: str) -> Buffer:
    return elementwise(partial(apply, f"shift_{one_of('direction', direction, ['LEFT', 'RIGHT']).lower()}"), x, y)


@operator("IsInf")
def is_inf(x: Buffer, *, detect_negative: int = 1, detect_positive: int = 1) -> Buffer:
    wanted = [end for end, detect in [(-math.inf, detect_negative), (math.inf, detect_positive)] if detect]
    return elementwise(lambda value: reduce(Expr.__or__, (equal(value, end) for end in wanted), FALSE), x)  # type: ignore[arg-type]


@operator("Clip")
def clip(x: Buffer, min: Buffer | None = None, max: Buffer | None = None) -> Buffer:
    """Where `min` is above `max`, every value becomes `max`. An empty bound counts as none."""

    def clipped(value: Expr) -> Expr:
        value = maximum(value, scalar(min)) if min and min.size != 0 else value
        return minimum(value, scalar(max)) if max and max.size != 0 else value

    return elementwise(clipped, x)


@operator("Cast", moves_data=True)
def cast_to(x: Buffer, *, to: int, saturate: int = 1, round_mode: str = "up") -> Buffer:
    """`saturate` and `round_mode` concern only the 8-bit floats."""
    if (dtype := dtype_of(to)).is_float8:
        return elementwise(lambda value: to_float8(value, dtype, saturate, round_mode), x)
    return elementwise(lambda value: explicit_cast(value, dtype), x)


@operator("CastLike", moves_data=True)
def cast_like(x: Buffer, like: Buffer, *, saturate: int = 1, round_mode: str = "up") -> Buffer:
    return cast_to(x, to=like.dtype.code, saturate=saturate, round_mode=round_mode)


@operator("BitCast", moves_data=True)
def bit_cast(x: Buffer, *, to: int) -> Buffer:
    dtype = dtype_of(to)
    require(dtype.bytes == x.dtype.bytes, f"both types must have one width, but are {x.dtype} and {dtype}")
    if dtype != x.dtype and (dtype.is_float or x.dtype.is_float):
        raise Unsupported(f"bits can be reinterpreted only between integers, but the types are {x.dtype} and {dtype}")
    return converted(x, dtype)
