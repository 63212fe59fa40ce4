"""What the corpus holds for each file, and how a library's results on it are compared with onnxruntime's."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

Feeds = dict[str, np.ndarray]


class Measure(StrEnum):
    """How far one float output is from another. Labels and other integers must always be equal."""

    PEAK = "peak"
    """The largest difference, as a share of the largest value."""
    NORM = "norm"
    """The norm of the difference, as a share of the output's norm. This suits a model that quantises its activations.
    Once rounding has moved one of them by a step, two runs differ by as much as the quantisation's own error."""
    LOUDNESS = "loudness"
    """The difference between two sounds' log energies in each frame and band, as a share of how much those vary. This
    suits a vocoder that accumulates a phase, whose waveform changes wholly when an input changes in its last place."""
    KERNELS = "kernels"
    """None: the model is compiled again with the cases as samples, which checks each kernel on them. This suits a model
    in which rounding decides the output's length. With noise of that size, quantised Kokoro gives 77 to 89 frames."""

    @property
    def limit(self) -> float:
        """When only its rounding changes, onnxruntime itself moves by up to 0.0002, 0.1 and 0.28 on this corpus.

        The last is Kokoro with its STFT in float64. The model takes the phase of bins whose imaginary part is 0 but for
        rounding, so the sign of onnxruntime's own error chooses between pi and -pi."""
        return {Measure.PEAK: 0.001, Measure.NORM: 0.2, Measure.LOUDNESS: 0.35}[self]

    def distance(self, got: np.ndarray, want: np.ndarray) -> float:
        if np.array_equal(got, want):
            return 0
        got, want = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
        if self == Measure.LOUDNESS:
            got, want = (np.log(band_energies(sound, 20) + 1e-6).ravel() for sound in (got, want))
            got, want = got - want.mean(), want - want.mean()
        order = np.inf if self == Measure.PEAK else 2
        return float(np.linalg.norm(got - want, order) / np.linalg.norm(want, order))


class Entry(NamedTuple):
    """A model, as a path or as the bytes that an exporter wrote, and realistic inputs for it at several sizes."""

    model: Path | bytes
    cases: Sequence[Feeds]
    measure: Measure = Measure.PEAK


def band_energies(sound: np.ndarray, bands: int) -> np.ndarray:
    """Returns a mel spectrogram of sound at 16 kHz, with a row for each band and a column for every 160 samples."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, 400)[::160]
    power = np.abs(np.fft.rfft(frames * np.hanning(400))) ** 2
    mels = np.log1p(np.linspace(0, 8000, power.shape[1]) / 700)
    filters = np.maximum(1 - np.abs(mels / mels[-1] * (bands + 1) - np.arange(1, bands + 1)[:, None]), 0)
    return filters @ power.T
