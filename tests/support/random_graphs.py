"""Seeded graphs of operators that fuse, move and share data. One axis, `N`, may have a ranged size."""

import math
import random
from typing import NamedTuple

import numpy as np
import onnx

from compiler.bundle.load import load_model
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal
from tests.support.running import bundle, oracle, placement_in

N = "n"
EXTENTS = [1, 1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 20, 32]
MOST_ELEMENTS = 30_000


class Value(NamedTuple):
    name: str
    shape: tuple

    @property
    def fixed_axes(self):
        return [axis for axis, extent in enumerate(self.shape) if extent != N]

    def resized(self, axis, *extents):
        return (*self.shape[:axis], *extents, *self.shape[axis + 1 :])


def at(shape, n):
    return [n if extent == N else extent for extent in shape]


class RandomGraphs:
    """A step gives a new value from `x`, or None if it does not suit it. Values stay near 1, so errors stay small."""

    def __init__(self, seed):
        self.random, self.graph, self.inputs = random.Random(seed), Graph(), []
        self.steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]

    def grow(self, length):
        """Adds one more graph to the model. Its last value is an output, and sometimes another is too."""
        shape = self.random.choices(EXTENTS, k=self.random.choice([1, 2, 2, 3, 3, 4, 4, 4]))
        if self.random.random() < 0.5:
            shape[self.random.randrange(len(shape))] = N
        self.values = [self.input([min(extent, 12) if len(shape) > 3 and extent != N else extent for extent in shape])]
        while len(self.values) <= length:
            x = self.values[-1] if self.random.random() < 0.8 else self.random.choice(self.values)
            if (y := self.random.choice(self.steps)(x)) and y.shape and math.prod(at(y.shape, 19)) < MOST_ELEMENTS * 20:
                self.values.append(y)
        return {self.values[-1].name, self.random.choice(self.values[-length:] + self.values[-1:] * length).name}

    def model(self, graphs, length):
        self.input([N])  # So that the spec can bind it, even if no graph has it.
        outputs = [name for _ in range(graphs) for name in sorted(self.grow(length))]
        model = self.graph.model()
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model

    def feeds(self, n):
        return {x.name: normal(*at(x.shape, n), seed=seed) for seed, x in enumerate(self.inputs)}

    def input(self, shape):
        self.inputs.append(Value(self.graph.input(normal(*at(shape, 1)), list(shape)), tuple(shape)))
        return self.inputs[-1]

    def operand(self, shape, scale=1):
        """A constant or an input."""
        if N in shape or self.random.random() < 0.3:
            return self.node(shape, "Mul", self.input(shape), np.float32(scale))
        return normal(*shape, seed=self.random.randrange(99)) * np.float32(scale)

    def node(self, shape, op, *operands, **attributes):
        names = [x.name if isinstance(x, Value) else x for x in operands]
        return Value(self.graph.node(op, *names, keep=False, **attributes), tuple(shape))

    def fixed_axis(self, x):
        return self.random.choice(x.fixed_axes or [None])

    def step_unary(self, x):
        return self.node(x.shape, self.random.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Identity"]), x)

    def step_broadcast(self, x):
        shape = [self.random.choice([extent, 1]) for extent in x.shape[self.random.randrange(len(x.shape)) :]]
        pair = self.random.sample([x, self.operand(shape)], 2)
        return self.node(x.shape, self.random.choice(["Add", "Mul", "Sub", "Max"]), *pair)

    def step_rejoin(self, x):
        def broadcasts(y):
            return len(y.shape) <= len(x.shape) and all(b in (a, 1) for a, b in zip(x.shape[::-1], y.shape[::-1]))

        other = self.random.choice([*filter(broadcasts, self.values)])
        return self.node(x.shape, self.random.choice(["Add", "Min"]), x, other)

    def step_transpose(self, x):
        perm = self.random.sample(range(len(x.shape)), len(x.shape))
        return self.node([x.shape[axis] for axis in perm], "Transpose", x, perm=perm)

    def step_reshape(self, x):
        size, shape = math.prod(at(x.shape, 1)), []
        for _ in range(self.random.randrange(4 - (N in x.shape))):
            shape.append(self.random.choice([d for d in range(1, 65) if size % d == 0]))
            size //= shape[-1]
        shape = self.random.sample(shape := [*shape, size, *[N] * (N in x.shape)], len(shape))
        return self.node(shape, "Reshape", x, ints(*at(shape, -1))) if x.shape.count(N) < 2 else None

    def step_slice(self, x):
        if (axis := self.fixed_axis(x)) is None:
            return None
        start, step = self.random.randrange(x.shape[axis]), self.random.choice([1, 1, 2, 3, -1, -2])
        end, kept = 2**62 * step // abs(step), len(range(x.shape[axis])[start::step])
        return self.node(x.resized(axis, kept), "Slice", x, ints(start), ints(end), ints(axis), ints(step))

    def step_concat(self, x):
        if (axis := self.fixed_axis(x)) is None:
            return None
        other = self.random.choice(
            [
                y
                for y in self.values
                if y.resized(axis) == x.resized(axis) and len(y.shape) == len(x.shape) and y.shape[axis] != N
            ]
        )
        shape = x.resized(axis, x.shape[axis] + other.shape[axis])
        return self.node(shape, "Concat", *self.random.sample([x, other], 2), axis=axis)

    def step_pad(self, x):
        if (axis := self.fixed_axis(x)) is None:
            return None
        pads, mode = self.random.choices(range(3), k=2), self.random.choice(["constant", "edge"])
        return self.node(x.resized(axis, x.shape[axis] + sum(pads)), "Pad", x, ints(*pads), None, ints(axis), mode=mode)

    def step_gather(self, x):
        if (axis := self.fixed_axis(x)) is None:
            return None
        picks = self.random.choices(range(-x.shape[axis], x.shape[axis]), k=self.random.choice(EXTENTS[:8]))
        return self.node(x.resized(axis, len(picks)), "Gather", x, ints(*picks), axis=axis)

    def step_tile(self, x):
        repeats = [1 if extent == N else self.random.choice([1, 1, 2]) for extent in x.shape]
        return self.node([extent * times for extent, times in zip(x.shape, repeats)], "Tile", x, ints(*repeats))

    def step_reduce(self, x):
        axes, keep = (
            self.random.sample(range(len(x.shape)), min(self.random.choice([1, 2]), len(x.shape))),
            self.random.randrange(2),
        )
        shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape) if keep or axis not in axes]
        return self.node(shape, self.random.choice(["ReduceMean", "ReduceMax"]), x, ints(*axes), keepdims=keep)

    def step_softmax(self, x):
        return self.node(x.shape, "Softmax", x, axis=self.random.randrange(len(x.shape)))

    def step_layer_norm(self, x):
        return self.node(x.shape, "LayerNormalization", x, self.operand(x.shape[-1:]), epsilon=0.1)

    def step_matmul(self, x):
        columns, batch = self.random.choice([*EXTENTS, 70, N]), self.random.choice([(), x.shape[:-2]])
        right = self.operand([*batch, x.shape[-1], columns], at(x.shape, 9)[-1] ** -0.5)
        return self.node([*x.shape[:-1], columns], "MatMul", x, right)

    def step_matmul_from_the_left(self, x):
        if len(x.shape) < 2:
            return None
        rows = self.random.choice(EXTENTS)
        left = self.operand([rows, x.shape[-2]], at(x.shape, 9)[-2] ** -0.5)
        return self.node(x.resized(len(x.shape) - 2, rows), "MatMul", left, x)

    def window(self, x):
        """Attributes, and the spatial shape that they leave. A ranged axis keeps its size."""
        kernel = [self.random.choice([1, 3]) for _ in x.shape[2:]]
        strides = [1 if extent == N else self.random.choice([1, 2]) for extent in x.shape[2:]]
        shape = [extent if stride == 1 else (extent + 1) // 2 for extent, stride in zip(x.shape[2:], strides)]
        return {"kernel_shape": kernel, "strides": strides, "pads": [taps // 2 for taps in kernel] * 2}, shape

    def step_conv(self, x):
        if len(x.shape) < 3 or (channels := x.shape[1]) == N or channels > 64:
            return None
        group = self.random.choice([1, *(d for d in (1, 2, channels) if channels % d == 0)])
        filters = group * self.random.choice(EXTENTS if group < 3 else [1, 2])
        attributes, shape = self.window(x)
        w = self.operand([filters, channels // group, *attributes["kernel_shape"]], (4 * channels / group) ** -0.5)
        return self.node(
            [x.shape[0], filters, *shape], "Conv", x, w, self.operand([filters]), group=group, **attributes
        )

    def step_pool(self, x):
        if len(x.shape) < 3:
            return None
        attributes, shape = self.window(x)
        return self.node([*x.shape[:2], *shape], self.random.choice(["MaxPool", "AveragePool"]), x, **attributes)


def assert_random_graphs_right(seed, graphs, is_open=False, **spec):
    """Against onnxruntime, at both ends of the range and between them, or with no range. Returns the placement."""
    made = RandomGraphs(seed)
    model = made.model(graphs, length=9)
    dims, tried = ({}, (6, 1, 75, 19, 19)) if is_open else ({N: {"min": 1, "max": 19}}, (1, 6, 19))
    with bundle(model, dims=dims, **spec) as out, load_model(out, threads=2) as library:
        for feeds in map(made.feeds, tried):
            for (name, want), got in zip(oracle(model, feeds).items(), library.run(None, feeds), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, err_msg=name, strict=True)
        return placement_in(out)
