import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right, imported


def joined(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def parted(z, dtype=np.float32):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(dtype)


@pytest.mark.parametrize("length", [12, 131, 400], ids=["short", "prime", "split"])
def test_transforms_agree_with_numpy(length):
    cases = Cases()
    real, full = normal(2, length, 1), normal(length, 3, 2, dtype=np.float64)
    half, odd = normal(2, length // 2 + 1, 2), length | 1
    cases.expect(parted(np.fft.rfft(joined(real))), "DFT", [real], onesided=1)
    cases.expect(parted(np.fft.ifft(joined(full), axis=0), np.float64), "DFT", [full], None, np.array(0), inverse=1)
    cases.expect(parted(np.fft.irfft(joined(half), odd)), "DFT", [half], np.array(odd), inverse=1, onesided=1)
    cases.check()


def test_lengths_windows_and_parts():
    cases, x, window = Cases(), normal(2, 21, 2), normal(8)
    for length in (1, 5, 30):
        cases.expect(parted(np.fft.fft(joined(x), length)), "DFT", [x], np.array(length), np.array(-2))
    cases.expect(parted(np.fft.irfft(joined(x))), "DFT", [x], inverse=1, onesided=1)
    frames = np.lib.stride_tricks.sliding_window_view(joined(x), 8, axis=1)[:, ::3]
    cases.expect(parted(np.fft.fft(frames * window)), "STFT", [x], np.array(3), [window], onesided=0)
    for real in (x[..., :1], x[..., 0]):
        cases.expect(parted(np.fft.rfft(frames.real)), "STFT", [real], np.array(3), None, np.array(8))
    cases.check()


def test_a_mel_spectrogram_of_a_ranged_signal():
    graph = Graph()
    x = graph.input(normal(1, 57, 1), [1, "T", 1])
    graph.node("DFT", x, onesided=1)
    spectrum = graph.node("STFT", x, np.array(7), normal(32), np.array(32))
    power = graph.node("ReduceSumSquare", spectrum, np.array([-1]), keepdims=0)
    filters = graph.node("MelWeightMatrix", *np.array([6, 32, 16000]), *np.float32([20, 7600]))
    graph.node("MatMul", power, filters)
    others = [{x: normal(1, duration, 1)} for duration in (32, 100)]
    assert_right(graph.model(), graph.feeds, *others, dims={"T": {"min": 32, "max": 100}})


def test_a_long_transform_is_far_from_quadratic():
    graph, length = Graph(), 1 << 16
    graph.node("DFT", graph.input(normal(1, length, 2)))
    assert sum(stage.compute.steps for stage in imported(graph.model()).main.expand().steps) < 400 * length


def test_bad_signals_are_explained():
    assert_refused(InvalidModel, r"time, 1 or 2\], but this one has \[1, 4, 3\]", "DFT", [normal(1, 4, 3)])
    assert_refused(InvalidModel, "real and imaginary parts", "DFT", [normal(1, 4, 2)], None, np.array(-1))
    assert_refused(InvalidModel, "8 samples does not fit", "STFT", [normal(1, 4, 1)], np.array(1), normal(8))
    assert_refused(InvalidModel, "step must be positive, but is 0", "STFT", [normal(1, 4, 1)], np.array(0), normal(2))
