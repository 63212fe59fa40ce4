"""Small models that can be made at any number of nodes or operands, for `scale.py`. A size with a name is open."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from tests.support.graphs import Graph, normal

_END = np.iinfo(np.int64).max


class Case(NamedTuple):
    """A model and inputs for it."""

    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]


def of_inputs(op: str, shape: Callable[[int], Sequence[int | str]], count: int, **attributes: int) -> Case:
    """One node reads all the inputs. `shape` gives each one's shape from its number, and a varying size is fed 40."""
    graph = Graph()
    inputs = [
        graph.input(normal(*(40 if isinstance(size, str) else size for size in shape(n)), seed=n), shape(n))
        for n in range(count)
    ]
    graph.node(op, *inputs, **attributes)
    return Case(graph.model(), graph.feeds)


def of_products(op: str, count: int, **attributes: int) -> Case:
    graph = Graph()
    x = graph.input(normal(40, 32), ["rows", 32])
    products = [graph.node("MatMul", x, normal(32, 24, seed=n), keep=False) for n in range(count)]
    graph.node(op, *(graph.node("Relu", each, keep=False) for each in products), **attributes)
    return Case(graph.model(), graph.feeds)


def of_convolutions(count: int) -> Case:
    graph = Graph()
    x = graph.input(normal(1, 8, 14, 14))
    branches = [graph.node("Conv", x, normal(8, 8, 3, 3, seed=n), pads=[1] * 4, keep=False) for n in range(count)]
    graph.node("Concat", *(graph.node("Relu", each, keep=False) for each in branches), axis=1)
    return Case(graph.model(), graph.feeds)


def split(axis: int, count: int) -> Case:
    graph = Graph()
    x = graph.input(normal(*(40 * count if each == axis else 40 for each in range(2))))
    graph.node("Split", x, axis=axis, num_outputs=count, outputs=count)
    return Case(graph.model(), graph.feeds)


def _slice(graph: Graph, x: str, start: int, end: int, *, keep: bool = False) -> str:
    return graph.node("Slice", x, np.array([start]), np.array([end]), keep=keep)


def rolls(count: int, *, adds: bool) -> Case:
    graph = Graph()
    x = graph.input(normal(400), ["length"])
    for _ in range(count):
        rolled = graph.node("Concat", _slice(graph, x, -3, _END), _slice(graph, x, 0, -3), axis=0, keep=False)
        x = graph.node("Mean", rolled, x, keep=False) if adds else rolled
    graph.node("Neg", x)
    return Case(graph.model(), graph.feeds)


def slices(count: int) -> Case:
    graph = Graph()
    x = graph.input(normal(count + 400), ["length"])
    for number in range(count):
        x = _slice(graph, x, 1, _END, keep=number == count - 1)
    return Case(graph.model(), graph.feeds)


CASES: dict[str, Callable[[int], Case]] = {
    "concat-outer": partial(of_inputs, "Concat", lambda n: [40, 250], axis=0),
    "concat-inner": partial(of_inputs, "Concat", lambda n: [250, 40], axis=1),
    "concat-columns": partial(of_inputs, "Concat", lambda n: [2500, 1], axis=1),
    "concat-unequal": partial(of_inputs, "Concat", lambda n: [250, 1 + n * n % 79], axis=1),
    "concat-outer-varying": partial(of_inputs, "Concat", lambda n: ["length", 250], axis=0),
    "concat-inner-varying": partial(of_inputs, "Concat", lambda n: [250, "length"], axis=1),
    "concat-own-lengths": partial(of_inputs, "Concat", lambda n: [f"length{n}", 250], axis=0),
    "concat-products": partial(of_products, "Concat", axis=1),
    "concat-convolutions": of_convolutions,
    "sum": partial(of_inputs, "Sum", lambda n: [40, 250]),
    "sum-products": partial(of_products, "Sum"),
    "split-outer": partial(split, 0),
    "split-inner": partial(split, 1),
    "rolls": partial(rolls, adds=False),
    "rolls-and-means": partial(rolls, adds=True),
    "slices": slices,
}
