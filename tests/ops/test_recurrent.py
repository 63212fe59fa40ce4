import numpy as np
import pytest

from compiler.errors import InvalidModel
from tests.support.expecting import assert_faults, assert_refused
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right, assert_same, imported, interpret, oracle

STEPS, BATCH, WIDTH, HIDDEN = 4, 3, 5, 6
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X = normal(STEPS, BATCH, WIDTH)


def weights(op, count=1, dtype=np.float32):
    """W, R and B."""
    rows = GATES[op] * HIDDEN
    return [normal(count, *shape, dtype=dtype) / 2 for shape in [(rows, WIDTH), (rows, HIDDEN), (2 * rows,)]]


def layer(graph, op, x, lengths=None, *, full=True, dtype=np.float32, **attributes):
    """A `full` layer has a bias, initial states and, for LSTM, peepholes."""
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    w, r, b = weights(op, count, dtype)
    states = [normal(count, BATCH, HIDDEN, dtype=dtype, seed=n) for n in range(2 if op == "LSTM" else 1)]
    initial = [graph.input(each.swapaxes(0, attributes.get("layout", 0))) for each in states] if full else []
    peepholes = [normal(count, 3 * HIDDEN, dtype=dtype)] if full and op == "LSTM" else []
    operands = x, w, r, b if full else None, lengths, *initial, *peepholes
    return graph.node(op, *operands, outputs=1 + len(states), hidden_size=HIDDEN, **attributes)


@pytest.mark.parametrize(
    ("op", "variant"), [("RNN", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {"input_forget": 1})]
)
def test_directions_lengths_and_optional_operands(op, variant):
    graph = Graph()
    x, lengths = graph.input(X), graph.input(np.int32([2, STEPS, 1]))
    layer(graph, op, x, full=False)
    layer(graph, op, x, direction="reverse", clip=0.7, **variant)
    layer(graph, op, x, lengths, direction="bidirectional")
    assert_right(graph.model(), graph.feeds, graph.feeds | {lengths: np.int32([0, 3, STEPS])})


def test_activations_take_their_parameters_in_order():
    graph = Graph()
    x, both = graph.input(X), {"direction": "bidirectional"}
    layer(graph, "RNN", x, activations=["Relu", "Softsign"], **both)
    layer(graph, "RNN", x, activations=["Softplus"])
    layer(graph, "RNN", x, activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.1])
    layer(graph, "GRU", x, activations=["Sigmoid", "Elu", "Sigmoid", "LeakyRelu"], activation_alpha=[0.5, 0.2], **both)
    parameters = {"activation_alpha": [0.3, 1.5, 0.1], "activation_beta": [0.4, 0.7]}
    layer(graph, "LSTM", x, activations=["HardSigmoid", "ScaledTanh", "ThresholdedRelu"], **parameters)
    assert_same(interpret(imported(graph.model()), graph.feeds), oracle(graph.model(), graph.feeds))


@pytest.mark.parametrize("op", GATES)
def test_the_batch_may_come_first_in_float64(op):
    """onnxruntime has neither, so its answer for the ordinary form is rearranged."""
    usual, turned = Graph(), Graph()
    layer(usual, op, usual.input(X), direction="bidirectional")
    x = turned.input(X.swapaxes(0, 1).astype(np.float64))
    layer(turned, op, x, direction="bidirectional", layout=1, dtype=np.float64)
    want = {
        name: (y.transpose(2, 0, 1, 3) if y.ndim == 4 else y.swapaxes(0, 1)).astype(np.float64)
        for name, y in oracle(usual.model(), usual.feeds).items()
    }
    assert_same(interpret(imported(turned.model()), turned.feeds), want)


def test_one_library_serves_every_length_and_batch():
    graph = Graph()
    x = graph.input(X, ["T", "B", WIDTH])
    layer(graph, "LSTM", x, full=False, direction="bidirectional")
    layer(graph, "GRU", x, full=False, direction="reverse")
    assert_right_at(graph, {"T": [1, 9, 4], "B": [1, 2, 7]})


def test_an_lstm_with_quantised_weights():
    """One sample, since onnxruntime's rounding of the state depends on how it splits a batch."""
    graph, random = Graph(), np.random.default_rng(0)
    x = graph.input(X[:, :1])
    for direction, count, dtype, columns in [
        ("forward", 1, np.uint8, ()),
        ("bidirectional", 2, np.int8, (4 * HIDDEN,)),
    ]:
        zero = np.full((count, *columns), 64 * (dtype == np.uint8), dtype)
        w, r = ((random.integers(-60, 60, (count, n, 4 * HIDDEN)) + zero.max()).astype(dtype) for n in (WIDTH, HIDDEN))
        w_scale, r_scale = random.uniform(0.005, 0.02, (2, *zero.shape)).astype(np.float32)
        operands = x, w, r, normal(count, 8 * HIDDEN), None, None, None, None, w_scale, zero, r_scale, zero
        graph.node("com.microsoft.DynamicQuantizeLSTM", *operands, outputs=3, hidden_size=HIDDEN, direction=direction)
    assert_right(graph.model(), graph.feeds)


def test_a_length_outside_the_input_ends_the_run():
    graph = Graph()
    lengths = graph.input(np.int32([1, 2, 3]))
    layer(graph, "RNN", graph.input(X), lengths)
    assert_faults(graph, *(("sequence length", {lengths: np.int32([1, wrong, 3])}) for wrong in (-1, STEPS + 1)))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"hidden_size": HIDDEN + 1}, r"W must have shape \[1, 21, 5\]"),
        ({"direction": "bidirectional"}, r"W must have shape \[2, 18, 5\]"),
        ({"direction": "up"}, "direction is 'up'"),
        ({"activations": ["Tanh"]}, "needs 2 activations, but has 1"),
        ({"activations": ["Tanh", "Swish"]}, "an activation is 'swish'"),
    ],
)
def test_a_malformed_layer(attributes, message):
    assert_refused(InvalidModel, message, "GRU", [X], *weights("GRU"), **attributes)
