"""The inputs that a bundle is verified on, unless the user gives samples. They are seeded, and always the same."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from compiler import limits
from compiler.ir.dtypes import Array, DType, convert
from compiler.ir.types import Port, Signature
from compiler.verify.cases.sizes import TYPICAL, Sizes, as_labelled, halved, is_valid, shape_at, sizes_meeting
from compiler.verify.model_analysis import FEW, ModelFacts

if TYPE_CHECKING:  # That module imports onnxruntime, which `kiln run` must do without.
    from compiler.verify.cases.columns import Columns

_VARIED_SEED = 4

# Standard normal values sum to about 0 and never overflow. These means and deviations mimic pixels and a loud signal.
_STRESSES = {"offset values": (180, 5), "large values": (0, 100)}


@dataclass(frozen=True)
class Case:
    """One value for each input, and the sizes that they give the named dimensions.

    A case that `is_stress` has values far from those that most models are made for. One that `is_step` goes on
    from the step before it, or begins a sequence."""

    name: str
    dims: Mapping[str, int]
    feeds: Mapping[str, Array]
    is_stress: bool = False
    is_step: bool = False

    def changed(self, name: str, feeds: Mapping[str, Array]) -> "Case":
        return replace(self, name=name, feeds={**self.feeds, **feeds})

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.feeds.values())


Inputs = Sequence[Case] | Mapping[str, Sizes]
"""The user's samples, or else the sizes to seed cases at, by name."""


def sizes_of(case: Case, signature: Signature) -> Sizes:
    return {dim: case.dims[dim.name] for dim in signature.dims}


def input_bytes(signature: Signature, sizes: Sizes) -> int:
    return sum(math.prod(shape_at(port, sizes)) * port.type.dtype.bytes for port in signature.inputs)


@dataclass(frozen=True)
class Seeder:
    """`fits` says whether the sizes that a case's data leads to stay within the spec's `bounds`."""

    signature: Signature
    facts: ModelFacts
    fits: Callable[[Case], bool] = lambda case: True
    columns: "Columns" = field(default_factory=dict)

    def at_sizes(self, named: Mapping[str, Sizes]) -> list[Case]:
        """Returns a case for each named choice of sizes. Sizes are halved until the case fits or they are smallest.

        Cases beyond the limit on input bytes are left out, which happens only under `verify: false`."""
        cases: list[Case] = []
        for seed, (name, sizes) in enumerate(named.items()):
            if sum(each.bytes for each in cases) + input_bytes(self.signature, sizes) <= limits.TRIAL_INPUT_BYTES.most:
                while not self.fits(case := self.case(name, sizes, seed)) and (smaller := self._smaller(sizes)):
                    sizes = smaller
                if all(case.dims != each.dims for each in cases):
                    cases.append(case)
        return cases

    def case(self, name: str, sizes: Sizes, seed: int) -> Case:
        random = np.random.default_rng(seed)
        feeds = {port.name: self._seeded(port, shape_at(port, sizes), random) for port in self.signature.inputs}
        for (port, column), values in self.columns.items():
            feeds[port][..., column] = random.choice(values, feeds[port].shape[:-1])
        return Case(name, {dim.name: size for dim, size in sizes.items()}, feeds)

    def variations(self, typical: Case, odd: Case | None) -> list[Case]:
        """Returns further cases with other values. If the oracle refuses one of them, the others still count."""
        found = [
            *self._integer_cases(typical, ""),
            *self._flag_cases(typical),
            *self._threshold_cases(typical),
            *self._stress_cases(typical),
            *self._setting_cases(typical),
        ]
        found += self._integer_cases(odd, " at odd sizes") if odd else []
        return [case for case in found if self.fits(case)]

    def _smaller(self, sizes: Sizes) -> Sizes | None:
        """Halves one size. Sizes that agree with their labels go on doing so, since the model may rely on that."""
        dims, follow_labels = self.signature.dims, sizes == as_labelled(self.signature, sizes)
        smaller = halved(sizes, [dim for dim in dims if not (follow_labels and dim in dict(self.signature.presumed))])
        smaller = as_labelled(self.signature, smaller) if smaller and follow_labels else smaller
        near = smaller and sizes_meeting(smaller, dims, self.facts.conditions)
        chosen = near if near and sum(near.values()) < sum(sizes.values()) else smaller
        return chosen if chosen and is_valid(self.signature, chosen) else None

    def _seeded(self, port: Port, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        """Returns values for an input. Integers of unknown use are ones, which suit a mask, a count or a divisor."""
        dtype, index_limit = port.type.dtype, self.facts.index_limits.get(port.name)
        if _is_mask(port) and index_limit is None:
            values = _padding_mask(shape, random)
        elif self._is_setting(port):
            values = random.uniform(0.75, 1.25, shape)
        elif dtype.is_float:
            values = random.standard_normal(shape, np.float64 if dtype is DType.FLOAT64 else np.float32)
        elif dtype is DType.BOOL:
            values = np.asarray(random.random(shape) < 0.75)
            values.flat[:1] = True
        elif index_limit is not None:
            values = random.integers(min(max(index_limit, 1), int(dtype.highest) + 1), size=shape)
        else:
            values = np.ones(shape)
        return convert(np.asarray(values), dtype)

    def _is_setting(self, port: Port) -> bool:
        """Whether the input is a few floats beside a large input, like a speed or a temperature, and so is near 1."""
        return port.type.dtype.is_float and is_small(port) and not all(map(is_small, self.signature.inputs))

    def _integer_cases(self, case: Case, suffix: str) -> Iterator[Case]:
        """Varies the integers, since ones hide a mix-up of elements, and a length of 1 masks most of a sequence."""
        random, limited = np.random.default_rng(_VARIED_SEED), self.facts.index_limits
        ports = [x for x in self.signature.inputs if x.type.dtype.is_integer and x.name not in limited]
        many = [x for x in ports if case.feeds[x.name].size > FEW and not _is_mask(x)]
        lengths = [x.name for x in ports if "len" in x.name.lower() and case.feeds[x.name].ndim <= 1]
        if varied := {x.name: _varied(case.feeds[x.name], random) for x in many if x.name not in lengths}:
            yield case.changed(f"varied integers{suffix}", varied)
        sequences = [array for array in case.feeds.values() if array.ndim >= 2]
        if lengths and sequences:
            full = np.array(sequences[0].shape[1])
            feeds = {name: np.full_like(case.feeds[name], full) for name in lengths}
            yield case.changed(f"full lengths{suffix}", feeds)

    def _flag_cases(self, case: Case) -> Iterator[Case]:
        flags = [x.name for x in self.signature.inputs if x.type.dtype is DType.BOOL and is_small(x)]
        if flags:
            yield case.changed("flags inverted", {name: np.asarray(~case.feeds[name]) for name in flags})

    def _threshold_cases(self, case: Case) -> Iterator[Case]:
        """Sets small inputs to their thresholds. An input that decides an If is left to the search in `branches`."""
        decided = {name for switch in self.facts.switches for name in switch.inputs}
        for name, number in self.facts.thresholds:
            kind = DType(case.feeds[name].dtype.name)
            is_new = name not in decided and (case.feeds[name] != number).any()
            if is_new and kind.lowest < number < kind.highest and name not in self.facts.index_limits:
                yield case.changed(f"{name} = {number:g}", {name: np.full_like(case.feeds[name], number)})

    def _setting_cases(self, case: Case) -> Iterator[Case]:
        """Varies the settings, which may be data after all. Values near 1 could then hide a fault, as behind a Max."""
        random = np.random.default_rng(_VARIED_SEED)
        ports = [x for x in self.signature.inputs if self._is_setting(x) and not _is_mask(x)]
        feeds = {x.name: random.standard_normal(case.feeds[x.name].shape).astype(x.type.dtype.numpy) for x in ports}
        if feeds:
            yield replace(case.changed("varied settings", feeds), is_stress=True)

    def _stress_cases(self, case: Case) -> Iterator[Case]:
        ports = [x for x in self.signature.inputs if x.type.dtype.is_float and not (_is_mask(x) or self._is_setting(x))]
        for name, (centre, spread) in _STRESSES.items() if any(case.feeds[x.name].size for x in ports) else ():
            feeds = {x.name: convert(np.asarray(centre + spread * case.feeds[x.name]), x.type.dtype) for x in ports}
            yield replace(case.changed(name, feeds), is_stress=True)


def is_small(port: Port) -> bool:
    return math.prod(port.type.max_shape) <= FEW


def typical_of(cases: list[Case]) -> list[Case]:
    """Returns the cases at or near the typical sizes. The one that the model is likeliest to take comes last."""
    return [case for case in cases if case.name in TYPICAL] or cases[:1]


def _is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def _varied(ones: Array, random: np.random.Generator) -> Array:
    """Returns random integers, without zeros in case they divide. Bytes, like pixels, get their whole range."""
    kind = np.iinfo(ones.dtype)
    low, high = (kind.min, kind.max) if ones.itemsize == 1 else (1, 9)
    values = random.integers(low, high, ones.shape, ones.dtype, endpoint=True)
    return np.where(values == 0, ones, values)


def _padding_mask(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Returns rows of ones that end in up to half a row of zeros. The first of several rows has no zeros."""
    if not shape:
        return np.ones(shape)
    length = shape[-1]
    padding = random.integers(min(1, length // 2), length // 2 + 1, size=(*shape[:-1], 1))
    padding.flat[: padding.size > 1] = 0
    return np.arange(length) < length - padding
