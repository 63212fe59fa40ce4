"""ONNX's node cases through the real compiler: nearly all pass, and none is wrong."""

from collections import Counter

import pytest

from tests.support.node_cases import outcomes, plain_cases


@pytest.fixture(scope="module")
def results():
    return outcomes(plain_cases())


def details(results, *kinds):
    return {name: outcome.detail for name, outcome in results.items() if outcome.kind in kinds}


def test_node_cases(results):
    """One test, so that a parallel run compiles the cases only once."""
    assert details(results, "wrong", "crashed") == {}
    assert Counter(outcome.kind for outcome in results.values()) == {"passed": 2087, "refused": 16}, "as the docs say"
    for name, refusal in details(results, "refused").items():
        assert f"'{name}/" in refusal, "a refusal names its node"
