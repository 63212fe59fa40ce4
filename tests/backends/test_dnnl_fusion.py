"""Patterns, post-ops, and which buffer a residual is added in."""

import numpy as np
import pytest

from compiler.backends.dnnl.primitive import Eltwise, Primitive
from tests.backends.onednn import assert_right_on_dnnl
from tests.support.graphs import Graph, normal

IMAGE, ROWS = (2, 16, 5, 6), (2, 7, 16)


class Network(Graph):
    """Only `result` gives an output."""

    def step(self, op, *operands, **attributes):
        return self.node(op, *operands, keep=False, **attributes)

    def conv(self, x, *bias, group=1):
        weights = normal(16, 16 // group, 3, 3, seed=len(self.model().graph.node)) / np.float32(12)
        return self.step("Conv", x, weights, *bias, pads=[1] * 4, group=group)

    def matmul(self, x):
        return self.step("MatMul", x, normal(16, 16, seed=len(self.model().graph.node)) / np.float32(4))


@pytest.fixture
def post_ops(recording, monkeypatch):
    """It names the post-ops of the primitive that computes a node, which must be a part of a pattern."""
    primitives, routine = {}, Primitive.routine

    def remembered(primitive, *arguments):
        made = routine(primitive, *arguments)
        primitives[made.code.strip()] = primitive
        return made

    def of(placement, node):
        (report,) = (each for each in placement.nodes if each.name == node)
        assert report.pattern
        (launch,) = recording.launches[node]
        ops = primitives[launch.kernel.body].post_ops
        return ", ".join(op.name if isinstance(op, Eltwise) else "add" if op.addend else "sum" for op in ops)

    monkeypatch.setattr(Primitive, "routine", remembered)
    return of


def test_bias_residual_and_activation_become_post_ops(post_ops):
    net, wanted = Network(), {}
    image, rows = net.input(normal(*IMAGE)), net.input(normal(*ROWS))
    for head, x, bias in [(net.conv, image, normal(16, 1, 1)), (net.matmul, rows, normal(16))]:
        wanted[net.node("Add", bias, head(x))] = ""
        wanted[net.node("Add", head(x), np.float32(2))] = "add"
        wanted[net.node("Mish", net.step("Add", head(x), bias))] = "mish"
        wanted[net.node("Add", net.step("Add", head(x), bias), net.input(net.feeds[x] * 2))] = (
            "sum" if head == net.conv else "add"
        )
        wanted[net.node("Clip", head(x), np.float32(0), np.float32(1))] = ""
        y = net.step("Add", head(x), bias)
        wanted[net.node("Mul", net.step("Sigmoid", y), y)] = "swish"
    wanted[net.node("Relu", net.step("Add", net.conv(image, normal(16)), normal(16, 1, 1)))] = "add"
    wanted[net.node("Add", net.conv(image, net.input(normal(16))), net.input(normal(*IMAGE)))] = "add"
    wanted[net.node("Add", net.conv(image, group=16), normal(*IMAGE))] = "add"
    wanted[net.node("Tanh", net.step("Gemm", net.input(normal(3, 4)), normal(4, 5), normal(5), alpha=2.0))] = (
        "linear, add, tanh"
    )
    wanted[net.node("Mul", rows, net.step("Sigmoid", rows))] = ""
    placement = assert_right_on_dnnl(net)
    assert {node: post_ops(placement, node) for node in wanted} == wanted


@pytest.mark.parametrize("kind", ["conv", "matmul"])
def test_a_residual_is_overwritten_only_if_nothing_else_needs_it(kind, post_ops):
    net, wanted = Network(), {}
    head, x = getattr(net, kind), net.input(normal(*{"conv": IMAGE, "matmul": ROWS}[kind]))

    def block(operand, residual, post_op):
        wanted[y := net.step("Add", head(operand), residual)] = post_op
        return head(y)

    dead = head(x)
    net.node("Abs", block(head(dead), dead, "sum"))
    net.node("Abs", block(x, head(head(x)), "sum"))
    operand = head(x)
    net.node("Abs", block(operand, operand, "add"))
    read_later = net.step("Abs", head(x))
    net.node("Mul", block(x, read_later, "add"), read_later)
    returned = net.node("Abs", head(x))
    net.node("Abs", block(x, returned, "sum" if kind == "conv" else "add"))  # An image's output is a copy.
    placement = assert_right_on_dnnl(net)
    assert {node: post_ops(placement, node) for node in wanted} == wanted


def test_what_cannot_be_fused_is_still_taken():
    net = Network()
    x = net.input(normal(*IMAGE))
    apart = [
        net.node("Add", net.conv(x, group=4), x),
        net.node("Add", net.conv(x), normal(5, 6)),
        net.node("Relu", net.node("Conv", x, normal(4, 16, 1, 1))),
    ]
    y = net.conv(x)
    apart.append(net.node("Mul", y, net.step("Sigmoid", net.step("Add", y, normal(16, 1, 1)))))
    placement = assert_right_on_dnnl(net)
    assert [node.pattern for node in placement.nodes if node.name in apart] == [None] * len(apart)
