"""Operands for quantised operators."""

import numpy as np

_random = np.random.default_rng


def codes(dtype, *shape, seed=0):
    """Seeded integers from the whole range of the type."""
    limits = np.iinfo(dtype)
    return np.asarray(_random([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True))


def weights(*shape, seed=0):
    """Seven bits only: with more, onnxruntime's sums of uint8 * int8 saturate on processors that lack VNNI."""
    return np.asarray(codes(np.int8, *shape, seed=seed) // 2)


def scales(*shape, seed=0):
    return np.asarray(_random([seed, *shape]).uniform(0.01, 0.1, shape), np.float32)
