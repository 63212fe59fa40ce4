"""The cosine between a model's outputs and the float model's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from compiler.ir.dtypes import Array
from compiler.verify.compare import holds_floats, resolution_of
from compiler.verify.oracle.answers import Refusal, Tensors

_DIGITS = 6


@dataclass(frozen=True)
class Similarity:
    """`sums[case, output]` has the dot product of the two results, and the squared length of each."""

    sums: Array

    @classmethod
    def of(cls, results: Iterable[Tensors | Refusal], answers: Iterable[Tensors], names: Sequence[str]) -> Self:
        """A run that failed counts as unlike the answer."""
        sums = [
            [_sums(None if isinstance(got, Refusal) else got[name], want[name]) for name in names]
            for got, want in zip(results, answers, strict=True)
        ]
        return cls(np.array(sums))

    @property
    def by_output(self) -> Array:
        """Each output's cosine, with all the cases joined into one vector."""
        return _cosines(self.sums.sum(0))

    @property
    def by_case(self) -> Array:
        """The cosines, indexed by case and then by output."""
        return _cosines(self.sums)

    @property
    def are_blank(self) -> Array:
        """For each output, whether the float model gave nothing but zeros, so that its cosine shows little."""
        return np.asarray(self.sums[..., 2].sum(0) == 0)

    @property
    def least(self) -> float:
        return rounded(self.by_output.min())


def rounded(cosine: float) -> float:
    """Drops the digits that float32's own rounding decides, so that a float model's similarity is 1."""
    return round(float(cosine), _DIGITS)


def _cosines(sums: Array) -> Array:
    """Two vectors of zeros are alike, and a vector of zeros is unlike any other."""
    dot, ours, theirs = np.moveaxis(sums, -1, 0)
    lengths = np.sqrt(ours) * np.sqrt(theirs)
    cosines: Array = np.divide(dot, lengths, out=(ours == theirs).astype(float), where=lengths > 0)
    return np.minimum(cosines, 1)


def _sums(got: Array | None, want: Array) -> tuple[float, float, float]:
    """Integers name classes or places, so their cosine is that of one-hot vectors: the share that are equal.

    Infinities, NaN and the huge values of masks would drown the rest. They are left out where the results agree, and
    anywhere else they make the results unlike, as different shapes do."""
    if not holds_floats(want):
        is_alike = got is not None and got.shape == want.shape
        size = want.size if is_alike else max(want.size, 1)
        return float(np.sum(got == want)) if is_alike else 0, size, size
    most = min(float(resolution_of(want).max) / 2, 1e100)
    theirs = want.astype(np.float64).ravel()
    is_ordinary = np.abs(theirs) < most
    length = float(np.square(theirs[is_ordinary]).sum())
    if got is not None and got.shape == want.shape:
        ours = got.astype(np.float64).ravel()
        is_masked_alike = np.allclose(ours[~is_ordinary], theirs[~is_ordinary], rtol=0.1, equal_nan=True)
        if is_masked_alike and np.isfinite(ours := ours[is_ordinary]).all():
            return float((ours * theirs[is_ordinary]).sum()), float(np.square(ours).sum()), length
    return 0, length or 1, length or 1
