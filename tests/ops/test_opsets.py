"""Operators whose meaning changed between opsets, or whose attributes became inputs."""

import numpy as np

from tests.support.expecting import Cases, ints
from tests.support.graphs import normal

X = normal(2, 3, 4)


def hardmax(x):
    return (x == x.max(-1, keepdims=True)).astype(x.dtype)


def test_opset_9_has_attributes_where_later_ones_have_inputs():
    cases = Cases(opset=9)
    cases.expect(np.clip(X, -0.5, None), "Clip", [X], min=-0.5)
    cases.expect(X[:, 1:, :-1], "Slice", [X], starts=[1, 0], ends=[2**63 - 1, -1], axes=[1, 2])
    cases.expect(np.float32([1.5, 7, 8]), "Pad", [np.float32([7, 8])], pads=[1, 0], value=1.5)
    cases.expect((X[:, :1], X[:, 1:]), "Split", [X], axis=1, split=[1, 2])
    cases.expect(X[None], "Unsqueeze", [X], axes=[0])
    cases.expect(X[0], "Squeeze", [X[:1]], axes=[0])
    cases.expect(X.sum((0, 2)), "ReduceSum", [X], axes=[0, 2], keepdims=0)
    cases.expect((np.float32([9, 5]), ints(1, 2)), "TopK", [np.float32([1, 9, 5])], k=2)
    cases.expect(ints(1, 7), "Scatter", [ints(1, 2)], [ints(1)], [ints(7)])
    cases.expect((X, np.ones_like(X)), "Dropout", [X], ratio=0.3)
    cases.expect(hardmax(X.reshape(2, 12)).reshape(X.shape), "Hardmax", [X])
    cases.expect(ints(0, 0, 0, 1).reshape(2, 2), "OneHot", [ints(-1, 1)], np.array(2), ints(0, 1))
    cases.check()


def test_opset_17_lies_between_the_changes():
    cases = Cases(opset=17)
    cases.expect(X.sum(1), "ReduceSum", [X], ints(1), keepdims=0)
    cases.expect(X.mean(1), "ReduceMean", [X], axes=[1], keepdims=0)
    cases.expect((X, np.ones(X.shape, bool)), "Dropout", [X], np.float32(0.3), np.array(False))
    cases.expect(hardmax(X), "Hardmax", [X])
    cases.expect(ints(0, 1, 0, 1).reshape(2, 2), "OneHot", [ints(-1, 1)], np.array(2), ints(0, 1))
    spectrum = np.fft.fft(X, axis=1)
    cases.expect(np.stack([spectrum.real, spectrum.imag], -1), "DFT", [X[..., None]])
    cases.check()
