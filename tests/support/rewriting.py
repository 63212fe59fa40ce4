"""Before-and-expected checks of the graph's simplification."""

from compiler.driver import load
from tests.support.graphs import normal
from tests.support.running import TIGHT, assert_same, interpret, oracle, saved, spec_of


def simplified(model, **spec):
    with saved(model) as path:
        return load(path, spec_of(**spec))


def calls_of(module):
    """Each call, as in `y = Add(x, w)`."""

    def names(values):
        return ", ".join(value.name for value in values)

    return [f"{names(call.results[:1])} = {call.op}({names(call.given)})" for call in module.main.calls]


def fates_of(module):
    """By the name of each node's first output. A node that a call answers for is placed."""
    placed = {origin for call in module.main.calls for origin in call.origins}
    return {node.outputs[0]: "placed" if node in placed else module.fates[node].kind for node in module.nodes}


def assert_becomes(model, *expected, limits=TIGHT, **spec):
    """The model becomes these calls, and still gives the oracle's outputs. Returns the module."""
    module = simplified(model, **spec)
    assert calls_of(module) == list(expected)
    _assert_unchanged_in_value(model, module, limits)
    return module


def assert_stays(model, limits=TIGHT, **spec):
    """Each node is still a call of its own, and the model gives the oracle's outputs."""
    module = simplified(model, **spec)
    assert [call.op for call in module.main.calls] == [node.op_type for node in model.graph.node]
    _assert_unchanged_in_value(model, module, limits)


def _assert_unchanged_in_value(model, module, limits):
    feeds = {
        port.name: normal(*port.type.max_shape, dtype=port.type.dtype.numpy, seed=n)
        for n, port in enumerate(module.signature.inputs)
    }
    assert_same(interpret(module, feeds), oracle(model, feeds), limits)
