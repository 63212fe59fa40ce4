"""Runs definitions in numpy. Constant folding and weight packing use it, so they follow the rules of run time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from compiler.ir import expr as e
from compiler.ir import loops, sizes, steps
from compiler.ir.dtypes import Array, convert, recode_bfloat16
from compiler.ir.expr import Buffer, Expr, Load
from compiler.ir.loops import Block, Compute, LoopFunction
from compiler.ir.primitives import PRIMITIVES
from compiler.ir.reductions import Reduce, Reducer
from compiler.ir.sizes import Atom, Axis, Size, Var
from compiler.ir.steps import Definition, Steps

_CHUNK = 1 << 21  # At most this many points are computed at once, which bounds the memory of temporaries.


class Fault(Exception):
    """A run would end here with this message."""


class TooLong(Exception):
    """The budget is used up."""


@dataclass
class Budget:
    """The work that an evaluation may still do. Plain loops spend `statements`, and a stage spends `points`.

    Each byte of a result counts as a point too."""

    statements: float = math.inf
    points: float = math.inf

    def spend(self, statements: int = 0, points: int = 0) -> None:
        if statements > self.statements or points > self.points:
            raise TooLong
        self.statements -= statements
        self.points -= points


def evaluate(
    definition: Definition,
    operands: Mapping[Buffer, Array],
    dims: Mapping[Var, int] | None = None,
    budget: Budget | None = None,
) -> list[Array]:
    """Computes the definition's results. A result that only re-indexes an operand is a view of it."""
    draws: dict[Var, int] = {dim: 0 for dim in definition.data_dims if isinstance(dim, sizes.DrawCount)}
    interpreter = _Interpreter({**definition.constants, **operands}, {**draws, **(dims or {})}, budget or Budget())
    with np.errstate(all="ignore"):
        interpreter.run(definition.steps)
    return [interpreter.memory[result].reshape(interpreter.shape(result)) for result in definition.results]


def evaluate_stage(stage: LoopFunction, operands: Mapping[Buffer, Array]) -> list[Array]:
    return evaluate(Definition(stage.inputs, stage.outputs, (stage,)), {b: operands[b] for b in stage.inputs})


def evaluate_at(value: Expr, variables: Mapping[Var, Array]) -> Array:
    """Computes a value that reads no memory at many points, given an array of each variable's values."""
    with np.errstate(all="ignore"):
        return np.asarray(_Grid(_Interpreter({}, dict(variables), Budget()), {}).value(value))


class _Interpreter:
    def __init__(self, memory: dict[Buffer, Array], numbers: dict[Var, Any], budget: Budget) -> None:
        self.memory = memory
        self.numbers = numbers
        self.locals: dict[Expr, Any] = {}
        self._budget = budget

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return tuple(sizes.value_at(extent, self.numbers) for extent in buffer.shape)

    def flat(self, buffer: Buffer) -> Array:
        if self.memory[buffer].ndim != 1:
            self.memory[buffer] = self.memory[buffer].reshape(-1)
        return self.memory[buffer]

    def run(self, block: Steps) -> None:
        for step in block:
            self._budget.spend(statements=20)
            match step:
                case LoopFunction(compute=Compute() as compute):
                    self.memory[compute.output] = self._compute(compute)
                case LoopFunction():
                    for output in step.outputs:
                        self.memory[output] = self._writable(output)
                    self._run_statements(step.body)
                case steps.Require(value, message) if not self._scalar(value):
                    raise Fault(message)
                case steps.ReadSize(value, dim):
                    self.numbers[dim] = int(self._scalar(value))
                    if not dim.low <= self.numbers[dim] <= dim.high:
                        raise Fault(f"{dim} is outside {dim.low}..{dim.high}")
                case steps.Branch(value, then, otherwise):
                    self.run(then if self._scalar(value) else otherwise)
                case steps.Repeat(value, dim, body, update):
                    self.numbers[dim] = 0
                    while self._scalar(value):
                        if self.numbers[dim] == dim.high:
                            raise Fault(f"a loop runs more than {dim.high} times")
                        self._budget.spend(statements=1)
                        self.run(body + update)
                        self.numbers[dim] += 1

    def _run_statements(self, block: Block) -> None:
        for stmt in block:
            self._budget.spend(statements=1)
            match stmt:
                case loops.For(axis, body):
                    for step in range(self._scalar(e.index(axis.extent))):
                        self.numbers[axis] = step
                        self._run_statements(body)
                case loops.While(condition, body):
                    while self._scalar(condition):
                        self._run_statements(body)
                case loops.If(condition, then, otherwise):
                    self._run_statements(then if self._scalar(condition) else otherwise)
                case loops.Let(axis, size):
                    self.numbers[axis] = int(self._scalar(e.index(size)))
                case loops.Declare(local, value) | loops.Assign(local, value):
                    self.locals[local] = self._scalar(value)
                case loops.Allocate(buffer):
                    self.memory[buffer] = self._allocate(buffer)
                case loops.Store(target, value):
                    self.memory[target.buffer][self._scalar(e.index(target.offset))] = self._scalar(value)
                case _:
                    raise TypeError(f"{type(stmt).__name__} is made by schedules, and only compiled code runs it")

    def _allocate(self, buffer: Buffer) -> Array:
        self._budget.spend(points=buffer.type.max_bytes)
        return np.zeros(math.prod(buffer.type.max_shape), buffer.dtype.numpy)

    def _writable(self, buffer: Buffer) -> Array:
        """An array for plain loops to write. They may write only a part, so it starts with the old data."""
        size = math.prod(self.shape(buffer))
        self._budget.spend(points=size * buffer.dtype.bytes)
        kept = np.ravel(self.memory.get(buffer, np.zeros(0, buffer.dtype.numpy)))[:size]
        return np.pad(kept, (0, size - kept.size))

    def _scalar(self, value: Expr) -> Any:
        return np.asarray(_Grid(self, {}).value(value))[()]

    def _compute(self, compute: Compute) -> Array:
        """Evaluates a stage, as a view if it is a strided load, and otherwise in chunks of its outer axes."""
        ranges = {axis: range(sizes.value_at(axis.extent, self.numbers)) for axis in compute.all_axes}
        shape = tuple(len(ranges[axis]) for axis in compute.axes)
        self._budget.spend(points=math.prod(map(len, ranges.values())) + math.prod(shape) * compute.output.dtype.bytes)
        if isinstance(compute.value, Load) and (view := _Grid(self, ranges).view(compute.value)) is not None:
            return np.broadcast_to(view, shape)
        result = np.empty(shape, compute.output.dtype.numpy)
        pending = [ranges] if result.size else []
        while pending:
            part = pending.pop()
            outer = next((axis for axis in compute.axes if len(part[axis]) > 1), None)
            if outer and math.prod(map(len, part.values())) > _CHUNK:
                half = len(part[outer]) // 2
                pending += [{**part, outer: part[outer][:half]}, {**part, outer: part[outer][half:]}]
            else:
                place = tuple(slice(part[axis].start, part[axis].stop) for axis in compute.axes)
                result[(*place, *[np.newaxis] * (len(part) - len(place)), ...)] = _Grid(self, part).value(compute.value)
        return result


class _Grid:
    """Evaluates expressions at many points at once, with a numpy dimension per axis. Only `active` points can fault."""

    def __init__(self, interpreter: _Interpreter, ranges: Mapping[Axis, range], active: Any = True) -> None:
        self._interpreter = interpreter
        self._ranges = ranges
        self._active = active
        self._done: dict[Expr, Any] = {}

    def value(self, node: Expr) -> Any:
        if node not in self._done:
            self._done[node] = self._value(node)
        return self._done[node]

    def view(self, load: Load) -> Array | None:
        """The load as a strided view, or None unless its offset is linear and stays inside the buffer."""
        strides = [sizes.stride(load.offset, axis) for axis in self._ranges]
        steps = [stride for stride in strides if isinstance(stride, int)]
        if len(steps) < len(strides) or not all(self._ranges.values()):
            return None
        first = sizes.substitute(load.offset, {axis: span.start for axis, span in self._ranges.items()})
        if not isinstance(first, int):
            return None
        data = self._interpreter.flat(load.buffer)
        shape = [len(span) if step else 1 for span, step in zip(self._ranges.values(), steps)]
        reach = [step * (count - 1) for step, count in zip(steps, shape)]
        if first + sum(r for r in reach if r < 0) < 0 or first + sum(r for r in reach if r > 0) >= data.size:
            return None
        byte_steps = [step * data.strides[0] for step in steps]
        bits = data[first:].view(f"u{data.itemsize}")  # `as_strided` fails on float8_e5m2, which numpy cannot name.
        return np.lib.stride_tricks.as_strided(bits, shape, byte_steps, writeable=False).view(data.dtype)

    def _value(self, node: Expr) -> Any:
        match node:
            case e.Const(number, dtype):
                return dtype.numpy.type(number)
            case e.Index(size):
                return np.asarray(self._size(size), np.int64)
            case e.NonNegative(size):
                return np.asarray(self._size(size) >= 0)
            case e.Local():
                return self._interpreter.locals[node]
            case Load():
                if self._ranges and (view := self.view(node)) is not None:
                    return view
                offset, data = self._size(node.offset), self._interpreter.flat(node.buffer)
                return data.take(offset, mode="clip") if data.size else data.dtype.type(0)
            case e.Apply(op, args):
                return PRIMITIVES[op].evaluate(*map(self.value, args))
            case e.Cast(value, dtype):
                return convert(np.asarray(self.value(value)), dtype)
            case e.Bfloat(value):
                return recode_bfloat16(np.asarray(self.value(value)))
            case e.Select(condition, then, otherwise):
                return np.where(self.value(condition), self.value(then), self.value(otherwise))
            case e.Guard(condition, then, otherwise):
                mask = self.value(condition)
                return np.where(mask, self._masked(mask).value(then), self._masked(~mask).value(otherwise))
            case e.Check(condition, value, message):
                if np.any(~self.value(condition) & self._active):
                    raise Fault(message)
                return self.value(value)
            case Reduce(Reducer()):
                return self._reduced_in_pairs(node)
            case Reduce(str(op), axes, body):
                values = self._at_every_point(body, axes)
                kept = values.ndim - len(axes)
                combine: Any = PRIMITIVES[op].evaluate
                over = tuple(range(kept, values.ndim))
                # numpy sums pairwise only along a contiguous axis. Along any other, a float32 sum would drift.
                wide = np.float64 if op == "add" and node.dtype.is_float else values.dtype
                total = combine.reduce(values, over, wide, keepdims=True, initial=self.value(node.identity[0]))
                return total.astype(values.dtype, copy=False)
        raise TypeError(f"{type(node).__name__} is made by schedules, and only compiled code runs it")

    def _at_every_point(self, term: Expr, axes: Sequence[Axis]) -> Array:
        """The term's values, with the full length along each axis of its reduction."""
        values = np.array(self.value(term), ndmin=len(self._ranges), copy=None)
        return np.broadcast_to(values, values.shape[: -len(axes)] + tuple(len(self._ranges[axis]) for axis in axes))

    def _reduced_in_pairs(self, node: Reduce) -> Any:
        """Reduces as a tree: each round combines half of the terms with the other half, padded by the identity."""

        def computed(values: Sequence[Expr], arrays: Sequence[Array]) -> list[Array]:
            self._interpreter.locals.update(zip(left + right, arrays))
            return list(map(_Grid(self._interpreter, {}).value, values))

        left, right = (
            tuple(e.Local(f"{x}{n}", y.dtype, 1) for n, y in enumerate(node.terms)) for x in ("left", "right")
        )
        terms = np.broadcast_arrays(*(self._at_every_point(term, node.axes) for term in node.terms))
        kept, identity = terms[0].shape[: -len(node.axes)], [self.value(each) for each in node.identity]
        rows = [each.reshape(math.prod(kept), math.prod(each.shape[len(kept) :])) for each in terms]
        while (count := rows[0].shape[1]) != 1:
            padding = (0, 0), (0, count % 2 if count else 2)
            halves = [np.hsplit(np.pad(x, padding, constant_values=fill), 2) for x, fill in zip(rows, identity)]
            rows = computed(node.combine(left, right), [half for side in zip(*halves) for half in side])
        return computed([node.result(left)], rows)[0].reshape(kept + (1,) * len(node.axes))

    def _masked(self, mask: Any) -> "_Grid":
        return _Grid(self._interpreter, self._ranges, self._active & mask)

    def _size(self, size: Size) -> Any:
        return sum(reduce(np.multiply, map(self._atom, atoms), factor) for atoms, factor in sizes.terms(size))

    def _atom(self, atom: Atom) -> Any:
        match atom:
            case Axis() if atom in self._ranges:
                span = self._ranges[atom]
                return np.arange(span.start, span.stop).reshape([-1 if a is atom else 1 for a in self._ranges])
            case Var():
                return self._interpreter.numbers[atom]
            case e.Lookup(value):
                return self.value(value)
        assert isinstance(atom, sizes.Binary)
        return _ON_SIZES[type(atom)](self._size(atom.left), self._size(atom.right))


_ON_SIZES: dict[type, Callable[[Any, Any], Any]] = {
    sizes.Div: np.floor_divide,
    sizes.Mod: np.mod,
    sizes.Min: np.minimum,
    sizes.Max: np.maximum,
    sizes.Broadcast: lambda a, b: np.where(a == 1, b, a),
    sizes.OrElse: lambda a, b: np.where(a == 0, b, a),
}
