"""Models of the domain `ai.onnx.ml`, and random forests to put in them."""

from itertools import count

import numpy as np
import onnx
from onnx import helper

from tests.support.graphs import Graph

COMPARISONS = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"]
MODES = [*COMPARISONS, "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]

EDGES = [-np.inf, -1.5, -0.0, 0.0, 1e-45, 0.1, 1.0, 2.0, np.inf, np.nan]
"""Both thresholds and features are drawn from these, so that they often tie."""

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}


class ClassicalGraph(Graph):
    def __init__(self, version=3):
        super().__init__()
        self._version = version

    def ml(self, op, *inputs, **attributes):
        """A classifier has two outputs. An attribute that is an empty list is left out."""
        given = {name: value for name, value in attributes.items() if not (isinstance(value, list) and not value)}
        return self.node(f"ai.onnx.ml.{op}", *inputs, outputs=1 + op.endswith("Classifier"), **given)

    def model(self):
        model = super().model()
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", self._version))
        return model


def parse_classical(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 15, "ai.onnx.ml": 2]> test {text}')


def edge_rows(rows, features=3, dtype=np.float32):
    return np.random.default_rng(rows).choice(np.array(EDGES, np.float32), (rows, features)).astype(dtype)


def random_forest(prefix, trees, targets_of, *, modes=MODES, depth=4, features=3, seed=0):
    """The attributes of a forest of lopsided trees, listed out of order. `targets_of(tree, random)` picks a leaf's
    targets, and `prefix` is "target" or "class". The weights are multiples of 1/8, so their sums are exact."""
    random, nodes, weights = np.random.default_rng(seed), [], []

    def grow(tree, number, levels, numbers):
        if not levels or random.random() < 0.2:
            nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
            weights.extend((tree, number, int(n), random.integers(-8, 9) / 8) for n in targets_of(tree, random))
            return
        test = str(random.choice(modes)), int(random.integers(features)), float(random.choice(EDGES))
        children = next(numbers), next(numbers)
        nodes.append((tree, number, *test, int(random.integers(2)), *children))
        for child in reversed(children):
            grow(tree, child, levels - 1, numbers)

    for tree in range(trees):
        grow(tree, 0, depth, count(1))
    names = "treeids", "nodeids", "modes", "featureids", "values", "missing_value_tracks_true"
    of_nodes = zip((*names, "truenodeids", "falsenodeids"), zip(*nodes))
    of_weights = zip(("treeids", "nodeids", "ids", "weights"), zip(*weights))
    return {f"nodes_{x}": list(each) for x, each in of_nodes} | {f"{prefix}_{x}": list(each) for x, each in of_weights}
