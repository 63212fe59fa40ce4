"""Builds a probe: a variant of a library that also returns the tensors that its kernels store.

It is the shipped library's own steps, with the very same kernels, and with a copy after each kernel whose result is a
tensor of the model. All of those together can take many gigabytes. So further inputs say which to copy in this run
and where to, and they come back side by side in one **window** for each element type.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from compiler.ir.builder import Builder
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import HOST, Buffer, index, maximum, select
from compiler.ir.graph import Module
from compiler.ir.loops import LoopFunction
from compiler.ir.origins import Origin
from compiler.ir.sizes import Dim, Var, largest, stride, value_at
from compiler.ir.steps import (
    Embedding,
    Launch,
    Layout,
    Program,
    ReadSize,
    Step,
    Transfer,
    all_steps,
    data_dependent_dims,
    is_transfer,
    writes,
)
from compiler.ir.types import Port, TensorType
from compiler.placement.float16 import TWIN
from compiler.verify.cases.case import Case
from compiler.verify.oracle.answers import Tensors

# Each window costs a run of the model. The weights are held beside it, so a model with few gets a larger one.
_MOST_WINDOW_BYTES, _LEAST_WINDOW_BYTES = 576 << 20, 192 << 20
_MOST_ELEMENTS = (1 << 31) - 1  # A tensor of open size has no largest size of its own.


@dataclass(frozen=True)
class Tap:
    """After `step`, `buffer` holds the model's tensor `name`. Its type is `type`, or float32 for a float16 twin."""

    name: str
    type: TensorType
    step: Step
    buffer: Buffer
    layout: Layout
    embedding: Embedding | None = None

    @property
    def is_narrowed(self) -> bool:
        return self.buffer.dtype.is_half and self.type.dtype == DType.FLOAT32

    def decoded(self, stored: Array, sizes: Mapping[Var, int]) -> Array:
        """Turns the stored elements into the model's tensor, by undoing the layout's padding, order and shift."""
        stored = _embedded_part(stored, self.embedding, sizes) if self.embedding else stored
        shape = [value_at(extent, sizes) for extent in self.type.shape]
        laid = [shape[axis] for axis in self.layout.order]
        whole = stored.reshape(*laid[:-1], -1)[..., : laid[-1]] if laid and stored.size else stored.reshape(laid)
        plain = whole.transpose(np.argsort(self.layout.order)) if laid else whole
        unshifted = plain.astype(np.int16) - self.layout.shift if self.layout.shift else plain
        return np.array(unshifted, self.type.dtype.numpy, order="C")


def _embedded_part(host: Array, embedding: Embedding, sizes: Mapping[Var, int]) -> Array:
    start = value_at(embedding.offset, {**sizes, **dict.fromkeys(embedding.axes, 0)})
    shape = [value_at(axis.extent, sizes) for axis in embedding.axes]
    strides = [value_at(stride(embedding.offset, axis) or 0, sizes) * host.itemsize for axis in embedding.axes]
    return np.lib.stride_tricks.as_strided(host[start:], shape, strides).reshape(-1)


def taps_of(module: Module, programs: Sequence[Program]) -> list[Tap]:
    """Returns a tap for each tensor of the main graph that is stored whole. A float16's float32 twin is preferred."""
    outer = [node for node in module.nodes if node.path is None]
    nodes = {name.replace("~", "~~"): (name, node) for node in outer for name in node.outputs}
    layouts = {name: layout for program in programs for name, layout in program.layouts.items()}
    values = {y.name: y for y in module.main.producers}
    guests: defaultdict[str, list[tuple[str, Embedding | None]]] = defaultdict(list)
    for guest, place in (each for program in programs for each in program.embeddings.items()):
        guests[place.host].append((guest, place))

    def held_by(host: str) -> list[tuple[str, Embedding | None]]:
        return [(host, None), *guests[host]]

    found: dict[str, Tap] = {}
    for step in (step for program in programs for step in program.steps):
        for inner in (each for each in all_steps((step,)) if not is_transfer(each)):
            for buffer, own, embedding in ((y, *each) for y in writes(inner) for each in held_by(y.name)):
                if not (layout := layouts.get(own, Layout(own, ()))):
                    continue
                held = layout.tensor
                key = held if held in values else held.removesuffix(TWIN)
                if key not in nodes or key not in values:
                    continue
                (name, node), value = nodes[key], values[key]
                kind = TensorType(DType.FLOAT32, value.shape) if key != held else value.type
                layout = replace(layout, order=layout.order or tuple(range(value.rank)))
                tap = Tap(name, kind, step, buffer, layout, embedding)
                if _supersedes(tap, found.get(name), node):
                    found[name] = tap
    return list(found.values())


def _supersedes(tap: Tap, earlier: Tap | None, node: Origin) -> bool:
    """Whether `tap` is wider than `earlier`, or fills its buffer further for the same node, rather than reusing it."""
    if earlier is None or tap.type.dtype.bytes > earlier.type.dtype.bytes:
        return True
    return tap.buffer.name == earlier.buffer.name and node in (tap.step.origins or (node,))


class Probe:
    """Linking `module` and `programs` gives the probe's library, and `observe` reads the taps from runs of it."""

    def __init__(self, module: Module, programs: Sequence[Program]) -> None:
        self.taps = taps_of(module, programs)
        self._dims = module.signature.dims
        self._data_dims = data_dependent_dims(tuple(step for program in programs for step in program.steps))
        weights = sum(x.type.max_bytes for x in module.main.constants)
        self._window_bytes = max(_MOST_WINDOW_BYTES - weights, _LEAST_WINDOW_BYTES)
        self._windows = {dtype: self._window(dtype) for dtype in dict.fromkeys(tap.buffer.dtype for tap in self.taps)}
        self._starts = Buffer("~probe/starts", DType.INT64, (len(self.taps),))
        # An input without elements gives each window its length, through its shape.
        self._lengths = {key: Buffer(f"{y.name}/length", DType.BOOL, (0, y.size)) for key, y in self._windows.items()}
        self._sizes = Buffer("~probe/sizes", DType.INT64, (len(self._data_dims),))
        most = max((largest(x.size) for x in self._windows.values()), default=0)
        self._start, self._count = Dim("~start", 0, most, 0), Dim("~count", 0, most, 0)
        self._copiers = {dtype: self._copier(n, window) for n, (dtype, window) in enumerate(self._windows.items())}

        lengths = [x.size for x in self._windows.values() if isinstance(x.size, Dim)]
        self.programs = [*map(self._tapped, programs), Program((self._size_report(),), {})]
        inputs, outputs = (self._starts, *self._lengths.values()), (self._sizes, *self._windows.values())
        old = module.signature  # The new ports go first, since the state must stay last.
        signature = replace(
            old,
            inputs=(*(Port(x.name, x.type) for x in inputs), *old.inputs),
            outputs=(*(Port(y.name, y.type) for y in outputs), *old.outputs),
            dims=(*old.dims, *lengths),
        )
        main = replace(module.main, inputs=inputs + module.main.inputs, outputs=outputs + module.main.outputs)
        self.module = replace(module, signature=signature, main=main)

    def observe(
        self, run: Callable[[Tensors], Tensors], case: Case, taps: Sequence[Tap]
    ) -> tuple[Tensors, Iterator[Array]]:
        """Returns the outputs, and an iterator over the values of `taps`. Each `run` must start from a new context."""
        outputs = run({**case.feeds, **self._request({}, {})})
        sizes: dict[Var, int] = {dim: case.dims[dim.name] for dim in self._dims}
        sizes.update(zip(self._data_dims, outputs[self._sizes.name].tolist()))
        counts = {tap.name: value_at(tap.buffer.size, sizes) for tap in taps}

        def values() -> Iterator[Array]:
            for batch in _batches(taps, counts, self._window_bytes):
                starts: dict[str, int] = {}
                ends = dict.fromkeys(self._windows, 0)
                for tap in batch:
                    starts[tap.name] = ends[tap.buffer.dtype]
                    ends[tap.buffer.dtype] += counts[tap.name]
                windows = run({**case.feeds, **self._request(starts, ends)})
                for tap in batch:
                    window = windows[self._windows[tap.buffer.dtype].name]
                    yield tap.decoded(window[starts[tap.name] :][: counts[tap.name]], sizes)
                del windows, window

        return outputs, values()

    def _request(self, starts: Mapping[str, int], lengths: Mapping[DType, int]) -> Tensors:
        """Returns the inputs that give each tap's start in its window (-1 skips it) and each window's size."""
        return {
            self._starts.name: np.array([starts.get(tap.name, -1) for tap in self.taps], np.int64),
            **{x.name: np.empty((0, lengths.get(dtype, 0)), bool) for dtype, x in self._lengths.items()},
        }

    def _window(self, dtype: DType) -> Buffer:
        sizes = [math.prod(tap.buffer.type.max_shape) for tap in self.taps if tap.buffer.dtype == dtype]
        room = max(*sizes, min(sum(sizes), self._window_bytes // dtype.bytes), 1)
        room = min(room, _MOST_ELEMENTS)
        return Buffer(f"~probe/{dtype}", dtype, (Dim(f"~{dtype}", 0, room, room),))

    def _copier(self, number: int, window: Buffer) -> LoopFunction:
        x, y, b = Buffer("x", window.dtype, (self._count,)), Buffer("y", window.dtype, window.shape), Builder()
        with b.loop("i", self._count) as i:
            b.store(y[self._start + i], x[i])
        return LoopFunction(f"k{number}_probe", (y,), b.body)

    def _size_report(self) -> Launch:
        y, b = Buffer("y", DType.INT64, self._sizes.shape), Builder()
        for position, dim in enumerate(self._data_dims):
            b.store(y[position], index(dim))
        return Launch(LoopFunction("k0_probe_sizes", (y,), b.body), (self._sizes,))

    def _tapped(self, program: Program) -> Program:
        after: dict[Step, list[Step]] = {step: [step] for step in program.steps}
        for number, tap in enumerate(self.taps):
            if tap.step in after:
                after[tap.step] += self._copy(tap, number)
        return replace(program, steps=tuple(step for steps in after.values() for step in steps))

    def _copy(self, tap: Tap, number: int) -> Iterator[Step]:
        source, start = tap.buffer, self._starts[number]
        if source.device != HOST:
            source = Buffer(f"~probe/{number}", source.dtype, source.shape)
            yield Launch(Transfer("probe", (tap.buffer,), (source,)), (tap.buffer, source))
        yield ReadSize(maximum(start, 0), self._start)
        yield ReadSize(select(start >= 0, index(source.size), 0), self._count)
        yield Launch(self._copiers[source.dtype], (source, self._windows[source.dtype]))


def _batches(taps: Sequence[Tap], counts: Mapping[str, int], most_bytes: int) -> Iterator[list[Tap]]:
    """Splits the taps, in order, into batches of at most `most_bytes`. A larger tap is a batch of its own."""
    batch: list[Tap] = []
    taken = 0
    for tap in taps:
        size = counts[tap.name] * tap.buffer.dtype.bytes
        if batch and taken + size > most_bytes:
            yield batch
            batch, taken = [], 0
        batch.append(tap)
        taken += size
    if batch:
        yield batch
