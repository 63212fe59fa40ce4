"""Turns a region's calls into primitives, and knows in which layouts each value is held.

An operator has one rule. It asks for its operands in the layouts that it wants, and declines by raising. A predicate
is that same rule, tried on the call alone, so the two cannot disagree.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from compiler.backends.dnnl.layouts import Layout, row_major, squeezed
from compiler.backends.dnnl.primitive import Primitive, Tensor
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.sizes import Size, bounds, is_unbounded, largest
from compiler.placement import Refusal, Routine

MAX_RANK = 12  # DNNL_MAX_NDIMS
MAX_BYTES = 2**31 - 1  # Many of oneDNN's kernels keep offsets in an int.
MAX_TERMS = 1 << 13  # oneDNN adds terms one after another in each lane or block, so longer sums drift.

Rule: TypeAlias = Callable[[Call, "Lowering"], Iterator[Primitive]]

RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(lower: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, lower))
        return lower

    return register


class Declined(Exception):
    """A rule does not take the call. The arguments are the code and the reason of a `Refusal`."""


def demand(condition: object, code: str, reason: str) -> None:
    if not condition:
        raise Declined(code, reason)


def demand_elements(count: Size, what: str) -> None:
    """Declines if `count` can be 0, since oneDNN leaves the result unwritten when there is nothing to reduce."""
    demand(bounds(count)[0] > 0, "empty", f"{what} is {count}, which can be 0; dnnl takes at least 1")


def demand_short_sum(count: Size) -> None:
    reason = f"it sums up to {largest(count)} terms; oneDNN's sums drift above {MAX_TERMS}"
    demand(largest(count) <= MAX_TERMS, "accuracy", reason)


def refusal_of(call: Call) -> Refusal | None:
    """Tries the call's rule on the call alone, and returns why it declines, if it does."""
    inputs = tuple(x for x in call.given if x not in call.constants)
    try:
        _demand_fit(call.given)
        list(RULES[call.op](call, Lowering(Function(call.op, inputs, (), (call,), call.constants))))
        _demand_fit(call.results)
    except Declined as declined:
        return Refusal(*declined.args)
    return None


def _demand_fit(tensors: Sequence[Buffer]) -> None:
    for x in tensors:
        demand(x.dtype == DType.FLOAT32, "dtype", f"it works on {x.dtype}; dnnl takes float32")
        demand(x.rank <= MAX_RANK, "rank", f"it works on rank {x.rank}; dnnl takes at most {MAX_RANK}")
        demand(not any(map(is_unbounded, x.shape)), "size", "its sizes are open; dnnl needs a `max` for each")
        size = x.type.max_bytes
        demand(size <= MAX_BYTES, "size", f"it works on up to {size} bytes; dnnl takes tensors below 2 GiB")


class Lowering:
    """A value's own buffer holds it in row-major order. A copy in another layout is made when a primitive needs it."""

    def __init__(self, region: Function) -> None:
        self._region = region
        self._buffers = {x: {squeezed(x, row_major(x)): x} for x in (*region.inputs, *region.constants)}
        self._reordered_constants: dict[Buffer, Array] = {}
        self._routines: list[Routine] = []

    def routines(self) -> list[Routine]:
        for call in self._region.calls:
            name = "_".join(part.op.lower() for part in call.parts)
            for number, primitive in enumerate(RULES[call.op](call, self)):
                self._emit(primitive.routine(name, [] if number else [call]))  # The call's work is counted once.
            for y in (y for y in call.results if y in self._region.outputs):
                self.read(y, row_major(y))
        return self._routines

    def layout(self, *values: Buffer) -> Layout:
        """Returns the first layout other than row-major in which one of these equally shaped values was computed."""
        layouts = (next(iter(self._buffers[x])) for x in values)
        return next((each for each in layouts if list(each) != sorted(each)), row_major(values[0]))

    def is_read(self, y: Buffer) -> bool:
        return y in self._region.outputs or y in self._region.consumers

    def read(self, x: Buffer, layout: Layout | None = None) -> Buffer:
        """Returns a buffer that holds `x` in the layout, by default row-major. It reorders `x` if there is none yet."""
        wanted = squeezed(x, row_major(x) if layout is None else layout)
        if wanted not in self._buffers[x]:
            self._reorder(x, next(iter(self._buffers[x])), wanted)
        return self._buffers[x][wanted]

    def write(self, y: Buffer, layout: Layout | None = None) -> Buffer:
        """Returns the buffer to write `y` to in the layout, by default row-major."""
        order = squeezed(y, row_major(y) if layout is None else layout)
        reordered = Buffer(f"{y.name}~{order}", y.dtype, tuple(y.shape[axis] for axis in order))
        return self._buffers.setdefault(y, {}).setdefault(order, y if list(order) == sorted(order) else reordered)

    def overwrite(self, x: Buffer, call: Call, layout: Layout) -> bool:
        """Puts the call's result in the buffer of its operand `x` if nothing else needs that, and says if it did."""
        region, y, buffer = self._region, call.results[0], self.read(x, layout)
        is_last_use = sum(part.given.count(x) for part in call.parts) == 1 and region.consumers[x][-1] is call
        is_shared = buffer in (*region.inputs, *region.outputs) or x in region.constants
        must_be_own = y in region.outputs and squeezed(y, layout) == squeezed(y, row_major(y))
        if is_last_use and not is_shared and not must_be_own:
            self._buffers[y] = {squeezed(y, layout): buffer}
        return y in self._buffers

    def _reorder(self, x: Buffer, given: Layout, wanted: Layout) -> None:
        dims, order = [x.shape[axis] for axis in given], [given.index(axis) for axis in wanted]
        source, copy = Tensor(self._buffers[x][given], dims), Tensor(self.write(x, wanted), dims, order)
        if x in self._region.constants:
            self._reordered_constants[copy.buffer] = self._region.constants[x].squeeze().transpose(order).copy()
        else:
            self._emit(Primitive("reorder", {"SRC": source}, {"DST": copy}).routine("reorder", []))

    def _emit(self, routine: Routine) -> None:
        constants = {x: self._reordered_constants[x] for x in routine.inputs if x in self._reordered_constants}
        self._routines.append(replace(routine, constants=constants))
