"""Operators with very many operands stay right, and cost work in proportion to their operands."""

import cProfile
import json
import pstats

import numpy as np
import pytest

from compiler.ir.loops import expressions
from compiler.ir.traverse import walk
from compiler.ir.vector import PerLane
from tests.support.configs import recorded
from tests.support.graphs import Graph, normal
from tests.support.lowering import stages
from tests.support.running import assert_right, bundle
from tests.support.wide import LENGTH, inputs, wide_operators


def joined(op, shapes, branch=None, **attributes):
    graph = Graph()
    operands = [graph.node(branch, x, keep=False) if branch else x for x in inputs(graph, shapes)]
    graph.node(op, *operands, **attributes)
    return graph


@pytest.mark.parametrize(
    ("count", "shape", "axis"),
    [(17, [3, 20], 0), (273, [3, 20], 1), (30, [2, "length", 5], 1), (70, [3, "length"], 1)],
)
def test_a_wide_concat_copies_each_element_once(count, shape, axis):
    spec = LENGTH if "length" in shape else {}
    found = stages(joined("Concat", [shape] * count, axis=axis).model(), **spec)
    (result,) = {stage.compute.output for stage in found}
    assert sum(np.prod(stage.compute.shape) for stage in found) == result.size
    assert max(len(stage.inputs) for stage in found) <= 17


def test_equal_parts_of_a_concat_share_a_kernel_that_moves_whole_vectors():
    with recorded() as recording, bundle(joined("Concat", [[3, "length"]] * 64, axis=1).model(), **LENGTH):
        kernels = [launch.kernel for launch in recording.kernels.values()]
    assert len(kernels) == 2  # The first part needs no start.
    assert not any(isinstance(node, PerLane) for kernel in kernels for node in walk(*expressions(kernel.body)))


def test_a_wide_sum_is_split():
    found = stages(joined("Sum", [[20]] * 500).model())
    assert max(len(stage.inputs) for stage in found) <= 80
    assert len(found) <= 500 // 16


def test_lowering_many_branches_into_a_concat_takes_linear_work():
    def calls(count):
        model = joined("Concat", [[3, 20]] * count, "Softsign", axis=1).model()
        with cProfile.Profile() as profile:
            stages(model)
        return pstats.Stats(profile).total_calls

    assert calls(144) < 3.5 * calls(48)


def test_wide_operators_are_right():
    model, cases = wide_operators()
    assert_right(model, *cases, **LENGTH)


def test_verification_checks_a_result_once_all_its_parts_are_written():
    """A model that gives only integers has each of its stored tensors checked."""
    graph = Graph()
    both = graph.node("Concat", *inputs(graph, [[3, 4]] * 40), axis=1, keep=False)
    graph.node("ArgMax", graph.node("MatMul", both, normal(160, 8), keep=False), axis=1)
    with bundle(graph.model(), verify=True) as out:
        report = json.loads((out / "verification.json").read_bytes())
    assert (report["status"], report["cases"][0]["judged_by"]) == ("passed", "kernels")
