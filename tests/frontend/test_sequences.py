"""Sequences and optional values, which exist only at compile time."""

import numpy as np
import pytest

from compiler.errors import InvalidModel, UnsupportedOps
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, assert_same, imported, interpret, oracle

RANGE = {"N": {"min": 1, "max": 7}}


def test_a_sequence_of_fixed_length_leaves_no_trace():
    model = parse(
        """(float[2] a, float[3] b, float[1] c) => (float[] joined, float[] picked, int64 length) {
            none = SequenceEmpty()
            one = SequenceInsert(none, a)
            two = SequenceInsert(one, b, zero)
            three = SequenceInsert(two, c, minus)
            held = Optional(three)
            same = OptionalGetElement(held)
            fewer = SequenceErase(same, zero)
            joined = ConcatFromSequence<axis=0>(fewer)
            picked = SequenceAt(three, minus)
            length = SequenceLength(three) }""",
        zero=0,
        minus=-1,
    )
    module, feeds = imported(model), {"a": normal(2), "b": normal(3), "c": normal(1)}
    assert [call.op for call in module.main.calls] == ["ConcatFromSequence", "Identity", "Identity"]
    assert_same(interpret(module, feeds), oracle(model, feeds))


def test_sequences_whose_length_or_position_only_a_run_knows():
    model = parse(
        """(float[N,4] x, int64 at) => (float[] stacked, float[] row, int64 count, float[] tail, float[] column,
                                        float[] mapped, float[] prefixes) {
            rows = SplitToSequence<keepdims=0>(x)
            stacked = ConcatFromSequence<axis=-1, new_axis=1>(rows)
            row = SequenceAt(rows, at)
            chunks = SplitToSequence(x, three)
            count = SequenceLength(chunks)
            tail = SequenceAt(chunks, minus)
            columns = SplitToSequence<axis=1>(x)
            column = SequenceAt(columns, at)
            scaled = SequenceMap<body = f (float[] p, float[] q) => (float[] r) { r = Mul(p, q) }>(columns, row)
            mapped = ConcatFromSequence<axis=0>(scaled)
            none = SequenceEmpty()
            n = SequenceLength(rows)
            list = Loop(n, "", none) <body = g (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
                d = Identity(c)
                end = Add(i, one)
                prefix = Slice(x, zero, end)
                t = SequenceInsert(s, prefix) }>
            prefixes = ConcatFromSequence<axis=0>(list) }""",
        three=3,
        minus=-1,
        one=[1],
        zero=[0],
    )
    cases = ({"x": normal(n, 4), "at": np.array(at)} for n, at in [(1, 0), (7, -4), (6, 3), (2, -1)])
    assert_right(model, *cases, dims=RANGE)


def test_a_sequence_comes_out_of_a_branch():
    model = parse("""(bool c, float[2] a, float[3] b) => (float[] y) {
        s = If(c) <then_branch = f () => (seq(float[]) p) { p = SequenceConstruct(a, b) },
                   else_branch = g () => (seq(float[]) q) { q = SequenceConstruct(b, b) }>
        y = ConcatFromSequence<axis=0>(s) }""")
    for c in (True, False):
        feeds = {"c": np.array(c), "a": normal(2), "b": normal(3)}
        assert_same(interpret(imported(model), feeds), oracle(model, feeds))


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("s = SequenceConstruct(a) y = SequenceAt(s, two)", InvalidModel, "1 tensors has no position 2"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis=0>(s)", InvalidModel, "at least one tensor"),
        ("y = SequenceAt(a, two)", InvalidModel, "must be a sequence"),
        ("o = Optional() y = OptionalGetElement(o)", InvalidModel, "holds no value"),
        ("s = SequenceConstruct(a, x) y = SequenceAt(s, at)", UnsupportedOps, "one type and shape"),
        ("s = SequenceConstruct(a) t = SequenceErase(s, at) y = SequenceLength(t)", UnsupportedOps, "be a constant"),
        ("s = SplitToSequence(x) t = SequenceErase(s) y = SequenceLength(t)", UnsupportedOps, "open length"),
        ("s = SequenceConstruct(a) y = Relu(s)", UnsupportedOps, "only a tensor is taken"),
    ],
)
def test_what_a_sequence_cannot_do(nodes, error, message):
    with pytest.raises(error, match=message):
        imported(parse(f"(float[2] a, float[N] x, int64 at) => (float[] y) {{ {nodes} }}", two=2), dims=RANGE)
