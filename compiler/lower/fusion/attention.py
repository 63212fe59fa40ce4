"""Finds attention by its indices, in the form that a device computes in one pass over the keys.

    scores[r, j] = epilogue(sum(query[r, d] * key[d, j]))
    powers[r, j] = exp(scores[r, j] - shift(max(scores[r, :])))
    y[r, e]      = epilogue(sum(powers[r, j] * scale(sum(powers[r, :])) * value[j, e]))

The shift and the scale are the same for all keys of a row, so both can be applied after the last key. That is the
**online softmax** of Milakov and Gimelshein, as FlashAttention uses it. Masks, biases and caps are in the first
epilogue. A sink, or a floor under the maximum, is in `shift` and `scale`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from compiler.ir import sizes, traverse
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Buffer, Cast, Const, Expr, Load, Local, Scope, Select, equal, select
from compiler.ir.loops import Compute, Group, LoopFunction
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axes, Axis
from compiler.ir.traverse import find, renaming, replace_all, substitute
from compiler.lower.axes import value_at_offset
from compiler.lower.contraction import Contraction, analyse, contraction_of
from compiler.lower.fusion.rows import RowFormula, row_formula
from compiler.lower.op_patterns import OpPattern
from compiler.lower.segments import Segment, with_provenance

PRODUCT, HIGHEST, TOTAL = (Local(name, DType.FLOAT32, 1) for name in ("product", "highest", "total"))
"""These stand for a query times a key, a row's highest score, and the sum of a row's powers."""


@dataclass(frozen=True)
class Attention:
    """All expressions are over the axes of `last`, the second contraction, and over `keys` and `features`.

    The `rows` share their keys and values, and the other axes of the result are in `batch` and `last.columns`."""

    last: Contraction
    batch: Axes
    rows: Axes
    keys: Axis
    features: Axes
    query: Expr
    key: Expr
    value: Expr
    score: Expr
    shift: Expr
    scale: Expr
    drops_nan: bool
    """Whether a row whose shares are NaN gets zeros, as exporters arrange for a row that is wholly masked."""
    shares: DType
    """The type to which the model itself rounds the shares."""

    def weight(self, correction: Expr) -> Expr:
        """The factor of a row's sums, if its powers were `correction` times too small."""
        return correction * traverse.replace(self.scale, TOTAL, TOTAL * correction)

    def finished(self, sums: Expr, weight: Expr) -> Expr:
        return select(equal(weight, weight), sums * weight, 0) if self.drops_nan else sums * weight


def attention_of(stage: LoopFunction) -> Attention | None:
    match stage.group and stage.group.body:
        case (Compute() as first, Group() as softmax, Compute() as last):
            return _analyse(first, softmax, last)
    return None


def chain_attention(segment: Segment, is_wanted: Callable[[LoopFunction], bool]) -> Segment:
    """Joins the three stages of each attention into one group, if `is_wanted` accepts that group."""
    stages = dict(enumerate(segment.stages))
    positions = {stage.outputs[0]: n for n, stage in stages.items() if segment.is_private(stage)}

    def only_for(reader: int) -> list[int]:
        found = (positions[x] for x in stages[reader].inputs if x in positions and segment.readers[x] == [reader])
        return [n for n in found if n in stages]

    for last in (n for n, stage in enumerate(segment.stages) if contraction_of(stage)):
        triples = ((a, b) for b in only_for(last) if stages[b].group for a in only_for(b) if contraction_of(stages[a]))
        for first, softmax in list(triples):
            chain = _joined(stages[first], stages[softmax], stages[last])
            if attention_of(chain) and is_wanted(chain):
                stages[last] = chain
                del stages[first], stages[softmax]
                break
    return segment.of(list(stages.values()))


def _joined(first: LoopFunction, softmax: LoopFunction, last: LoopFunction) -> LoopFunction:
    assert softmax.group
    inner = {"scores": first.outputs[0], "shares": softmax.outputs[0]}
    local = {x: Buffer(name, x.dtype, x.shape, scope=Scope.LOCAL) for name, x in inner.items()}
    group = Group(softmax.group.rows, first.body + softmax.body + last.body)
    chain = replace(with_provenance(last, first, softmax), body=(group,)).rewritten(renaming(local))
    return chain.with_attr("op_pattern", OpPattern.OUT_FUSABLE)


@lru_cache(maxsize=1 << 8)
def _analyse(first: Compute, softmax: Group, last: Compute) -> Attention | None:
    c, formula = analyse(last), row_formula(softmax)
    if not (c and c.columns and formula and analyse(first) and last.summed and not last.summed[1:]):
        return None
    (summed,), keys = last.summed, Axis("key", formula.column.extent)
    shares = _without_casts(c.a)
    beside = traverse.replace(last.value, c.a, PRODUCT) if c.a.dtype == PRODUCT.dtype else last.value
    if not isinstance(shares, Load) or _local_loads(beside) or summed.extent != keys.extent:
        return None
    row = (shares.offset - summed) // keys.extent
    if shares.buffer is not formula.target.buffer or row * keys.extent + summed != shares.offset:
        return None
    if summed in sizes.variables(row) or not (parts := _softmax_parts(formula)):
        return None

    score, shift, scale, drops_nan = parts
    own = first.output[formula.row.index * keys.extent + formula.column.index]
    if _local_loads(score) != [own] or _local_loads(shift) or _local_loads(scale):
        return None
    score, shift, scale = (substitute(x, {formula.row: row, formula.column: keys}) for x in (score, shift, scale))
    score = traverse.replace(score, _local_loads(score)[0], value_at_offset(first, row * keys.extent + keys))
    match find(score, Reduce):
        case [Reduce("add", features, Apply("mul", pair)) as product] if product.dtype == PRODUCT.dtype:
            query, key = sorted(pair, key=lambda factor: keys in factor.variables)
        case _:
            return None
    if keys in query.variables:
        return None
    rows = tuple(axis for axis in c.rows if axis not in key.variables)
    return Attention(
        last=c,
        batch=tuple(axis for axis in last.axes if axis not in rows + c.columns),
        rows=rows,
        keys=keys,
        features=features,
        query=query,
        key=key,
        value=substitute(c.b, {summed: keys}),
        score=traverse.replace(score, product, PRODUCT),
        shift=shift,
        scale=scale,
        drops_nan=drops_nan,
        shares=shares.dtype,
    )


def _softmax_parts(formula: RowFormula) -> tuple[Expr, Expr, Expr, bool] | None:
    """The score, the shift and the scale of a softmax, and whether it turns NaN into 0."""
    match share := _without_casts(formula.value):
        case Select(Apply("not", (Apply("equal", (a, b)),)), Const(0), kept) if a is b:
            share, drops_nan = _without_casts(kept), True
            if _without_casts(a) is not share:
                return None
        case _:
            drops_nan = False
    match share:
        case Apply("mul", (Apply("exp" | "exp_flushed") as power, scale)):
            pass
        case Apply("div", (Apply("exp" | "exp_flushed") as power, divisor)):
            scale = 1 / divisor
        case _:
            return None
    match power.args[0]:
        case Apply("sub", (score, shift)) if power.dtype == PRODUCT.dtype:
            along = (formula.column,)
            holes: dict[Expr, Expr] = {Reduce("max", along, score): HIGHEST, Reduce("add", along, power): TOTAL}
            shift, scale = replace_all(shift, holes), replace_all(scale, holes)
            is_plain = not any(find(x, Reduce) for x in (score, shift, scale)) and find(shift, Local) == [HIGHEST]
            is_per_row = formula.column not in shift.variables | scale.variables
            return (score, shift, scale, drops_nan) if is_plain and is_per_row else None
    return None


def _without_casts(value: Expr) -> Expr:
    """The value before any conversions between float32 and the floats of 16 bits."""
    is_between_floats = isinstance(value, Cast) and {value.dtype, value.value.dtype} in _CONVERSIONS
    return _without_casts(value.parts[0][0]) if is_between_floats else value


_CONVERSIONS = [{DType.FLOAT32, half} for half in (DType.FLOAT16, DType.BFLOAT16)]


def _local_loads(value: Expr) -> list[Load]:
    return [load for load in find(value, Load) if load.buffer.scope == Scope.LOCAL]
