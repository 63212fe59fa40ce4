"""The rule of comparison, which verification applies in Python and the self-test in C."""

import numpy as np
import pytest

from compiler.bundle.build import build_bundle
from compiler.ir.dtypes import DType
from compiler.ir.types import Port, Signature, TensorType
from compiler.link.linked import Linked
from compiler.verify.cases.case import Case
from compiler.verify.compare import Expected, Limits, compare, match, scale_of
from compiler.verify.selftest import Recording, Trial
from tests.bundle import toy
from tests.bundle.programs import run
from tests.support.graphs import normal

NAN, INF = np.nan, np.inf
LIMITS = Limits(rtol=0.1, atol=0.01)

IDENTITY = """
#include <string.h>
#include "kiln_program.h"
static void run(kiln_frame *frame) { memcpy(frame->outputs[0], frame->inputs[0], 2 * BYTES); }
static void shapes(const kiln_size *sizes, int learnt, int64_t *dimensions) { dimensions[0] = dimensions[1] = 2; }
const kiln_program kiln_compiled_program = {
    1, 1, .ports = (const kiln_port[]){{"x", CODE, 1}, {"y", CODE, 1}}, .shapes = shapes, .run = run};
"""

FLOAT_PAIRS = [
    ([110.5, 0], [100, 0], True),
    ([111.5, 0], [100, 0], False),
    ([100, 0.9], [100, 0], True),
    ([100, -1.1], [100, 0], False),
    ([0, 2e-7], [0, 0], False),
    ([NAN, -INF], [NAN, -INF], True),
    ([NAN, 1], [1, 1], False),
    ([1, 1], [NAN, 1], False),
    ([INF, 1], [-INF, 1], False),
    ([60000, 1], [INF, 1], False),
    ([INF, 2], [INF, 1], False),
]
PAIRS = {
    DType.FLOAT16: FLOAT_PAIRS,
    DType.FLOAT32: FLOAT_PAIRS,
    DType.FLOAT64: FLOAT_PAIRS,
    DType.INT64: [([2**62, -1], [2**62, -1], True), ([2**62 + 1, 0], [2**62, 0], False)],
    DType.UINT8: [([255, 0], [254, 1], True), ([255, 0], [0, 0], False), ([7, 0], [9, 0], False)],
    DType.BOOL: [([True, False], [True, False], True), ([True, True], [True, False], False)],
}


@pytest.mark.parametrize("dtype", PAIRS)
def test_python_and_c_apply_the_same_rule(tmp_path, dtype):
    pair = TensorType(dtype, (2,))
    signature = Signature((Port("x", pair),), (Port("y", pair),), ())
    sources = {"identity.c": f"enum {{ CODE = {dtype.code}, BYTES = {dtype.bytes} }};{IDENTITY}"}
    build_bundle(Linked(signature, sources, [], arena_bytes=0, scratch_bytes=0), toy.spec(), "0" * 64, tmp_path)
    for got, want, passes in PAIRS[dtype]:
        got, want = np.array(got, dtype.numpy), np.array(want, dtype.numpy)
        expected = Expected.within(want, LIMITS, spread=1 if dtype == DType.UINT8 else 0)
        assert (match(got, expected).fault is None) == passes, (got, want)
        recording = Recording(signature, toy.spec())
        recording.add(Trial(Case("pair", {}, {"x": got}), {"y": expected}))
        recording.write(tmp_path)
        assert ("passed" if passes else "FAILED") in run(tmp_path / "selftest", status=0 if passes else 1)


def test_types_and_shapes_must_be_equal():
    want = np.zeros((2, 1), np.float32)
    assert compare(want.T, want, LIMITS).fault == "is float32[1, 2], and should be float32[2, 1]"
    assert compare(want.astype(float), want, LIMITS).fault == "is float64[2, 1], and should be float32[2, 1]"


def test_the_first_fault_and_the_largest_error_are_found_in_a_large_array():
    want = np.ones((1000, 1000), np.float32)
    got = want.copy()
    got[600, 7], got[999, 999] = 3, 9
    comparison = compare(got, want, LIMITS)
    assert comparison.fault == "has 2 wrong values among 1000000: at [600, 7] it is 3.0, and should be 1.0"
    assert (comparison.error, comparison.peak) == (8, 1)


@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("kept", [4, 500, 990])
def test_a_mask_excuses_no_error_in_the_other_values(mask, kept):
    logits = normal(1000) * 3
    masked = logits + np.where(np.arange(1000) < kept, 0, mask).astype(np.float32)
    assert np.abs(logits[:kept]).max() <= scale_of(masked) <= 2 * np.abs(logits[:kept]).max()
    assert compare(np.where(np.arange(1000) < kept, 0, masked), masked, Limits(1e-3, 1e-4)).fault


def test_the_scale_of_ordinary_values_is_their_largest():
    for values in (normal(5000), np.maximum(normal(5000), 0), np.float32([0.5, 2, np.nan, -np.inf])):
        assert scale_of(values) == np.abs(values[np.isfinite(values)]).max()
    assert scale_of(np.zeros(3)) == scale_of(np.zeros(0)) == 0


def test_a_few_dead_features_do_not_set_the_scale():
    """MiniLM has features that are always near 1e-33, and others near 1e-8."""
    values = normal(9, 384)
    values[:, :2] *= np.float32([1e-33, 1e-8])
    assert scale_of(values) == np.abs(values).max()
