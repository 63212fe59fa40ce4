import numpy as np
import pytest

from compiler.ir.dtypes import DType
from compiler.ir.tensor import compute, trace
from compiler.ir.types import TensorType
from compiler.lower.op_patterns import OpPattern, annotate_op_patterns, infer, pattern_of
from tests.support.graphs import Graph, normal, parse
from tests.support.lowering import stages

MATRIX, IMAGE = [normal(4, 6)], [normal(1, 2, 5, 5)]


@pytest.mark.parametrize(
    ("pattern", "op", "inputs", "attributes"),
    [
        ("elementwise", "Relu", [MATRIX], {}),
        ("elementwise", "Add", [MATRIX, [normal(6)]], {}),
        ("broadcast", "Expand", [[normal(6)], np.array([4, 6])], {}),
        ("broadcast", "Add", [[normal(4, 1)], [normal(6)]], {}),
        ("injective", "Transpose", [MATRIX], {}),
        ("injective", "Slice", [MATRIX, np.array([1]), np.array([3])], {}),
        ("injective", "Concat", [MATRIX, MATRIX], {"axis": 1}),
        ("injective", "Pad", [MATRIX, np.array([1, 0, 0, 1])], {}),
        ("injective", "Gather", [MATRIX, [np.array([3, 0])]], {}),
        ("reduction", "ReduceSum", [MATRIX, np.array([1])], {}),
        ("reduction", "MatMul", [[normal(6)], [normal(6)]], {}),  # Nothing is reused, whatever the operator's name.
        ("out_fusable", "MatMul", [MATRIX, [normal(6, 3)]], {}),
        ("out_fusable", "Conv", [IMAGE, normal(3, 2, 3, 3)], {}),
        ("out_fusable", "MaxPool", [IMAGE], {"kernel_shape": [2, 2]}),
        ("opaque", "CumSum", [MATRIX, np.array(1)], {}),
    ],
)
def test_each_kind(pattern, op, inputs, attributes):
    graph = Graph()
    graph.node(op, *(graph.input(*each) if isinstance(each, list) else each for each in inputs), **attributes)
    assert pattern_of(stages(graph.model(), annotate_op_patterns)[-1]) == pattern


def test_only_the_indices_decide():
    def pattern(element):
        square = TensorType(DType.FLOAT32, (4, 4))
        return infer(trace(lambda x: compute(x.shape, lambda i: element(x, *i)), [square]).steps[0])

    assert pattern(lambda x, i, j: x[i, j] * 2) == OpPattern.ELEMENTWISE
    assert pattern(lambda x, i, j: x[j, i] * 2) == OpPattern.INJECTIVE


@pytest.mark.parametrize("preset", [OpPattern.ELEMENTWISE, OpPattern.OPAQUE])
def test_a_preset_pattern_is_kept(preset):
    def annotate(segment):
        return annotate_op_patterns(segment.of([stage.with_attr("op_pattern", preset) for stage in segment.stages]))

    (stage,) = stages(parse("(float[4, 6] x) => (float[6, 4] y) { y = Transpose(x) }"), annotate)
    assert (infer(stage), pattern_of(stage)) == (OpPattern.INJECTIVE, preset)
