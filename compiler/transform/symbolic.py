"""Shape arithmetic: the values of small tensors as formulas over the run-time sizes.

An exporter writes `x.view(batch, -1, 12, 32)` as Shape, Gather, Unsqueeze, Concat and Reshape. The first four are
evaluated here, element by element, from their ordinary definitions. An element is either a formula that loads
nothing, or the one load that says where its data is.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product as grid

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import (
    Apply,
    Buffer,
    Cast,
    Check,
    Const,
    Expr,
    Guard,
    Index,
    Load,
    NonNegative,
    Select,
    const,
    non_negative,
)
from compiler.ir.graph import Call
from compiler.ir.loops import LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Shape, Size
from compiler.ir.steps import Require
from compiler.ir.traverse import Rewriter, find, terms_at, walk

MOST_ELEMENTS = 64
_MOST_NODES = 64
_EXACT = 1 << 23  # Below this, float32 holds every whole number, and a quotient of two rounds to the right side.

Elements = tuple[Expr, ...]


def is_small(size: Size) -> bool:
    return isinstance(size, int) and size <= MOST_ELEMENTS


def points(shape: Shape) -> list[tuple[int, ...]]:
    return list(grid(*(range(sizes.largest(extent)) for extent in shape)))


def evaluate_symbolically(call: Call, element: Callable[[Buffer, int], Expr | None]) -> list[Elements] | None:
    """The elements of each result in row-major order, given what is known of the operands' elements."""
    if not all(isinstance(step, Require) or _is_small_stage(step) for step in call.definition.steps):
        return None
    definition = call.expand()
    inner: dict[Buffer, Elements] = {}

    def resolve(node: Expr) -> Expr:
        if isinstance(node, Reduce):
            terms = (tuple(map(rewriter.expr, terms_at(node, at))) for at in points(node.shape))
            return rewriter.expr(node.result(reduce(lambda a, b: tuple(map(rewriter.expr, node.combine(a, b))), terms)))
        if isinstance(node, Load) and isinstance(at := node.offset, int) and 0 <= at < sizes.largest(node.buffer.size):
            if node.buffer in definition.constants:
                return const(definition.constants[node.buffer].flat[at], node.dtype)
            known = inner[node.buffer][at] if node.buffer in inner else element(node.buffer, at)
            return node if known is None else known
        return node

    def formula_or_load(value: Expr, place: Load) -> Expr:
        if isinstance(value, Load) and isinstance(value.offset, int):
            return value
        return place if find(value, Load) or len(list(walk(value))) > _MOST_NODES else value

    rewriter = Rewriter(resolve)
    for step in definition.steps:
        if isinstance(step, LoopFunction) and (stage := step.compute):
            elements = (formula_or_load(rewriter.expr(stage.at(i)), stage.output[i]) for i in points(stage.shape))
            inner[stage.output] = tuple(elements)
    return [inner[result] for result in call.results]


def _is_small_stage(step: object) -> bool:
    if not (isinstance(step, LoopFunction) and (stage := step.compute)):
        return False
    return all(map(is_small, stage.shape)) and is_small(sizes.product(sizes.extents(stage.all_axes)))


def as_size(value: Expr, checks: list[Expr] | None = None) -> Size | None:
    """The value as a size, where it is provably a whole number that no rounding or wrapping has changed.

    An open size is too large for that proof in a type of 32 bits. If the caller has every run test the conditions that
    are appended to `checks`, it is taken all the same."""
    size = _size_ignoring_overflow(value, checks)
    if size is None or value.dtype == DType.BOOL or isinstance(value, Const):
        return size
    exact = min(2 << value.dtype.finfo.nmant, _EXACT) if value.dtype.is_float else 0
    least, most = (-exact, exact) if value.dtype.is_float else (int(value.dtype.lowest), int(value.dtype.highest))
    if value.dtype == DType.INT64 and sizes.is_open(size):
        return size  # Its bounds can pass 64 bits, but the tensors that it measures could never be held.
    return size if _stays_within(size, least, most, checks if value.dtype.bytes >= 4 else None) else None


def _stays_within(size: Size, least: int, most: int, checks: list[Expr] | None) -> bool:
    low, high = sizes.bounds(size)
    if least <= low and high <= most:
        return True
    if checks is None or not sizes.is_open(size):
        return False
    checks.append(non_negative(size - least) & non_negative(most - size))
    return True


def _size_ignoring_overflow(value: Expr, checks: list[Expr] | None) -> Size | None:
    match value:
        case Const(number):
            return int(number) if float(number).is_integer() else None
        case Index(size):
            return size
        case NonNegative(size):
            return _one_if_non_negative(size)
        case Check(_, inner):
            return as_size(inner, checks)
        case Cast(inner, dtype) if inner.dtype.is_float and dtype.is_integer:
            return _truncated(_ratio(inner, checks))
        case Cast(inner, dtype) if dtype != DType.BOOL:
            return as_size(inner, checks)
        case Apply("floor" | "ceil" as op, (inner,)) if ratio := _ratio(inner, checks):
            return ratio[0] // ratio[1] if op == "floor" else sizes.ceil_divide(*ratio)
        case Apply() | Select() | Guard():
            args = [each for part in value.parts[0] if (each := as_size(part, checks)) is not None]
            name = value.op if isinstance(value, Apply) else "select"
            return _primitive_on_sizes(name, value.dtype, args) if len(args) == len(value.parts[0]) else None
    return None


def _primitive_on_sizes(op: str, dtype: DType, args: list[Size]) -> Size | None:
    """The primitive's result as a size, or None if it has no such form. A bool is 0 or 1."""
    match op, args:
        case "add", [a, b]:
            return a + b
        case "sub", [a, b]:
            return a - b
        case "mul", [a, b]:
            return a * b
        case "neg", [a]:
            return -a
        case "abs", [a]:
            return sizes.greatest(a, -a)
        case "max", [a, b]:
            return sizes.greatest(a, b)
        case "min", [a, b]:
            return sizes.least(a, b)
        case "div", [a, b] if dtype.is_integer:
            return _truncated((a, b))
        case "rem", [a, b] if (quotient := _truncated((a, b))) is not None:
            return a % b if sizes.never_negative(a) else a - quotient * b
        case "less", [a, b]:
            return _one_if_non_negative(b - a - 1)
        case "at_most", [a, b]:
            return _one_if_non_negative(b - a)
        case "equal", [a, b]:
            return _one_if_non_negative(a - b) * _one_if_non_negative(b - a)
        case "and" | "or" | "xor", [a, b] if dtype == DType.BOOL:
            return {"and": a * b, "or": a + b - a * b, "xor": a + b - 2 * a * b}[op]
        case "not", [a] if dtype == DType.BOOL:
            return 1 - a
        case "select", [chosen, a, b]:
            low, high = min(sizes.bounds(a)[0], sizes.bounds(b)[0]), max(sizes.largest(a), sizes.largest(b))
            return sizes.clamp(b + chosen * (a - b), low, high)
    return None


def _one_if_non_negative(size: Size) -> Size:
    return sizes.clamp(size + 1, 0, 1)


def _ratio(value: Expr, checks: list[Expr] | None) -> tuple[Size, Size] | None:
    """A float value as a numerator and a denominator whose quotient has the same floor and ceiling."""
    if (size := as_size(value, checks)) is not None:
        return size, 1
    match value:
        case Apply("div", (a, b)) if not value.dtype.is_storage:
            above, below = as_size(a, checks), as_size(b, checks)
            return (above, below) if above is not None and below is not None and sizes.bounds(below)[0] > 0 else None
        case Apply("mul", (a, Const(factor)) | (Const(factor), a)) if abs(factor) < _EXACT:
            top, bottom = float(factor).as_integer_ratio()
            if (size := as_size(a, checks)) is not None and bottom < _EXACT:
                is_exact = _stays_within(size * top, 1 - _EXACT, _EXACT - 1, checks if abs(top) <= 16 else None)
                return (size * top, bottom) if is_exact else None
    return None


def _truncated(ratio: tuple[Size, Size] | None) -> Size | None:
    """The quotient rounded toward zero."""
    if ratio is None or not sizes.never_negative(ratio[1]) or ratio[1] == 0:
        return None
    above, below = ratio
    return above if below == 1 else sizes.greatest(above, 0) // below - sizes.greatest(-above, 0) // below
