"""Builds a function call by call. A call is evaluated, skipped or shared where it can be, before it is ever added.

Import depends on this: the type of a Reshape is known only once its shape operand has been folded.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from compiler.ir.dtypes import Array, DType, convert
from compiler.ir.evaluate import Budget, Fault, TooLong, evaluate
from compiler.ir.expr import TRUE, Buffer, Const, Expr, Load, const
from compiler.ir.graph import Call, Fate, Function
from compiler.ir.loops import Compute, LoopFunction, least_steps
from compiler.ir.origins import Origin
from compiler.ir.pins import Pin
from compiler.ir.sizes import Bounds, Dim, largest
from compiler.ir.steps import Definition, Require, is_size_check, stages
from compiler.ir.tensor import converted, trace
from compiler.ir.widening import as_wide, widened
from compiler.limits import CONSTANT_BYTES
from compiler.ops.registry import OPERATORS, Define, call_of, make_call, options_key
from compiler.transform.dead_code import remove_dead_code
from compiler.transform.symbolic import Elements, evaluate_symbolically, is_small, points
from compiler.transform.value_ranges import value_range

_FREE_BYTES = 1 << 20  # A folded result may be this large, or as large as its operands.
_LARGEST_WIDENED = 1 << 10  # A narrow constant of more elements than this is taken for a weight.
_FREE_STEPS = 1 << 28  # A folded stage may visit this many points, or as many as its operands have bytes.
_STATEMENT_BUDGET = 20_000  # One fold may interpret this many statements of plain loops.
_SPARE_POINTS = 1 << 14  # A fold this small, as on shapes, is made even once the budget of all folds is spent.
_ONLY_SIZES = Fate("folded", "It only computes sizes, which are worked out from the inputs'.")


class GraphBuilder:
    """A builder for a subgraph or a function's body has an `outer` one, whose constants and formulas it sees.

    Calls of nodes whose `pins` differ are never shared. All folds draw on one budget, which grows with the weights."""

    def __init__(
        self, outer: GraphBuilder | None = None, pins: Mapping[Origin, Pin] | None = None, weights_bytes: int = 0
    ) -> None:
        self.is_outermost = outer is None
        self._budget: Budget = outer._budget if outer else Budget(points=CONSTANT_BYTES.given(weights_bytes).most)
        self._pins: Mapping[Origin, Pin] = outer._pins if outer else pins or {}
        self.fates: dict[Origin, Fate] = {}
        self.traced: dict[Any, Definition] = outer.traced if outer else {}
        self.constants: ChainMap[Buffer, Array] = outer.constants.new_child() if outer else ChainMap()
        self.sizes_read: ChainMap[Expr, Dim] = outer.sizes_read.new_child() if outer else ChainMap()
        """The data-dependent size that each value was read into, so that a value is read only once."""
        self._formulas: ChainMap[Buffer, Elements] = outer._formulas.new_child() if outer else ChainMap()
        self._producers: ChainMap[Buffer, Call] = outer._producers.new_child() if outer else ChainMap()
        self._unrounded: ChainMap[Buffer, Array] = outer._unrounded.new_child() if outer else ChainMap()
        """For each float16 constant that a fold had to round, the float32 values that it came from."""
        self.data_dims: set[Dim] = set()
        """The data-dependent sizes that this builder's own calls set."""
        self._calls: list[Call] = []
        self._checks: dict[Expr, str] = {}
        self._same_call: dict[Hashable, tuple[Call, tuple[Buffer, ...]]] = {}
        self._same_constant: dict[Any, Buffer] = {}

    def constant(self, name: str, data: Array) -> Buffer:
        """Adds a constant. Equal small constants share a buffer, so that the calls on them can be shared too."""
        buffer = Buffer(name, DType(data.dtype.name), data.shape)
        if is_small(data.size):
            buffer = self._same_constant.setdefault((buffer.type, data.tobytes()), buffer)
        self.constants[buffer] = data
        return buffer

    def inherits(self, constant: Buffer) -> bool:
        return constant in self.constants.parents

    def adopt(self, value: Buffer, inner: GraphBuilder, source: Buffer) -> Buffer:
        """Carries the constant or formulas of `source` in `inner` over to `value`, and returns the buffer to use."""
        if source in inner._unrounded:
            return value
        if value not in self.constants and source in inner.constants:
            return self.constant(f"{value.name}~fixed", inner.constants[source])
        if value not in self.constants and source in inner._formulas:
            known = zip(points(value.shape), inner._formulas[source])
            self._formulas[value] = tuple(value[at] if isinstance(each, Load) else each for at, each in known)
        return value

    def elements(self, buffer: Buffer) -> Elements:
        """What is known of each element of a small tensor: a formula, or else a load."""
        return self._formulas.get(buffer) or tuple(
            buffer[at] if (known := self._known_element(buffer, offset)) is None else known
            for offset, at in enumerate(points(buffer.shape))
        )

    def value_range(self, value: Expr) -> Bounds:
        return value_range(value, self._producers)

    def fill(self, buffer: Buffer) -> float | None:
        """The number that every element of `buffer` holds, if its producer does nothing but fill it with one."""
        stage = _sole_stage(self._producers[buffer]) if buffer in self._producers else None
        return stage.value.value if stage and isinstance(stage.value, Const) else None

    def define(
        self, op: str, define: Define, operands: Sequence[Buffer], name: str, origins: tuple[Origin, ...] = ()
    ) -> tuple[Buffer, ...]:
        """Adds a call that no operator stands for, with `define` traced as its definition."""
        return self.add(call_of(op, trace(define, [x.type for x in operands]), operands, {}, [name], origins))

    def require_of_next(self, checks: Iterable[Expr], message: str) -> None:
        """Has the next call test these conditions, under which the sizes that it is given are the model's own.

        They follow the tests that the call begins with, whose messages say more."""
        self._checks.update({check: message for check in checks if check is not TRUE})

    def add(self, call: Call) -> tuple[Buffer, ...]:
        """Adds a call, unless it can be skipped, folded or shared, and returns the buffers that hold its results."""
        if self._checks:
            tests = (Require(check, message) for check, message in self._checks.items())
            own = tuple(takewhile(is_size_check, steps := call.definition.steps))
            call = replace(call, definition=replace(call.definition, steps=(*own, *tests, *steps[len(own) :])))
            self._checks = {}
        if source := _copied_operand(call):
            return self._record_fate(call, Fate("removed", "It leaves its operand as it is."), (source,))
        if (arrays := self._fold(call)) is not None:
            constants = tuple(map(self._folded, call.results, arrays))
            why = "Its operands are constants." if call.reads else "It depends only on sizes that are fixed."
            return self._record_fate(call, Fate("folded", why), constants)
        identity = _sharing_key(call), frozenset(self._pins[node] for node in call.origins if node in self._pins)
        if identity in self._same_call:
            first, values = self._same_call[identity]
            why = f"It repeats {first.origins[0] if first.origins else 'another call'}."
            return self._record_fate(call, Fate("removed", why), values)
        call, values = self._propagate_formulas(call)
        self._calls.append(call)
        self.data_dims.update(call.definition.data_dims)
        self._producers.update(dict.fromkeys(call.results, call))
        self._same_call[identity] = call, values
        return values

    def finish(self, name: str, inputs: Sequence[Buffer], outputs: Sequence[tuple[str, Buffer]]) -> Function:
        """Returns the function. An output that is no call's result, or is repeated, is copied under its label."""
        unclaimed = set(self._producers.maps[0])
        results: list[Buffer] = []
        for label, value in outputs:
            if value in unclaimed:
                unclaimed.remove(value)
                results.append(value)
            else:
                copy = make_call("Identity", [value], {}, [label])
                self._calls.append(replace(copy, host_duty="copies a tensor into an output"))
                results.extend(self._calls[-1].results)
        # A rounded float16 constant becomes a Cast of its float32 values, so that its readers can use those instead.
        rounded = self._unrounded.maps[0]
        wide = {as_wide(x, "~unrounded"): data for x, data in rounded.items()}
        narrowing = [_narrowing_cast(x, y) for x, y in zip(wide, rounded)]
        calls, constants = (*narrowing, *self._calls), self.constants.new_child(wide)
        function = remove_dead_code(Function(name, tuple(inputs), tuple(results), calls, constants), self.fates)
        return replace(function, constants={x: data for x, data in function.constants.items() if x not in rounded})

    def _folded(self, result: Buffer, data: Array) -> Buffer:
        """Adds a folded result as a constant. For a computed float16 result, `data` is the unrounded float32."""
        narrow = convert(data, result.dtype) if data.dtype != result.dtype.numpy else data
        if narrow is data or np.array_equal(narrow, data, equal_nan=True):
            return self.constant(result.name, narrow)
        constant = Buffer(result.name, result.dtype, data.shape)
        self.constants[constant], self._unrounded[constant] = narrow, data
        return constant

    def _record_fate(self, call: Call, fate: Fate, values: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        self.fates.update(dict.fromkeys(call.origins, fate))
        return values

    def _known_element(self, buffer: Buffer, offset: int) -> Expr | None:
        if buffer in self.constants:
            return const(self.constants[buffer].flat[offset], buffer.dtype)
        return self._formulas[buffer][offset] if buffer in self._formulas else None

    def _fold(self, call: Call) -> list[Array] | None:
        """Evaluates a call on constants, or returns None. A call that faults is kept, as runs may never reach it."""
        definition = call.definition
        if definition.is_random or definition.dims.difference(definition.data_dims):
            return None
        if not all(operand in self.constants for operand in call.reads):
            return None
        if _computes_on_narrow_weight(call):
            return None
        held = sum(operand.type.max_bytes for operand in call.reads)
        grows = any(result.type.max_bytes > max(held, _FREE_BYTES) for result in call.results)
        if grows or any(least_steps(stage.body, {}) > max(held, _FREE_STEPS) for stage in stages(definition.steps)):
            return None
        definition = widened(definition, (p for p, x in zip(definition.params, call.given) if x in self._unrounded))
        known = ChainMap(self._unrounded, self.constants)
        operands = {param: known[x] for param, x in zip(definition.params, call.given) if x in call.reads}
        self._budget.statements, self._budget.points = _STATEMENT_BUDGET, max(self._budget.points, _SPARE_POINTS)
        try:
            return evaluate(definition, operands, budget=self._budget)
        except (Fault, TooLong):
            return None

    def _propagate_formulas(self, call: Call) -> tuple[Call, tuple[Buffer, ...]]:
        """Records the call's results as formulas over sizes, and replaces the fixed ones by constants. It returns the
        call, marked as the host's work if its results depend on no data, and the buffers that hold the results."""
        on_shapes = any(not y.dtype.is_float for y in call.results) or any(x in self._formulas for x in call.reads)
        found = evaluate_symbolically(call, self._known_element) if on_shapes else None
        values = list(call.results)
        for position, (result, elements) in enumerate(zip(call.results, found or ())):
            numbers = [element.value for element in elements if isinstance(element, Const)]
            if len(numbers) == len(elements):
                data = np.array(numbers, result.dtype.numpy).reshape(result.type.max_shape)
                values[position] = self.constant(f"{result.name}~fixed", data)
            elif not (result.dtype.is_float and all(isinstance(element, Load) for element in elements)):
                self._formulas[result] = elements
            if not any(isinstance(element, Load) for element in elements):
                self._record_fate(call, _ONLY_SIZES, ())
        if found and not any(isinstance(element, Load) for elements in found for element in elements):
            call = replace(call, host_duty="only computes sizes")
        return call, tuple(values)


def _computes_on_narrow_weight(call: Call) -> bool:
    """Whether folding the call could store a weight in a wider type. Lowering decides about such calls instead."""
    narrow = [x for x in call.reads if x.rank > 1 and x.dtype.bytes <= 2 and x.dtype != DType.BOOL]
    if call.op.endswith("DequantizeLinear"):
        return call.reads[0] in narrow
    only_moves = all(stage.compute and isinstance(stage.compute.value, Load) for stage in stages(call.definition.steps))
    return not only_moves and any(largest(x.size) > _LARGEST_WIDENED for x in narrow)


def _narrowing_cast(wide: Buffer, narrow: Buffer) -> Call:
    definition = trace(lambda x: converted(x, narrow.dtype), [wide.type])
    return call_of("Cast", definition, [wide], {"to": narrow.dtype.code}, [narrow.name], ())


def _sharing_key(call: Call) -> Hashable:
    """Calls with equal keys give equal results. Those with data-dependent sizes never have the same definition."""
    definition = call.definition
    if not definition.data_dims:
        return definition, call.operands
    if call.op in OPERATORS and not definition.is_random:
        return call.op, call.operands, options_key(call.options), tuple(dim.bounds for dim in definition.data_dims)
    return call


def _sole_stage(call: Call) -> Compute | None:
    first, *others = call.definition.steps
    return first.compute if isinstance(first, LoopFunction) and not others else None


def _copied_operand(call: Call) -> Buffer | None:
    """The call's operand, if the call does nothing but copy it."""
    stage = _sole_stage(call)
    if stage and isinstance(load := stage.value, Load) and call.reads:
        return call.reads[0] if load.buffer.type == stage.output.type and load.offset == stage.target.offset else None
    return None
