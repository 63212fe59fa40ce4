import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.ir import sizes
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Axis, Dim

N, PAST = Dim("n", 1, 9, 4), Dim("past", 0, 6, 3)
I, J = Axis("i", N), Axis("j", 4)  # noqa: E741

ARITHMETIC = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (sizes.least, min),
    "max": (sizes.greatest, max),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
}
DIVISORS = st.sampled_from([1, 2, 3, 4, 8, 12, N, ("*", N, 4), ("+", N, PAST)])
FORMULAS = st.recursive(
    st.sampled_from([N, PAST, I, J]) | st.integers(-8, 16),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, DIVISORS)
    ),
    max_leaves=8,
)
POINTS = [{N: n, PAST: p, I: i, J: j} for n in (1, 2, 5, 9) for p in (0, 6) for i in {0, n // 2, n - 1} for j in (0, 3)]


def built(formula, point=None):
    """As a size, or by Python's own arithmetic at a point."""
    if not isinstance(formula, tuple):
        return (point or {}).get(formula, formula)
    op, left, right = formula
    return ARITHMETIC[op][bool(point)](built(left, point), built(right, point))


@settings(max_examples=1000)
@given(FORMULAS)
def test_simplifying_keeps_the_value_and_what_is_proved_holds(formula):
    size = built(formula)
    low, high = sizes.bounds(size)
    for point in POINTS:
        want = built(formula, point)
        assert sizes.value_at(size, point) == sizes.value_at(sizes.recombine(size), point) == want
        assert low <= want <= high
        assert want >= 0 or not sizes.never_negative(size)


def test_equal_polynomials_are_one_object_and_constants_are_numbers():
    assert N * (PAST + 2) is 2 * N + PAST * N
    assert type(N + 3 - N) is int


@pytest.mark.parametrize(
    ("size", "simplest"),
    [((4 * I + J) // 4, I), ((4 * I + J) % 4, J), ((N * J + I) // N, J), (sizes.least(I, N), I), (N * 6 // (2 * N), 3)],
)
def test_bounds_make_divisions_disappear(size, simplest):
    assert size == simplest


def test_a_size_and_its_quotient_move_together():
    side = Dim("side", 16, 512, 64)
    assert sizes.bounds(side - 2 * (side // 2)) == (0, 1)
    assert sizes.bounds(side - side // 2) == (8, 256)
    assert sizes.least(side, 4 * (side // 4)) is 4 * (side // 4)


def test_an_offset_survives_being_split_and_joined():
    shape = (3, N, 4)
    offset = Axis("offset", sizes.product(shape))
    assert flatten(unflatten(offset, shape), shape) is offset


def test_a_stride_exists_only_where_the_size_is_linear():
    assert [sizes.stride(size, J) for size in (N * J + I, I, J // 2, J * J)] == [N, 0, None, None]
