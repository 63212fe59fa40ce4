"""Attributes, the printer and the verifier."""

from dataclasses import replace

import pytest

from compiler.errors import CompilerBug
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Local, below, cast, guard
from compiler.ir.loops import Compute, For, LoopFunction, Store
from compiler.ir.printer import show
from compiler.ir.sizes import Axis
from compiler.ir.tensor import compute, reduce, trace
from compiler.ir.verify import verify
from tests.support.graphs import normal, parse
from tests.support.running import imported

X, Y = Buffer("x", DType.FLOAT32, (4,)), Buffer("y", DType.FLOAT32, (4,))
K = Axis("k", 4)


@pytest.fixture(scope="module")
def module():
    model = parse("(float[n, 3] x) => (float[n, 2] y) { t = MatMul(x, w)  y = Relu(t) }", w=normal(3, 2))
    return imported(model, dims={"n": {"min": 1, "max": 8}})


@pytest.mark.parametrize("pick", [lambda m: m, lambda m: m.main, lambda m: m.main.expand().steps[0]])
def test_modules_and_functions_have_attributes(module, pick):
    plain = pick(module)
    marked = plain.with_attr("level", 2)
    assert (plain.attrs.get("level"), marked.attrs.get("level")) == (None, 2)


def test_a_graph_prints(module):
    assert show(module).splitlines() == [
        "function main(x: float32[n, 3]):",
        "    w: float32[3, 2] = ...",
        "    t: float32[n, 2] = MatMul(x, w)",
        "    y: float32[n, 2] = Relu(t)",
        "    return y",
    ]


def test_a_loop_function_prints(module):
    assert show(module.main.expand().steps[0]).splitlines() == [
        "compute(x: float32[n, 3], w: float32[3, 2]) -> t: float32[n, 2]:",
        "    for all i0 < n, i1 < 2: t[i0, i1] = add_over(k0 < 3: (x[i0, k0] * w[k0, i1]))",
    ]


def test_the_verifier_names_the_pass_that_broke_a_graph(module):
    verify(module.main, after="import")
    with pytest.raises(CompilerBug, match="after the pass 'shuffle': Relu reads 't', which is not defined"):
        verify(replace(module.main, calls=module.main.calls[::-1]), after="shuffle")


@pytest.mark.parametrize(
    ("stmt", "fault"),
    [
        (Store(Y[K], X[K]), "k is used outside its loop"),
        (For(K, (Store(X[K], Y[K]),)), "'x' is written, but is no output"),
        (For(K, (Store(Y[K], cast(X[K], DType.INT32)),)), "is float32, but is given int32"),
        (Store(Y[0], Local("t", DType.FLOAT32, 1)), "t is used where it is not declared"),
        (Compute(Y[0], (), X[0]), "does not cover it"),
        (For(Axis("outer", 2), (For(K, (), parallel=True),)), "parallel loop that is not its whole body"),
    ],
)
def test_the_verifier_finds_broken_loops(stmt, fault):
    with pytest.raises(CompilerBug, match=fault):
        verify(LoopFunction("f", (Y,), (stmt,)), after="test")


def test_a_reduction_cannot_be_guarded_since_schedules_compute_it_first():
    def define(x):
        return compute([8], lambda i: guard(below(i[0], 3), reduce("add", [2], lambda k: x[i[0] + k[0]]), 0))

    with pytest.raises(CompilerBug, match="guards a reduction"):
        verify(trace(define, [X.type]), after="test")
