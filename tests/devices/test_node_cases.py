"""ONNX's node cases on a device: a few of every operator, or with `NODE_CASES=all` in the environment all of them."""

import os
from collections import Counter

import pytest

from tests.support.node_cases import outcomes_here, plain_cases

# The host learns a size from data in these, or decides by data what runs.
DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique", "If", "Loop"}
TILED = {"RMSNormalization", "Softmax"}


@pytest.fixture(scope="module")
def cases():
    """Of each operator, the first and the last case among its smallest."""
    every = sorted(plain_cases(), key=lambda case: case.name)
    if os.environ.get("NODE_CASES") == "all":
        return every
    chosen = set()
    for op in set().union(*(case.ops for case in every)):
        having = [case for case in every if op in case.ops]
        fewest = min(len(case.ops) for case in having)
        smallest = [case for case in having if len(case.ops) == fewest]
        chosen |= {smallest[0], smallest[-1]}
    return [case for case in every if case in chosen]


def test_node_cases(cases, device):
    """One test, so that a parallel run compiles the cases only once."""
    results = outcomes_here(cases, **device)
    assert {name: outcome.detail for name, outcome in results.items() if outcome.kind in ("wrong", "crashed")} == {}
    assert Counter(outcome.kind for outcome in results.values())["refused"] <= 16

    on_device = set()
    for case in cases:
        for node in (node for node in results[case.name].nodes if node.fate == "placed"):
            if node.device == "gpu":
                on_device.add(node.op)
            else:
                assert case.ops & DATA_DEPENDENT, f"{node.name} is on the host: {node.reason}"
                assert [(each.device, each.code) for each in node.declined] == [("gpu", "data_dependent")]
    ran = {node.op for outcome in results.values() for node in outcome.nodes if node.kernels}
    assert ran - on_device <= DATA_DEPENDENT
    assert len(on_device) >= 170, "the cases of the other operators fold to constants"


def test_node_cases_with_triton(cases, triton):
    """Triton builds only products and groups of rows, and few of the cases are large enough for a product."""
    if os.environ.get("NODE_CASES") != "all":
        cases = [case for case in cases if case.ops <= TILED]
    results = outcomes_here(cases, **triton)
    assert {name: outcome.detail for name, outcome in results.items() if outcome.kind in ("wrong", "crashed")} == {}
    on_triton = {node.op for outcome in results.values() for node in outcome.nodes if node.backend == "triton"}
    assert on_triton >= TILED
