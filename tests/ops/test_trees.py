"""The tree ensembles of `ai.onnx.ml`, held against onnxruntime."""

from itertools import product

import numpy as np
import pytest
from onnx import numpy_helper

from compiler.errors import InvalidModel, UnsupportedOps
from tests.support.classical import (
    COMPARISONS,
    EDGES,
    MODES,
    STUMP,
    TRANSFORMS,
    ClassicalGraph,
    edge_rows,
    parse_classical,
    random_forest,
)
from tests.support.running import assert_right, assert_same, compiled, imported, oracle

ROWS = {"N": {"min": 0, "max": 300}}
TWO_ROWS = {"X": np.array([[0], [1]], np.float32)}
STUMP_TEXT = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0]"""


def tensor(values, dtype=np.float32):
    return numpy_helper.from_array(np.array(values, dtype))


def assert_library_right(graph, *cases, **spec):
    """Like `assert_right`, but without the evaluator, which is slow on many rows."""
    with compiled(graph.model(), **spec) as library:
        for feeds in cases:
            want = oracle(graph.model(), feeds)
            assert_same(dict(zip(want, library.run(None, feeds))), want)


def test_a_stump_regresses():
    model = parse_classical(f"""(float[?, 1] X) => (float[?, 1] y) {{
        y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, {STUMP_TEXT},
            target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [10.0, 20.0]> (X)
    }}""")
    assert_right(model, TWO_ROWS, want=[np.array([[10], [20]], np.float32)], shapes={"X": [2, 1]})


def test_a_stump_classifies():
    model = parse_classical(f"""(float[?, 1] X) => (int64[?] label, float[?, 2] p) {{
        label, p = ai.onnx.ml.TreeEnsembleClassifier <classlabels_int64s = [0, 1], {STUMP_TEXT},
            class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 0], class_weights = [0.25, 0.75]> (X)
    }}""")
    want = [np.array([0, 1]), np.array([[0.75, 0.25], [0.25, 0.75]], np.float32)]
    assert_right(model, TWO_ROWS, want=want, shapes={"X": [2, 1]})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_test_keeps_its_rules_for_ties_and_nan_at_any_number_of_rows(dtype):
    graph = ClassicalGraph()
    x = graph.input(edge_rows(1, dtype=dtype), ["N", 3])
    for seed, modes in enumerate([MODES, COMPARISONS, ["BRANCH_EQ"]]):
        forest = random_forest("target", 23, lambda tree, _: [tree], modes=modes, seed=seed)
        graph.ml("TreeEnsembleRegressor", x, n_targets=23, **forest)
    assert_library_right(graph, *({x: edge_rows(rows, dtype=dtype)} for rows in (0, 1, 128, 300)), dims=ROWS)


def test_double_thresholds_are_not_rounded():
    graph, nodes = ClassicalGraph(), STUMP | {"nodes_values": [], "nodes_values_as_tensor": tensor([0.1, 0, 0], "f8")}
    leaves = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "n_targets": 1}
    values = {"target_weights_as_tensor": tensor([1, 2], "f8"), "base_values_as_tensor": tensor([10], "f8")}
    graph.ml("TreeEnsembleRegressor", graph.input([[0.1], [0.1 + 1e-12]]), **nodes, **leaves, **values)
    assert_right(graph.model(), graph.feeds, want=[np.array([[11], [12]], np.float32)])


def test_aggregates_base_values_and_transforms():
    graph = ClassicalGraph()
    x = graph.input(edge_rows(40))
    some = random_forest("target", 3, lambda _, random: random.permutation(7)[:2])
    every = random_forest("target", 12, lambda *_: range(3))
    for aggregate, transform in zip(["SUM", "AVERAGE", "MIN", "MAX"], TRANSFORMS):
        options = {"aggregate_function": aggregate, "post_transform": transform}
        graph.ml("TreeEnsembleRegressor", x, n_targets=7, **some, **options)
        graph.ml("TreeEnsembleRegressor", x, n_targets=3, base_values=[0.5, -1.0, 2.0], **every, **options)
    one = random_forest("target", 2, lambda *_: [0])
    for transform in "LOGISTIC", "PROBIT":
        graph.ml("TreeEnsembleRegressor", x, n_targets=1, post_transform=transform, **one)
    assert_library_right(graph, graph.feeds)


def test_many_classes_with_ties_and_unscored_classes():
    graph = ClassicalGraph()
    for x, targets_of, base in [
        (edge_rows(60), lambda *_: range(4), []),
        (edge_rows(60), lambda tree, _: [tree % 4], [0.5, 0.0, -0.5, 0.25]),
        (edge_rows(60), lambda tree, _: [1 + tree % 2], []),
        (np.arange(-30, 30).reshape(20, 3) % 5 - 2, lambda _, random: [random.integers(4)], []),
    ]:
        forest = random_forest("class", 4, targets_of) | {"base_values": base, "post_transform": "SOFTMAX"}
        graph.ml("TreeEnsembleClassifier", graph.input(x), classlabels_int64s=[9, -4, 7, 0], **forest)
    assert_library_right(graph, graph.feeds)


def test_two_classes_follow_onnxruntime():
    graph = ClassicalGraph()
    x = graph.input(TWO_ROWS["X"])
    weightings = [
        ([0, 0], [0.5, 0.75]),
        ([0, 0], [-0.25, 0.25]),
        ([1, 1], [0.25, 0.75]),
        ([0, 0, 1, 1], [0.75, -0.2, -0.25, 0.75]),
    ]
    # With one base value, onnxruntime leaves a score unwritten where only some leaves score the second class.
    cases = [*product(weightings, [[], [0.125], [0.125, 0.25]]), (([0, 1], [0.25, 0.75]), [])]
    for ((ids, weights), base), transform in product(cases, ["NONE", "LOGISTIC"]):
        leaves = {"class_treeids": [0] * len(ids), "class_nodeids": [1, 2] * (len(ids) // 2), "class_ids": ids}
        options = {"class_weights": weights, "base_values": base, "post_transform": transform}
        graph.ml("TreeEnsembleClassifier", x, classlabels_int64s=[5, 7], **STUMP, **leaves, **options)
    assert_library_right(graph, graph.feeds)


def test_a_chain_of_equalities_is_one_categorical_split():
    categories, graph = [7.0, 2.0, 3.0, 40.0, 2.0], ClassicalGraph()
    inside, outside = len(categories), len(categories) + 1
    chain = {
        "nodes_treeids": [0] * 7,
        "nodes_nodeids": list(range(7)),
        "nodes_featureids": [0] * 7,
        "nodes_modes": ["BRANCH_EQ"] * 5 + ["LEAF"] * 2,
        "nodes_values": [*categories, 0.0, 0.0],
        "nodes_missing_value_tracks_true": [0, 0, 1, 0, 0, 0, 0],
        "nodes_truenodeids": [inside] * 5 + [0, 0],
        "nodes_falsenodeids": [1, 2, 3, 4, outside, 0, 0],
    }
    leaves = {"target_treeids": [0, 0], "target_nodeids": [inside, outside], "target_ids": [0, 0]}
    x = np.array([[-1, 2, 2.5, 3, 4, 7, 40, 41, np.nan]], np.float32).T
    graph.ml("TreeEnsembleRegressor", graph.input(x), n_targets=1, target_weights=[1.0, 0.0], **chain, **leaves)
    assert_right(graph.model(), graph.feeds, want=[(np.isin(x, categories) | np.isnan(x)).astype(np.float32)])


def indexed_forest(dtype=np.float32, **changes):
    """Two trees in the form of TreeEnsemble. The first tests for two sets of values."""
    return {
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_modes": tensor([1, 6, 6, 3], np.uint8),
        "nodes_featureids": [0, 1, 2, 1],
        "nodes_splits": tensor([0.1, 0, 0, 0], dtype),
        "membership_values": tensor([2, 40, 0, -1, np.nan, 0, 1.5, np.nan], dtype),
        "nodes_missing_value_tracks_true": [1, 0, 1, 0],
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "leaf_targetids": [0, 1, 0, 1, 0, 1],
        "leaf_weights": tensor([1, 2, 3, 4, 5, -6], dtype),
    } | changes


def test_the_tree_ensemble_of_version_5():
    graph = ClassicalGraph(5)
    for dtype, aggregate, transform in [("f4", 1, 0), ("f8", 0, 1), ("f4", 2, 2), ("f8", 3, 3)]:
        options = indexed_forest(dtype, aggregate_function=aggregate, post_transform=transform)
        graph.ml("TreeEnsemble", graph.input(edge_rows(80, dtype=dtype)), **options)
    assert_library_right(graph, graph.feeds)


def test_a_forest_of_leaves_alone_and_a_single_example():
    graph, x = ClassicalGraph(), np.array(EDGES[:3], np.float32)
    for features, depth in (x[None], 0), (x, 3):
        forest = random_forest("target", 3, lambda *_: [0], depth=depth)
        graph.ml("TreeEnsembleRegressor", graph.input(features), n_targets=1, **forest)
    assert_right(graph.model(), graph.feeds)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_falsenodeids": [8, 0, 0]}, "tree 0 has no node 8"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_nodeids": [0, 1, -2]}, "ids of trees and nodes must be from 0"),
        ({"nodes_values": [0.5]}, "must have one length"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "a node's mode is 'BRANCH'"),
        ({"nodes_featureids": [3, 0, 0]}, "the trees read 4 features, but a row has 3"),
        ({"nodes_featureids": [-1, 0, 0]}, "the id of a feature must be from 0"),
        ({"target_ids": [0, 1]}, "target must be from 0 to 0"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 targets"),
        ({"post_transform": "TANH"}, "post_transform is 'TANH'"),
    ],
)
def test_a_malformed_forest_is_refused(changes, message):
    graph = ClassicalGraph()
    leaves = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
    graph.ml("TreeEnsembleRegressor", graph.input(edge_rows(2)), n_targets=1, **STUMP | leaves | changes)
    with pytest.raises(InvalidModel, match=message):
        imported(graph.model())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tree_roots": [4]}, "a root is not among the nodes"),
        ({"nodes_truenodeids": [1, 0, 2, 6]}, "a child is not among the nodes"),
        ({"membership_values": tensor([1, np.nan])}, "1 sets for 2 nodes"),
        ({"nodes_modes": tensor([7, 6, 6, 3], np.uint8)}, "mode must be from 0 to 6"),
    ],
)
def test_a_malformed_forest_of_version_5_is_refused(changes, message):
    graph = ClassicalGraph(5)
    graph.ml("TreeEnsemble", graph.input(edge_rows(2)), **indexed_forest(**changes))
    with pytest.raises(InvalidModel, match=message):
        imported(graph.model())


def test_probit_of_one_score_for_two_classes_is_refused():
    graph, forest = ClassicalGraph(), random_forest("class", 1, lambda *_: [0]) | {"post_transform": "PROBIT"}
    graph.ml("TreeEnsembleClassifier", graph.input(edge_rows(2)), classlabels_int64s=[0, 1], **forest)
    with pytest.raises(UnsupportedOps, match="PROBIT of one score for two classes"):
        imported(graph.model())
