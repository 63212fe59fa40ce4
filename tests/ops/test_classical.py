"""The linear models, support vector machines and preprocessing of `ai.onnx.ml`, held against onnxruntime."""

import numpy as np
import pytest
from onnx import numpy_helper

from compiler.errors import InvalidModel, UnsupportedOps
from tests.support.classical import TRANSFORMS, ClassicalGraph, edge_rows
from tests.support.expecting import assert_faults, ints
from tests.support.graphs import normal
from tests.support.running import assert_right, imported

X = normal(9, 4)


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


def test_linear_models():
    graph = ClassicalGraph()
    x, three = graph.input(X), {"coefficients": floats(12), "intercepts": floats(3)}
    one = {"coefficients": floats(4), "intercepts": [0.25]}
    for transform in TRANSFORMS:
        graph.ml("LinearRegressor", x, targets=3, post_transform=transform, **three)
        graph.ml("LinearClassifier", x, classlabels_ints=[4, -2, 9], post_transform=transform, **three)
        graph.ml("LinearClassifier", x, classlabels_ints=[4, 2], post_transform=transform, **one)
    graph.ml("LinearRegressor", x, coefficients=floats(4), post_transform="LOGISTIC")
    graph.ml("LinearRegressor", x, coefficients=[0.01] * 4, intercepts=[0.8], post_transform="PROBIT")
    for other in X[0], X.astype(np.float64), (X * 3).astype(np.int32):
        graph.ml("LinearClassifier", graph.input(other), classlabels_ints=[4, -2, 9], multi_class=1, **three)
    assert_right(graph.model(), graph.feeds)


def test_the_first_class_wins_a_tie_and_nan_wins_only_there():
    graph = ClassicalGraph()
    x = graph.input(np.array([[0], [np.inf], [-np.inf], [np.nan]], np.float32))
    graph.ml(
        "LinearClassifier", x, classlabels_ints=[5, 6, 7], coefficients=[1.0, 0.0, -1.0], intercepts=[0.0, 1.0, 1.0]
    )
    assert_right(graph.model(), graph.feeds)


def support_vectors(counts, kernel="RBF", **more):
    pairs = len(counts) * (len(counts) - 1) // 2
    return {
        "classlabels_ints": [7, 3, 5, 1][: len(counts)],
        "vectors_per_class": counts,
        "support_vectors": floats(4 * sum(counts)),
        "coefficients": floats((len(counts) - 1) * sum(counts)),
        "rho": [value / 10 for value in floats(pairs)],
        "kernel_type": kernel,
        "kernel_params": [0.25, 0.5, 3.0],
    } | more


def test_support_vector_machines():
    graph = ClassicalGraph()
    x = graph.input(X)
    for kernel, transform in zip(["LINEAR", "POLY", "RBF", "SIGMOID"], TRANSFORMS):
        for counts in [2, 3], [2, 1, 3, 2]:
            graph.ml("SVMClassifier", x, **support_vectors(counts, kernel, post_transform=transform))
        vectors = {"support_vectors": floats(20), "n_supports": 5, "coefficients": floats(5), "rho": [0.1]}
        options = {"kernel_type": kernel, "kernel_params": [0.25, 0.5, 2.0], "one_class": int(kernel == "RBF")}
        graph.ml("SVMRegressor", x, post_transform=transform, **vectors, **options)
    assert_right(graph.model(), graph.feeds)


def test_support_vector_machines_with_probabilities_or_without_vectors():
    graph = ClassicalGraph()
    x, linear = graph.input(X), {"rho": [-0.5], "kernel_params": [0.0, 0.0, 0.0]}
    for counts, pairs in ([2, 3], 1), ([2, 1, 3, 2], 6):
        graph.ml("SVMClassifier", x, **support_vectors(counts, prob_a=[-3.0] * pairs, prob_b=floats(pairs)))
    for labels, coefficients in ([7, 3], floats(8)), ([7, 3], np.abs(floats(8)).tolist()), ([7, 3, 5], floats(12)):
        graph.ml("SVMClassifier", x, classlabels_ints=labels, coefficients=coefficients, **linear)
    graph.ml("SVMRegressor", x, n_supports=0, coefficients=floats(4), **linear)
    assert_right(graph.model(), graph.feeds)


def test_scaling_and_filling_in():
    graph = ClassicalGraph()
    with_zeros = np.concatenate([X, np.zeros((1, 4), np.float32), -np.abs(X[:1]), [[1, np.nan, -3, 2]]], dtype="f4")
    edges, whole = graph.input(edge_rows(12, 4)), graph.input((X * 2).astype(np.int64))
    for x in graph.input(with_zeros), graph.input(X[0].astype(np.float64)), whole:
        graph.ml("Scaler", x, offset=floats(4), scale=floats(4, seed=1))
        graph.ml("Scaler", x, offset=[1.5], scale=[2.0])
        for norm in "MAX", "L1", "L2":
            graph.ml("Normalizer", x, norm=norm)
    graph.ml("Imputer", edges, imputed_value_floats=floats(4), replaced_value_float=np.nan)
    graph.ml("Imputer", edges, imputed_value_floats=[9.0], replaced_value_float=0.0)
    graph.ml("Imputer", whole, imputed_value_int64s=[5, 6, 7, 8], replaced_value_int64=-1)
    graph.ml("Binarizer", graph.input(np.array([[-1, 0.1, 0.2]], np.float32)), threshold=0.1)
    assert_right(graph.model(), graph.feeds)


def test_picking_and_joining_features():
    graph = ClassicalGraph()
    x, indices = graph.input(X), graph.input(np.array([[3, 0], [0, 2]]))
    for source in x, graph.input(ints(5, 6, 7, 8)), graph.input(normal(2, 3, 4)):
        graph.ml("ArrayFeatureExtractor", source, indices)
    graph.ml("ArrayFeatureExtractor", x, np.array(2))
    graph.ml("FeatureVectorizer", x, x, graph.input(normal(9, 2, 2)), inputdimensions=[2, 6, 4])
    graph.ml("FeatureVectorizer", graph.input(ints(1, 2, 3)), inputdimensions=[3])
    assert_right(graph.model(), graph.feeds)


@pytest.mark.parametrize("version", [2, 4])
def test_categories(version):
    graph = ClassicalGraph(version)
    edges, whole = graph.input(edge_rows(8)), graph.input(np.arange(-3, 12).reshape(5, 3))
    for x in edges, whole:
        graph.ml("OneHotEncoder", x, cats_int64s=[2, -1, 0, 2, 11])
    graph.ml("LabelEncoder", edges, keys_floats=[np.nan, 2.0, 0.0, 2.0, -np.inf], values_int64s=[1, 2, 3, 4, 5])
    graph.ml("LabelEncoder", whole, keys_int64s=[9, -3, 4, 11, 0, 5, 6], values_floats=floats(7), default_float=0.5)
    graph.ml("LabelEncoder", whole, keys_int64s=[4], values_int64s=[1 << 60], default_int64=7)
    if version == 4:
        arrays = {"keys_tensor": ints(1, 2), "values_tensor": np.array([0.1, 0.2]), "default_tensor": np.array([0.3])}
        graph.ml("LabelEncoder", whole, **{name: numpy_helper.from_array(x) for name, x in arrays.items()})
    assert_right(graph.model(), graph.feeds)


def test_values_that_onnxruntime_refuses_end_the_run():
    graph = ClassicalGraph()
    category, x, index = graph.input(ints(1)), graph.input(X[0]), graph.input(ints(3))
    graph.ml("OneHotEncoder", category, cats_int64s=[1, 2], zeros=0)
    graph.ml("Binarizer", x)
    graph.ml("ArrayFeatureExtractor", x, index)
    assert_faults(
        graph,
        ("none of the categories", {category: ints(3)}),
        ("a feature is NaN", {x: X[0] * np.float32("nan")}),
        ("out of bounds", {index: ints(4)}),
        ("out of bounds", {index: ints(-1)}),
    )


@pytest.mark.parametrize(
    ("op", "attributes", "error", "message"),
    [
        ("LinearRegressor", {"coefficients": floats(3)}, InvalidModel, "features .* must be equal, but are 4 and 3"),
        ("LinearClassifier", {"coefficients": floats(4)}, InvalidModel, "it needs class labels"),
        ("SVMClassifier", support_vectors([2, 3], rho=floats(2)), InvalidModel, "rho must have 1 values"),
        ("SVMClassifier", support_vectors([2, 3], vectors_per_class=[5]), InvalidModel, "a count for each of 2"),
        ("Scaler", {"scale": floats(3)}, InvalidModel, "scale has shape"),
        ("Imputer", {"imputed_value_int64s": [1]}, InvalidModel, "need the attribute 'imputed_value_floats'"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, InvalidModel, "1 keys for 2 values"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, UnsupportedOps, "it works on strings"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, InvalidModel, "must be equal, but are 4 and 2"),
    ],
)
def test_what_is_refused(op, attributes, error, message):
    graph = ClassicalGraph()
    graph.ml(op, graph.input(X), **attributes)
    with pytest.raises(error, match=message):
        imported(graph.model())
