"""Models whose operators have very many operands."""

from tests.support.graphs import Graph, normal

LENGTH = {"dims": {"length": {"min": 0, "max": 50}}}


def inputs(graph, shapes):
    """A size with a name is fed 21."""
    return [
        graph.input(normal(*(21 if size == "length" else size for size in shape), seed=n), shape)
        for n, shape in enumerate(shapes)
    ]


def wide_operators():
    """Returns a model of wide Concats and wide arithmetic, and its feeds at three lengths."""
    graph = Graph()
    ragged = inputs(graph, [[5, n % 7] for n in range(20)] + [[5, "length"], [5, 1]] * 7)
    graph.node("Concat", *ragged, axis=1)
    graph.node("Relu", graph.node("Concat", *ragged[::-1], axis=1, keep=False))
    column = ragged[1]
    graph.node("Concat", *[column, ragged[8]] * 16, column, axis=1)  # Its last part is one element wide.
    graph.node("Concat", *[ragged[3], ragged[10], normal(5, 3)] * 91, axis=0)  # This is a tree of three levels.
    image = graph.input(normal(1, 4, 3, 3))
    branches = [graph.node("Conv", image, normal(2, 4, 1, 1, seed=n), keep=False) for n in range(32)]
    graph.node("Concat", *branches, axis=1)
    terms = inputs(graph, [[5, 1], [3], [5, 3]] * 20)
    graph.node("Mean", *terms)
    graph.node("Max", *terms[::-1][:40])

    shorter = [{name: x[..., :n] if x.shape[-1] == 21 else x for name, x in graph.feeds.items()} for n in (0, 3)]
    return graph.model(), [graph.feeds, *shorter]
