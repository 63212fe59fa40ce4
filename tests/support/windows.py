"""Random sliding windows, and what operators make of them by the plainest of loops."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Problem:
    image: list
    kernel: list
    strides: list
    dilations: list
    pads: list
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    @property
    def attributes(self):
        padding = {"pads": self.pads} if self.auto_pad == "NOTSET" else {"auto_pad": self.auto_pad}
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations, **padding}

    def margins(self, axis):
        if self.auto_pad == "NOTSET":
            return self.pads[axis], self.pads[len(self.image) + axis]
        last = (self.image[axis] - 1) // self.strides[axis] * self.strides[axis]
        missing = 0 if self.auto_pad == "VALID" else max(last + self._span(axis) - self.image[axis], 0)
        low = missing // 2 if self.auto_pad == "SAME_UPPER" else missing - missing // 2
        return low, missing - low

    def starts(self, axis):
        """With `ceil_mode`, one more window takes what the others left, unless it would start beyond the image."""
        (low, high), extent, stride = self.margins(axis), self.image[axis], self.strides[axis]
        starts = list(range(-low, extent + high - self._span(axis) + 1, stride))
        is_short = starts[-1] + self._span(axis) < extent + high
        return starts + [starts[-1] + stride] * bool(self.ceil_mode and is_short and starts[-1] + stride < extent)

    @property
    def output(self):
        return [len(self.starts(axis)) for axis in range(len(self.image))]

    def taps(self, at, *, padded=False):
        """Each tap of one window that lies in the image, or in its padding too, with its place."""
        for tap in np.ndindex(*self.kernel):
            place = tuple(self.starts(n)[at[n]] + k * self.dilations[n] for n, k in enumerate(tap))
            margins = [self.margins(n) if padded else (0, 0) for n in range(len(place))]
            if all(-low <= p < extent + high for p, extent, (low, high) in zip(place, self.image, margins)):
                yield tap, place

    def _span(self, axis):
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1


def random_problem(random, *, pool=False):
    """A pool's padding is narrower than its kernel, and only explicit padding comes with `ceil_mode`."""
    rank = random.choice([1, 2, 2, 2, 3])
    kernel = [random.randint(1, 5 - rank) for _ in range(rank)]
    dilations = [random.choice([1, 1, 2]) for _ in kernel]
    auto_pad = random.choice(["NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])
    return Problem(
        image=[taps * gap + random.randint(0, 12 // rank) for taps, gap in zip(kernel, dilations)],
        kernel=kernel,
        strides=[random.choice([1, 1, 2, 3]) for _ in kernel],
        dilations=dilations,
        pads=[random.randint(0, taps - 1 if pool else 3) for taps in kernel * 2],
        auto_pad=auto_pad,
        ceil_mode=random.randint(0, 1) if pool and auto_pad == "NOTSET" else 0,
    )


def naive_conv(problem, x, w, bias=None):
    """In float64, which is exact for quantised operands too."""
    y = np.zeros([len(x), len(w), *problem.output])
    depth = w.shape[1]
    per_group = len(w) // (x.shape[1] // depth)
    for at in np.ndindex(*problem.output):
        for tap, place in problem.taps(at):
            for f in range(len(w)):
                first = f // per_group * depth
                y[:, f, *at] += x[:, first : first + depth, *place].astype(np.float64) @ w[f, :, *tap]
    return y if bias is None else y + bias.reshape(-1, *[1] * len(problem.image))


def naive_pool(problem, x, combine):
    """`combine` gets a window's elements along a first axis, and their number were the padding counted."""
    y = np.zeros([*x.shape[:2], *problem.output], x.dtype)
    for at in np.ndindex(*problem.output):
        values = np.array([x[:, :, *place] for _, place in problem.taps(at)])
        y[:, :, *at] = combine(values, sum(1 for _ in problem.taps(at, padded=True)))
    return y


def naive_col2im(problem, columns):
    blocks = columns.reshape(len(columns), columns.shape[1] // math.prod(problem.kernel), *problem.kernel, -1)
    y = np.zeros([*blocks.shape[:2], *problem.image], columns.dtype)
    for number, at in enumerate(np.ndindex(*problem.output)):
        for tap, place in problem.taps(at):
            y[:, :, *place] += blocks[:, :, *tap, number]
    return y
