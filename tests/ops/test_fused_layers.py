from itertools import product

import numpy as np

from compiler.errors import InvalidModel
from tests.support.expecting import assert_faults, assert_refused
from tests.support.graphs import Graph, normal, parse
from tests.support.quantised import codes, scales
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right

GAMMA, BETA, BIAS = (normal(8, seed=seed) for seed in range(3))
WORDS = np.int32([[3, 0, 8, 5], [1, 1, 7, 2]])
MASK = np.int32([[1, 1, 1, 0], [1, 0, 0, 0]])


def test_activations_and_skipped_normalisations():
    graph = Graph()
    x, skip = (graph.input(3 * normal(2, 5, 8, seed=seed), ["B", "T", 8]) for seed in range(2))
    for op in ("Gelu", "FastGelu", "QuickGelu"):
        graph.node(f"com.microsoft.{op}", x)
    for op in ("BiasGelu", "FastGelu"):
        graph.node(f"com.microsoft.{op}", x, BIAS)
    graph.node("com.microsoft.QuickGelu", x, alpha=1.0)
    graph.node("com.microsoft.SkipLayerNormalization", x, skip, GAMMA, BETA, BIAS, epsilon=0.1, outputs=4)
    graph.node("com.microsoft.SkipLayerNormalization", x, graph.input(normal(5, 8), ["T", 8]), GAMMA)
    graph.node("com.microsoft.SkipSimplifiedLayerNormalization", x, skip, GAMMA, BIAS, outputs=4)
    assert_right_at(graph, {"B": [1, 2], "T": [1, 5]})


def test_every_transposition_of_a_fused_product():
    graph = Graph()

    def stored(rows, columns, swap, batch):
        rows, columns = (columns, rows) if swap else (rows, columns)
        return graph.input(normal(*([rows, 2, 3] if batch else [2, 3, rows]), columns))

    for a, b, (batch_a, batch_b) in product([0, 1], [0, 1], [(0, 0), (1, 0), (1, 1)]):
        flags = {"transA": a, "transB": b, "transBatchA": batch_a, "transBatchB": batch_b}
        graph.node("com.microsoft.FusedMatMul", stored(4, 5, a, batch_a), stored(5, 6, b, batch_b), alpha=0.5, **flags)
    assert_right(graph.model(), graph.feeds)


def test_fused_convolutions_and_products_with_every_activation():
    graph = Graph()
    image, rows = graph.input(normal(2, 4, 6, 5), ["B", 4, 6, 5]), graph.input(normal(2, 8), ["B", 8])
    plain = dict.fromkeys(["Relu", "Tanh", "Sigmoid", "HardSwish"])
    for name, values in (plain | {"LeakyRelu": [0.2], "Clip": [-0.5, 2.0], "HardSigmoid": [0.3, 0.4]}).items():
        graph.node("com.microsoft.FusedConv", image, normal(3, 4, 1, 1), activation=name, activation_params=values)
    window = {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 2], "kernel_shape": [3, 3]}
    residual = graph.input(normal(2, 8, 3, 5), ["B", 8, 3, 5])
    graph.node("com.microsoft.FusedConv", image, normal(8, 2, 3, 3), BIAS, residual, activation="Relu", **window)
    graph.node("com.microsoft.FusedConv", image, normal(8, 4, 2, 3), BIAS, auto_pad="SAME_LOWER")
    values = {"activation_alpha": 0.5, "activation_beta": 0.25, "activation_gamma": 2.0}
    names = "Relu Tanh Sigmoid LeakyRelu HardSigmoid Elu Celu Softplus Softsign Selu ThresholdedRelu ScaledTanh"
    for name in [*names.split(), "ParametricSoftplus"]:
        graph.node("com.microsoft.FusedGemm", rows, normal(8, 8), activation=name, **values)
    scales = {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    graph.node("com.microsoft.FusedGemm", normal(8, 3), rows, normal(3, 1), activation="Relu", **scales)
    graph.node("com.microsoft.TransposeMatMul", normal(8, 3), rows, alpha=0.5, transA=1, transB=1)
    assert_right_at(graph, {"B": [1, 2]})


def test_simplified_layer_normalization():
    graph = Graph(opset=14)
    x = graph.input(normal(2, 5, 8))
    graph.node("SimplifiedLayerNormalization", x, GAMMA, epsilon=0.1, stash_type=1, outputs=2)
    graph.node("SimplifiedLayerNormalization", x, normal(5, 8), axis=1, outputs=2)
    assert_right(graph.model(), graph.feeds)
    text = "(float[1, 2] x) => (float[1, 2] y) { y = SimplifiedLayerNormalization<axis=-1, epsilon=1e-6>(x, gain) }"
    model = parse(text, opset=14, gain=np.float32([1, 2]))
    assert_right(model, {"x": np.float32([[3, 4]])}, want=[np.float32([[0.848528, 2.262742]])], verify={})


def test_embeddings():
    graph = Graph()
    words, segments, mask = (graph.input(ids, ["B", "T"]) for ids in (WORDS, WORDS % 2, MASK))
    shapes = [(9, 8), (6, 8), (2, 8), (8,), (8,)]
    tables = [normal(*shape) for shape in shapes]
    graph.node("com.microsoft.EmbedLayerNormalization", words, segments, *tables, mask, outputs=3)
    positions = graph.input(np.int32([5, 0, 2, 2]), [1, "T"])
    graph.node(
        "com.microsoft.EmbedLayerNormalization", words, None, *tables[:2], None, GAMMA, BETA, None, positions, outputs=2
    )
    tables = [codes(np.uint8, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    grids = [scales(seed=seed) for seed in range(5)] + [codes(np.uint8, seed=seed) for seed in range(5)]
    graph.node("com.microsoft.QEmbedLayerNormalization", words, segments, *tables, mask, *grids, outputs=2)
    assert_right_at(graph, {"B": [1, 2], "T": [1, 4]})


def test_ids_and_lengths_beyond_the_tables_end_the_run():
    graph = Graph()
    words = graph.input(WORDS, [2, "T"])
    graph.node("com.microsoft.EmbedLayerNormalization", words, None, normal(9, 8), normal(6, 8), None, GAMMA, BETA)
    faults = [("out of bounds", {words: WORDS + 1}), ("more than the 6 positions", {words: np.tile(WORDS, 2)})]
    assert_faults(graph, *faults, dims={"T": {"min": 1, "max": 8}})


def test_refusals():
    x = [normal(2, 8)]
    fused = "com.microsoft.FusedGemm", x, normal(8, 2)
    assert_refused(InvalidModel, "Selu needs values for alpha and gamma", *fused, activation="Selu")
    assert_refused(InvalidModel, "activation is 'swirl'; it must be one of", *fused, activation="Swirl")
    assert_refused(InvalidModel, r"bias must have shape \[8\]", "com.microsoft.BiasGelu", x, BIAS[:4])
    assert_refused(InvalidModel, "but one is int32", "com.microsoft.Gelu", [WORDS])
    assert_refused(InvalidModel, "but one is float64", "com.microsoft.FusedMatMul", x, normal(8, 2, dtype=np.float64))
