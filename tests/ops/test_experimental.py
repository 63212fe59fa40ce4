"""The operators that ONNX withdrew or changed before opset 10, as old model zoos have them."""

import numpy as np
import onnx

from compiler.errors import InvalidModel
from tests.support.expecting import assert_refused, ints
from tests.support.graphs import Graph, normal
from tests.support.ranges import assert_right_at
from tests.support.running import assert_right


def test_the_first_node_of_an_old_detector():
    model = onnx.parser.parse_model("""<ir_version: 3, opset_import: ["": 8]>
        detector (float[1, 2, 1, 1] x) => (float[1, 2, 1, 1] y) {
            y = ImageScaler<scale = 0.5, bias = [1.0, 2.0]>(x) }""")
    x = np.float32([2, 4]).reshape(1, 2, 1, 1)
    assert_right(model, {"x": x}, want=[x], verify={})


def test_every_attribute():
    graph = Graph(opset=8)
    x = graph.input(3 * normal(2, 3, 5, 6), ["B", 3, "H", 6])
    for op in ("Affine", "Scale", "ThresholdedRelu"):
        graph.node(op, x)
    for op in ("Affine", "ParametricSoftplus", "ScaledTanh"):
        graph.node(op, x, alpha=1.5, beta=-0.25)
    graph.node("Scale", x, scale=-2.5)
    graph.node("ThresholdedRelu", x, alpha=0.25)
    graph.node("ImageScaler", x, scale=0.5, bias=[1.0, -2.0, 3.0])
    graph.node("Crop", x, border=[1, 2, 3, 0])
    graph.node("Crop", x, border=[2, 1, 0, 0], scale=[2, 3])
    graph.node("DynamicSlice", x, ints(0, 1), ints(1, 100))
    graph.node("DynamicSlice", x, np.int32([1, -3]), np.int32([-1, 6]), np.int32([2, 3]))
    for across in (0, 1):
        for variance in (0, 1):
            graph.node("MeanVarianceNormalization", x, across_channels=across, normalize_variance=variance)
    assert_right_at(graph, {"B": [1, 2], "H": [3, 5]})


def test_refusals():
    x = [normal(1, 3, 4, 4)]
    assert_refused(InvalidModel, "channels and of biases must be equal", "ImageScaler", x, bias=[1.0], opset=8)
    assert_refused(InvalidModel, r"a crop of \[4, 4\] at \[1, 0\]", "Crop", x, border=[0, 1, 0, 0], scale=[4, 4])
    assert_refused(InvalidModel, "must be int32 or int64", "DynamicSlice", x, normal(1), normal(1), opset=8)
    assert_refused(InvalidModel, "must be float16 or", "Scale", [ints(1)], opset=8)
