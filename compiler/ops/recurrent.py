"""RNN, GRU and LSTM. They differ only in their cell, which takes the state from one step to the next.

The product of the input and W does not depend on the state, so it is computed for all steps at once before the loop.
A sample that is shorter than the batch keeps its state during the steps that it does not have. That also starts a
reversed sample at its own last step.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Expr, below, cast, check, maximum, minimum, select
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, new_dim, procedure, reduce, repeat, require
from compiler.ops.activations import ACTIVATIONS
from compiler.ops.common import fixed, one_of, piecewise, require_dtype, require_shape
from compiler.ops.integer_products import dynamic_quantize_matmul
from compiler.ops.registry import operator
from compiler.ops.stepping import slice_at, trip_number, zeros

_DIRECTIONS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}

Activation = Callable[[Expr], Expr]
Product = Callable[[Shape, Size], Expr]
"""Multiplies one vector of an operand, given by its leading indices, by one row of a matrix."""


@dataclass(frozen=True)
class _Matrices:
    """W or R, which has a matrix for each direction. `times(direction, x)` gives the product of `x` with one."""

    shape: Shape
    times: Callable[[int, Buffer], Product]

    @classmethod
    def plain(cls, w: Buffer) -> "_Matrices":
        def times(d: int, x: Buffer) -> Product:
            return lambda at, row: reduce("add", w.shape[2:], lambda k: x[at + k] * w[d, row, k[0]])

        return cls(w.shape, times)

    @classmethod
    def quantised(cls, w: Buffer, scale: Buffer, zero: Buffer) -> "_Matrices":
        """Quantised matrices are stored transposed. The other operand is quantised anew for each product."""
        require(w.rank == 3, f"W and R must have rank 3, but one has {w.rank}")
        count = fixed(w.shape[0], "the number of directions")
        require(scale.shape[:1] == zero.shape[:1] == (count,), "each direction needs its own scale and zero point")
        parts = [[slice_at(each, 0, d) for each in (w, scale, zero)] for d in range(count)]

        def times(d: int, x: Buffer) -> Product:
            y = dynamic_quantize_matmul(x, *parts[d])
            return lambda at, row: y[(*at, row)]

        return cls((count, w.shape[2], w.shape[1]), times)


@dataclass(frozen=True)
class _Step:
    """One step in one direction, as a cell sees it. The gates of a sample lie side by side."""

    direction: int
    time: Size
    projected: Buffer
    r: _Matrices
    bias: Buffer | None
    activations: Sequence[Activation]
    clip: float | None

    def from_input(self, gate: int, i: Shape) -> Expr:
        """Returns the input's contribution to element `i` of a gate, including its bias."""
        return self.projected[self.time, i[0], gate * self.r.shape[2] + i[1]]

    def from_state(self, h: Buffer, gates: range) -> Callable[[int, Shape], Expr]:
        """Computes the state's contribution to `gates` in one product, and returns a function like `from_input`."""
        (batch, hidden), times_r = h.shape, self.r.times(self.direction, h)

        def element(i: Shape) -> Expr:
            row = gates.start * hidden + i[1]
            total = times_r(i[:1], row)
            return total + self.bias[self.direction, self.r.shape[1] + row] if self.bias else total

        product = compute([batch, len(gates) * hidden], element)
        return lambda gate, i: product[i[0], gates.index(gate) * hidden + i[1]]

    def activate(self, which: int, x: Expr) -> Expr:
        return self.activations[which](x if self.clip is None else minimum(maximum(x, -self.clip), self.clip))


@dataclass(frozen=True)
class _Operands:
    """The operands that all the layers begin with. Only the quantised LSTM gives W and R as `_Matrices`."""

    x: Buffer
    w: Buffer | _Matrices
    r: Buffer | _Matrices
    b: Buffer | None = None
    sequence_lens: Buffer | None = None
    initial_h: Buffer | None = None


@dataclass(frozen=True, kw_only=True)
class _Options:
    hidden_size: int | None = None
    direction: str = "forward"
    clip: float | None = None
    activations: Sequence[str] | None = None
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()


def _activations(options: _Options, defaults: Sequence[str]) -> Iterator[Activation]:
    """Yields the activation functions. A function takes the next alpha or beta only if it has that parameter."""
    unused = {"alpha": iter(options.activation_alpha), "beta": iter(options.activation_beta)}
    for name in options.activations or defaults:
        function = ACTIVATIONS[one_of("an activation", name.lower(), ACTIVATIONS)]
        taken = inspect.signature(function).parameters
        yield partial(function, **{key: next(unused[key], taken[key].default) for key in unused if key in taken})


def _run_layer(
    cell: Callable[..., Sequence[Buffer]],
    gates: int,
    defaults: Sequence[str],
    operands: _Operands,
    options: _Options,
    layout: int,
    initial_c: Sequence[Buffer | None] = (),
) -> list[Buffer]:
    """Returns the hidden states of all steps, then each part of the last state. `defaults` names the activations."""
    x, bias, lengths, initial = operands.x, operands.b, operands.sequence_lens, [operands.initial_h, *initial_c]
    w, r = (_Matrices.plain(each) if isinstance(each, Buffer) else each for each in (operands.w, operands.r))
    require(options.clip is None or options.clip > 0, f"clip is {options.clip}; it must be positive")
    signs = _DIRECTIONS[one_of("direction", options.direction, list(_DIRECTIONS))]
    require(x.rank == len(r.shape) == 3, f"X and R must have rank 3, but have {x.rank} and {len(r.shape)}")
    order = -1 if one_of("layout", layout, [0, 1]) else 1
    (steps, batch), width = x.shape[:2][::order], x.shape[2]
    hidden, count = fixed(options.hidden_size or r.shape[2], "the hidden size"), len(signs)
    state_shape = (*(count, batch)[::order], hidden)
    for name, matrices, depth in [("W", w, width), ("R", r, hidden)]:
        require_shape(Buffer(name, DType.FLOAT32, matrices.shape), [count, gates * hidden, depth], name)
    if bias:
        require_shape(bias, [count, 2 * gates * hidden], "B")
    if lengths:
        require_shape(lengths, [batch], "sequence_lens")
    for operand in filter(None, initial):
        require_shape(operand, state_shape, "an initial state")
    activations = list(_activations(options, [*defaults] * count))
    needed = len(defaults) * count
    require(len(activations) >= needed, f"it needs {needed} activations, but has {len(activations)}")

    ends = lengths and compute([batch], lambda i: _checked_length(lengths[i], steps))
    y = zeros(x.dtype, (batch, steps, count, hidden) if layout else (steps, count, batch, hidden))

    def has_step(sample: Size, time: Size) -> Expr:
        return ends[sample] > time if ends else TRUE

    def run(d: int) -> list[Buffer]:
        times_w = w.times(d, x)

        def projection(i: Shape) -> Expr:
            total = times_w(i[:2][::order], i[2])
            return total + bias[d, i[2]] if bias else total

        def start(given: Buffer | None) -> Buffer:
            if not given:
                return zeros(x.dtype, [batch, hidden])
            return compute([batch, hidden], lambda i: given[(*(d, i[0])[::order], i[1])])

        def updated(new: Buffer, old: Buffer) -> Buffer:
            return compute(new.shape, lambda i: select(has_step(i[0], time), new[i], old[i])) if ends else new

        def step() -> list[Buffer]:
            following = cell(_Step(d, time, projected, r, bias, activations[d * len(defaults) :], options.clip), *state)
            with procedure(y) as b, b.loops("i", [batch, hidden]) as (n, j):
                place = y[n, time, d, j] if layout else y[time, d, n, j]
                b.store(place, select(has_step(n, time), following[0][n, j], 0))
            return list(map(updated, following, state))

        projected, state = compute([steps, batch, gates * hidden], projection), list(map(start, initial))
        counter = new_dim(steps)
        time = trip_number(counter, steps) if signs[d] > 0 else steps - 1 - trip_number(counter, steps)
        repeat(counter, below(counter, steps), state, step)
        return state

    def stacked(*parts: Buffer) -> Buffer:
        """Stacks the directions' last states. A sample of length 0 ends as zeros, as in onnxruntime."""

        def element(i: Shape) -> Expr:
            d, n = i[:2][::order]
            return select(has_step(n, 0), piecewise(d, [1] * count, lambda which, _: parts[which][n, i[2]]), 0)

        return compute(state_shape, element)

    return [y, *map(stacked, *map(run, range(count)))]


def _checked_length(length: Expr, steps: Size) -> Expr:
    wide = cast(length, DType.INT64)
    return check((wide >= 0) & (wide <= steps), wide, "a sequence length is negative, or longer than the input")


@operator("RNN")
def rnn(operands: _Operands, *, options: _Options, layout: int = 0) -> list[Buffer]:
    def cell(step: _Step, h: Buffer) -> list[Buffer]:
        carried = step.from_state(h, range(1))
        return [compute(h.shape, lambda i: step.activate(0, step.from_input(0, i) + carried(0, i)))]

    return _run_layer(cell, 1, ["Tanh"], operands, options, layout)


@operator("GRU")
def gru(operands: _Operands, *, options: _Options, layout: int = 0, linear_before_reset: int = 0) -> list[Buffer]:
    update, reset, candidate = range(3)

    def cell(step: _Step, h: Buffer) -> list[Buffer]:
        carried = step.from_state(h, range(3 if linear_before_reset else 2))

        def gate(which: int, i: Shape) -> Expr:
            return step.activate(0, step.from_input(which, i) + carried(which, i))

        def after_reset(i: Shape) -> Expr:
            return gate(reset, i) * (carried(candidate, i) if linear_before_reset else h[i])

        late = None if linear_before_reset else step.from_state(compute(h.shape, after_reset), range(candidate, 3))

        def element(i: Shape) -> Expr:
            new = step.activate(1, step.from_input(candidate, i) + (late(candidate, i) if late else after_reset(i)))
            return (1 - gate(update, i)) * new + gate(update, i) * h[i]

        return [compute(h.shape, element)]

    return _run_layer(cell, 3, ["Sigmoid", "Tanh"], operands, options, layout)


@operator("LSTM")
def lstm(
    operands: _Operands,
    initial_c: Buffer | None = None,
    p: Buffer | None = None,
    *,
    options: _Options,
    layout: int = 0,
    input_forget: int = 0,
) -> list[Buffer]:
    """The peepholes `p` let the first three gates see the cell state. As in onnxruntime, that is never clipped."""
    input_, output, forget, candidate = range(4)
    if p and len(operands.r.shape) == 3:
        require_shape(p, [operands.r.shape[0], 3 * operands.r.shape[2]], "P")

    def cell(step: _Step, h: Buffer, c: Buffer) -> list[Buffer]:
        carried = step.from_state(h, range(4))

        def gate(which: int, seen: Buffer, i: Shape) -> Expr:
            total = step.from_input(which, i) + carried(which, i)
            return step.activate(0, total + p[step.direction, which * h.shape[1] + i[1]] * seen[i] if p else total)

        def cell_state(i: Shape) -> Expr:
            retained = 1 - gate(input_, c, i) if input_forget else gate(forget, c, i)
            new = step.activate(1, step.from_input(candidate, i) + carried(candidate, i))
            return retained * c[i] + gate(input_, c, i) * new

        memory = compute(c.shape, cell_state)
        return [compute(h.shape, lambda i: gate(output, memory, i) * step.activations[2](memory[i])), memory]

    return _run_layer(cell, 4, ["Sigmoid", "Tanh", "Tanh"], operands, options, layout, [initial_c])


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Buffer,
    w: Buffer,
    r: Buffer,
    b: Buffer | None,
    sequence_lens: Buffer | None,
    initial_h: Buffer | None,
    initial_c: Buffer | None,
    p: Buffer | None,
    w_scale: Buffer,
    w_zero: Buffer,
    r_scale: Buffer,
    r_zero: Buffer,
    *,
    options: _Options,
    input_forget: int = 0,
) -> list[Buffer]:
    require_dtype("X, B, P and the initial states", [DType.FLOAT32], x, b, p, initial_h, initial_c)
    require_dtype("sequence_lens", [DType.INT32], sequence_lens)
    matrices = _Matrices.quantised(w, w_scale, w_zero), _Matrices.quantised(r, r_scale, r_zero)
    operands = _Operands(x, *matrices, b, sequence_lens, initial_h)
    return lstm(operands, initial_c, p, options=options, input_forget=input_forget)
