"""Checks a library kernel by kernel, where the whole model is too sensitive to be judged by its outputs.

The tensors that the library stores cut the model into **groups** of nodes. Each group is run by the oracle on the
library's own values of what it reads, and must give the library's value of what it writes:

    library     x --kernel--> a --kernel--> b --kernel--> y
    oracle      x --nodes---> a?            |             |
                              a --nodes---> b?            |
                                            b --nodes---> y?

No error is handed on, so none is amplified, and every kernel is held to its own rounding. A near tie that fell the
other way, or a size that came out differently, is followed by the oracle too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from compiler.ir.dtypes import Array, DType
from compiler.ir.origins import Origin
from compiler.verify.compare import Expected, Limits, distance, largest_finite, match
from compiler.verify.oracle.answers import Refused, Tensors, Unrunnable
from compiler.verify.oracle.families import REQUANTISING
from compiler.verify.oracle.graphs import Node
from compiler.verify.oracle.nodewise import Nodewise, Run, declared, widened
from compiler.verify.oracle.noise import MARGIN, Noise

KERNEL_LIMITS = Limits(rtol=1e-4, atol=5e-5)

_ROUNDS = (2, 8, 32)  # After so many disturbed runs, the group is judged again.
_MOST_SHAPE_ELEMENTS = 1 << 12  # A shape or an index of at most this many elements is computed once, and then kept.
_MOST_KEPT_BYTES = 1 << 29
_FEWEST_JUDGED = 0.1  # If a smaller share of a tensor's elements has a narrow slack, that may be chance.
_VAGUE = 0.01  # A slack above this share of the largest value says little.

_Kind = Literal["precise", "plain"] | int
"""A kind of run. A number stands for the run with that noise."""


@dataclass(frozen=True)
class Divergence:
    """The first tensor that is wrong. `inner` are the tensors that its group computes on the way to it."""

    node: Origin
    tensor: str
    fault: str
    inner: Sequence[str]
    note: str = ""

    def __str__(self) -> str:
        found = f"{self.tensor!r} {self.fault.rstrip('.')}"
        return f"The first node that diverges is {self.node}: {found}. {self.note}".strip()


@dataclass(frozen=True)
class Findings:
    """`judged` maps each tensor that matched to the number of its finite elements that were held to a narrow slack,
    or to 0 if those were only a few. `vague` counts the tensors in which they were fewer than half."""

    judged: Mapping[str, int] = field(default_factory=dict)
    vague: int = 0
    divergence: Divergence | None = None


class _Runs:
    """Runs groups on the oracle. A node such as an If gives many tensors at once, and each is judged by the same runs.
    So the values of those that are still to be judged are kept, as far as there is room."""

    def __init__(self, oracle: Nodewise, names: Sequence[str]) -> None:
        self._oracle, self._waiting = oracle, set(names)
        self._kept: dict[str, dict[_Kind, Array]] = {}

    def compute(self, nodes: Sequence[Node], known: Tensors, name: str, others: Sequence[str], kind: _Kind) -> Tensors:
        """Returns the tensor `name`. If that takes a run, it returns the `others` too."""
        if kind in self._kept.get(name, ()):
            return {name: self._kept[name][kind]}
        siblings = [y for node in nodes[-1:] for y in node.origin.outputs if y in self._waiting and y != name]
        noise = Noise(kind, self._oracle.facts.roundings) if isinstance(kind, int) else None
        values = self._oracle.compute(nodes, known, [name, *others, *siblings], Run(kind != "plain", noise))
        room = _MOST_KEPT_BYTES - sum(x.nbytes for own in self._kept.values() for x in own.values())
        for y in siblings:
            if (room := room - values[y].nbytes) >= 0:
                self._kept.setdefault(y, {})[kind] = values[y]
        return {y: values[y] for y in (name, *others)}

    def forget(self, name: str) -> None:
        self._waiting.discard(name)
        self._kept.pop(name, None)


class KernelCheck:
    def __init__(self, oracle: Nodewise, limits: Limits) -> None:
        self._oracle, self._facts, self._limits = oracle, oracle.facts, limits
        self._shape_tensors: set[str] = set()
        """The tensors that depend on no input's data."""
        varying = {name for node in oracle.nodes for name in node.reads if oracle.position(name) < 0} - oracle.weights
        for node in oracle.nodes:
            if node.origin.op in ("Shape", "Size") or varying.isdisjoint(node.reads):
                self._shape_tensors.update(node.origin.outputs)
            else:
                varying.update(node.origin.outputs)

    def __call__(
        self,
        feeds: Tensors,
        names: Sequence[str],
        values: Iterator[Array],
        halves: Mapping[str, DType],
        narrowed: Mapping[str, DType] = {},
    ) -> Findings:
        """Checks the tensors `names`, which are in the oracle's order. `values` yields the library's value of each,
        and `halves` has the type of each tensor that the model declares as a float of 16 bits. The library
        stores the `narrowed` tensors in 16 bits by the spec's `precision`, so each may be off by that rounding."""
        oracle, cuts, judged, vague = self._oracle, set(names), dict[str, int](), 0
        reads = [{x for node in oracle.needed([name], cuts) for x in node.reads} for name in names]
        last_readers = {x: position for position, own in enumerate(reads) for x in own}
        known, runs = {name: widened(x) for name, x in feeds.items()}, _Runs(oracle, names)
        for position, (name, got) in enumerate(zip(names, values, strict=True)):
            if name not in self._facts.random_tensors:
                nodes, rounding = oracle.needed([name], known), narrowed[name].finfo.eps if name in narrowed else 0
                limits = replace(self._limits, rtol=max(self._limits.rtol, float(rounding)))
                try:
                    fault, count = self._judge(runs, nodes, known, name, got, limits)
                except Unrunnable:
                    raise
                except Refused as refusal:
                    fault, count = f"cannot come from what the library gave its nodes. {refusal}", 0
                if fault:
                    inner = [y for node in nodes for y in node.origin.outputs if y and y != name]
                    origin = nodes[-1].origin if nodes else Origin(-1, name, "The copy")
                    return Findings(judged, vague, Divergence(origin, name, fault, inner))
                judged[name] = count if count >= _FEWEST_JUDGED * _count_finite(got) else 0
                vague += 2 * count < _count_finite(got)
            runs.forget(name)
            if last_readers.get(name, -1) > position:
                known[name] = widened(got, halves.get(name))
            for done in [x for x in reads[position] & cuts if last_readers[x] == position]:
                known.pop(done, None)
        return Findings(judged, vague)

    def _judge(
        self, runs: _Runs, nodes: Sequence[Node], known: dict[str, Array], name: str, got: Array, limits: Limits
    ) -> tuple[str | None, int]:
        """Returns what is wrong with the tensor, if anything, and how many of its values were judged.

        The shapes that the nodes compute are added to `known`, so that later groups need not compute them again."""

        def computed(kind: _Kind, others: Sequence[str] = ()) -> Mapping[str, Array]:
            values = runs.compute(nodes, known, name, others, kind)
            is_twin = got.dtype == np.float32  # The library holds float16 wide too, unless it is an output.
            return {**values, name: np.asarray(values[name]) if is_twin else declared(values[name])}

        shapes = [y for node in nodes for y in node.origin.outputs if y in self._shape_tensors and y != name]
        values = computed("precise", shapes)
        want = values[name]
        fault = match(got, Expected.within(want, limits)).fault
        if not fault or not match(got, Expected.within(computed("plain")[name], limits)).fault:
            known.update((y, x) for y, x in values.items() if y != name and _is_shape(x))
            return None, _count_finite(got)

        spread, is_shape_open = np.zeros(want.shape), False
        is_rounded = any(node.place in self._facts.roundings for node in nodes)
        for number in range(_ROUNDS[-1]):
            try:
                other = computed(number)[name]
            except Refused:
                continue  # The noise has pushed an index out of its range.
            if other.shape == want.shape:
                spread = np.maximum(spread, distance(other, want))
            is_shape_open |= other.shape != want.shape
            if number + 1 in _ROUNDS:
                # A few runs can leave an element unmoved by chance, so the median spread serves as a floor.
                # Behind a Relu most elements may not move at all, while rounded operands can lift one above 0.
                peak, moved = largest_finite(want), spread[spread > 0] if is_rounded else spread
                floor = min(float(np.median(moved)), _VAGUE * peak / MARGIN / 2) if moved.size else 0
                if any(node.origin.op in REQUANTISING for node in nodes):
                    floor = float(spread.max(initial=0))  # Each tie in a state moves other elements than the rest do.
                slack = MARGIN * np.maximum(spread, floor)
                if not (fault := match(got, Expected.within(want, limits, slack)).fault):
                    return None, _count_finite(got[slack <= _VAGUE * max(peak, largest_finite(got))])
        # Where a near tie has decided the shape, no element can be compared.
        return None if is_shape_open and got.shape != want.shape else fault, 0


def _count_finite(values: Array) -> int:
    return int(np.isfinite(values).sum())


def _is_shape(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind != "f" and value.size <= _MOST_SHAPE_ELEMENTS
