"""Loops that append to a sequence for a number of trips that only a run knows."""

import numpy as np
import pytest

from compiler.errors import UnsupportedOps
from tests.support.graphs import normal, parse
from tests.support.running import assert_right, compiled, imported

BOUNDED = {"dims": {"n": {"min": 0, "max": 12}}}
with_and_without_spec = pytest.mark.parametrize("spec", [BOUNDED, {}], ids=["bounded", "open"])


def loop(body, start="begun"):
    """The text of a Loop whose body turns the sequence `items` into `longer`."""
    return f"""Loop(count, "", {start}) <body = step (int64 i, bool go, seq(float) items)
        => (bool on, seq(float) longer) {{ on = Identity(go) {body} }}>"""


def append_if(condition, item, items="items"):
    return f"""If({condition}) <then_branch = a () => (seq(float) more) {{ more = SequenceInsert({items}, {item}) }},
                               else_branch = b () => (seq(float) same) {{ same = Identity({items}) }}>"""


@with_and_without_spec
def test_a_loop_appends_to_a_started_list(spec):
    model = parse(
        f"""(float[n] x, float first) => (float[] y) {{
            count = Size(x)
            begun = SequenceConstruct(first)
            all = {loop("item = Gather(x, i) longer = SequenceInsert(items, item)")}
            y = ConcatFromSequence<axis=0, new_axis=1>(all) }}"""
    )
    placement = assert_right(model, *({"x": normal(n), "first": np.array(9, np.float32)} for n in (0, 2, 12)), **spec)
    assert (placement.open_sizes is None) == bool(spec)
    assert placement.outputs[0].shape == ["n + 1"]


@with_and_without_spec
def test_appending_twice_under_ifs_and_after_the_loop(spec):
    body = f"""row = Gather(x, i)
        total = ReduceSum<keepdims=0>(row)
        positive = Greater(total, zero)
        minus = Neg(row)
        some = {append_if("positive", "row")}
        odd = Mod(i, two)
        is_even = Equal(odd, none)
        others = {append_if("is_even", "minus", "some")}
        longer = Identity(others)"""
    two_appends = "p = Gather(x, i) q = Abs(p) half = SequenceInsert(items, p) longer = SequenceInsert(half, q)"
    model = parse(
        f"""(float[n,3] x, float[3] last) => (float[] stacked, float[] joined, int64 length, float[] pairs) {{
            count = Shape<end=1>(x)
            begun = SequenceEmpty()
            chosen = {loop(body)}
            all = SequenceInsert(chosen, last)
            stacked = ConcatFromSequence<axis=1, new_axis=1>(all)
            joined = ConcatFromSequence<axis=0>(all)
            length = SequenceLength(chosen)
            twice = {loop(two_appends, start="all")}
            pairs = ConcatFromSequence<axis=0, new_axis=1>(twice) }}""",
        zero=np.float32(0),
        two=2,
        none=0,
    )
    placement = assert_right(model, *({"x": normal(n, 3), "last": normal(3)} for n in (0, 1, 5, 12)), **spec)
    assert (placement.open_sizes is None) == bool(spec)


@with_and_without_spec
def test_items_that_differ_along_one_axis(spec):
    body = f"""end = Add(i, one)
        prefix = Slice(x, start, end, one)
        total = ReduceSum<keepdims=0>(prefix)
        positive = Greater(total, zero)
        some = {append_if("positive", "prefix")}
        longer = SequenceInsert(some, first)"""
    model = parse(
        f"""(float[2,n] x, float[2,3] first, int64 at) => (float[] y, float[] item, int64 length) {{
            count = Shape<start=1>(x)
            begun = SequenceConstruct(first, x)
            all = {loop(body)}
            y = ConcatFromSequence<axis=-1>(all)
            item = SequenceAt(all, at)
            length = SequenceLength(all) }}""",
        one=[1],
        start=[0],
        zero=np.float32(0),
    )
    runs = [(0, 0), (1, 1), (6, -2), (12, 5)]
    assert_right(
        model, *({"x": normal(2, n) + 0.3, "first": normal(2, 3), "at": np.array(at)} for n, at in runs), **spec
    )


def test_nested_loops_append_to_one_list():
    inner = """Loop(i, "", items) <body = g (int64 j, bool c, seq(float) s) => (bool d, seq(float) t) {
        d = Identity(c) item = Gather(x, j) t = SequenceInsert(s, item) }>"""
    model = parse(
        f"""(float[n] x) => (float[] y) {{
            count = Size(x)
            begun = SequenceEmpty()
            all = {loop(f"longer = {inner}")}
            y = ConcatFromSequence<axis=0, new_axis=1>(all) }}"""
    )
    assert_right(model, *({"x": normal(n)} for n in (2, 30)))


def test_items_whose_sizes_are_written_differently_can_be_stacked_in_a_run_where_they_agree():
    model = parse(
        f"""(float[n,a] x, float[b] first) => (float[] y) {{
            count = Shape<end=1>(x)
            begun = SequenceConstruct(first)
            all = {loop("row = Gather(x, i) longer = SequenceInsert(items, row)")}
            y = ConcatFromSequence<axis=1, new_axis=1>(all) }}"""
    )
    with compiled(model) as library:
        (y,) = library.run(None, {"x": normal(4, 3), "first": normal(3)})
        np.testing.assert_array_equal(y, np.stack([normal(3), *normal(4, 3)], 1))
        with pytest.raises(ValueError, match="differ in their size on axis 0"):
            library.run(None, {"x": normal(1, 3), "first": normal(5)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("item = SequenceAt(items, i) longer = SequenceInsert(items, item)", r"SequenceAt.*can only append"),
        ("longer = SequenceInsert(items, x, zero)", r"SequenceInsert.*can only append"),
        ("longer = SequenceConstruct(x)", r"Loop.*something else than append"),
        ("item = Gather(x, i) longer = SequenceInsert(items, item)", r"Loop.*of one rank"),
    ],
)
def test_what_such_a_loop_cannot_do_with_its_sequence(body, message):
    nodes = f"count = Size(x) begun = SequenceConstruct(x) all = {loop(body)} y = SequenceLength(all)"
    with pytest.raises(UnsupportedOps, match=message):
        imported(parse(f"(float[n] x) => (int64 y) {{ {nodes} }}", zero=0))
