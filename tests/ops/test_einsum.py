import numpy as np
import pytest

from compiler.errors import InvalidModel
from compiler.ir.loops import LoopFunction
from tests.support.expecting import Cases, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.running import assert_right, imported

EQUATIONS = {
    "ij,jk": [(3, 4), (4, 5)],
    "bA, Ac -> cb": [(3, 4), (4, 5)],
    "aB": [(2, 3)],
    "ii": [(4, 4)],
    "...ii->...i": [(2, 3, 3)],
    "i...j,...j": [(2, 5, 1, 3), (4, 3)],
    "bhqd,bhkd->bhqk": [(2, 3, 7, 8), (2, 1, 5, 8)],
    "ijx,jky->ki": [(2, 3, 4), (3, 5, 6)],
    "i,j,k->kij": [(2,), (3,), (4,)],
    "ab,bc,cd,da->": [(2, 3), (3, 4), (4, 5), (5, 2)],
    "bi,bj,bij->b": [(3, 2), (3, 4), (3, 2, 4)],
    ",i->i": [(), (3,)],
    "ik,kj->ij": [(2, 0), (0, 3)],
}


def test_equations_mean_what_they_do_in_numpy():
    cases = Cases()
    for equation, shapes in EQUATIONS.items():
        operands = [normal(*shape) for shape in shapes]
        cases.expect(np.einsum(equation, *operands), "Einsum", *([x] for x in operands), equation=equation)
    large = np.array([2**31 + 1, 3])
    cases.expect(large @ large, "Einsum", [large], large, equation="i,i")
    cases.check()


def test_ranged_sizes():
    graph = Graph()
    x = graph.input(normal(2, 5, 8), ["B", "N", 8])
    graph.node("Einsum", x, x, equation="bqd,bkd->bqk")
    graph.node("Einsum", x, normal(8, 6), x, equation="...nd,de,...nf->...ef")
    dims = {"B": {"min": 1, "max": 3}, "N": {"min": 1, "max": 20}}
    assert_right(graph.model(), graph.feeds, {x: normal(1, 1, 8)}, {x: normal(3, 20, 8)}, dims=dims)


def test_a_chain_that_ends_in_a_vector_never_multiplies_two_matrices():
    graph = Graph()
    graph.node("Einsum", *map(graph.input, [normal(50, 50), normal(50, 50), normal(50)]), equation="ij,jk,k->i")
    steps = imported(graph.model()).main.expand().steps
    assert [step.compute.steps for step in steps if isinstance(step, LoopFunction)] == [2500, 2500]


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "1 terms for 2 operands"),
        ("ijk,jk", r"'ijk' does not fit an operand of shape \[2, 3\]"),
        ("i..j,jk", "letters and at most one"),
        ("ij,jk->ii", "repeats a letter"),
        ("ij,jk->z", "has a letter that 'ij,jk' lacks"),
        ("ii,jk", "diagonal 'i' must be equal, but are 2 and 3"),
        ("ij,ik", "do not broadcast"),
    ],
)
def test_a_bad_equation_is_explained(equation, message):
    assert_refused(InvalidModel, message, "Einsum", [normal(2, 3)], [normal(3, 4)], equation=equation)
