"""Op patterns, target keys and target attrs each decide something."""

from dataclasses import replace

import numpy as np
import pytest

from compiler.ir.dtypes import DType
from compiler.ir.tensor import compute, reduce, trace
from compiler.ir.types import TensorType
from compiler.lower.op_patterns import OpPattern
from compiler.lower.passes import fuse
from compiler.schedule.choice import candidates, choose
from compiler.schedule.intrinsics import get
from compiler.schedule.intrinsics.registry import REGISTRY
from compiler.target import PRESETS, GpuTarget, Target, resolve_device
from tests.support.graphs import parse
from tests.support.lowering import ops_of, stages

TWO_READERS = "(float[8, 1] a, float[1, 8] b) => (float[] y, float[] z) { p = Add(a, b)  y = Sin(p)  z = Cos(p) }"
TWO_LOADS = "(float[8, 8] a) => (float[] y) { p = Neg(a)  t = Transpose(p)  y = Mul(p, t) }"
ONE_LOAD = "(float[8, 8] a) => (float[] y) { p = Neg(a)  t = Transpose(p)  y = Sin(t) }"
SUMMED = "(float[8, 8] a) => (float[] y) { p = Neg(a)  y = ReduceSum(p, last) }"


@pytest.mark.parametrize(
    ("text", "op", "own", "other"),
    [
        (TWO_READERS, "Add", OpPattern.BROADCAST, OpPattern.ELEMENTWISE),
        (TWO_LOADS, "Neg", OpPattern.ELEMENTWISE, OpPattern.INJECTIVE),
        (ONE_LOAD, "Neg", OpPattern.INJECTIVE, OpPattern.OPAQUE),
        (SUMMED, "ReduceSum", OpPattern.REDUCTION, OpPattern.OUT_FUSABLE),
    ],
)
def test_a_pattern_decides_whether_a_result_is_stored(text, op, own, other):
    def stored(pattern):
        def preset(segment):
            marked = [x.with_attr("op_pattern", pattern) if ops_of(x) == [op] else x for x in segment.stages]
            return fuse(segment.of(marked))

        return [stage.outputs[0].name for stage in stages(parse(text, last=np.array([1])), preset)]

    assert "p" not in stored(own) and "p" in stored(other)


def product(m, k, n):
    def define(a, b):
        return compute([m, n], lambda i: reduce("add", [k], lambda at: a[i[0], at[0]] * b[at[0], i[1]]))

    return trace(define, [TensorType(DType.FLOAT32, shape) for shape in ((m, k), (k, n))]).steps[0]


def reverse_keys(monkeypatch, kind):
    keys = kind.keys
    monkeypatch.setattr(kind, "keys", property(lambda target: keys.fget(target)[::-1]))


def test_the_order_of_keys_picks_the_schedule(monkeypatch):
    def tile():
        return choose(candidates(product(256, 256, 256), resolve_device({"kind": "cuda", "arch": "sm_80"}), "tf32"))

    assert tile().tiling.tile.intrinsic.startswith("sm_80.")
    reverse_keys(monkeypatch, GpuTarget)
    assert tile().tiling.tile.intrinsic.startswith("gpu.")


def test_the_order_of_keys_picks_among_equally_fast_intrinsics(monkeypatch):
    def intrinsic():
        return choose(candidates(product(6, 64, 16), PRESETS["x86-64-v3"])).tile.intrinsics[-1]

    monkeypatch.setitem(REGISTRY, "twin", replace(get("avx2.f32.6x16"), key="x86"))
    assert intrinsic() == "avx2.f32.6x16"
    reverse_keys(monkeypatch, Target)
    assert intrinsic() == "twin"


def test_an_operand_that_fits_the_first_level_cache_is_not_packed():
    def is_staged(l1_bytes):
        target = PRESETS["x86-64-v3"]
        target = replace(target, attrs=target.attrs.model_copy(update={"l1_bytes": l1_bytes}))
        return choose(candidates(product(96, 64, 96), target)).blocks.is_staged

    assert is_staged(32 << 10) and not is_staged(64 << 10)


def test_a_device_with_fewer_multiprocessors_gets_larger_blocks():
    def block(multiprocessors):
        target = resolve_device({"kind": "opencl", "multiprocessors": multiprocessors})
        tiling = choose(candidates(product(256, 256, 256), target)).tiling
        return tiling.rows * tiling.columns

    assert block(2) > block(108)
