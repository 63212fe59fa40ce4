"""The operators under qemu and Wine. `make test-cross` runs all of `tests/ops` there. CI has time for this share."""

import pytest

from tests.support.needs import emulator_for
from tests.support.node_cases import outcomes_here, plain_cases


def one_of_each_kind(cases):
    """The first case of each operator on each combination of types. An expanded case repeats other operators, and a
    random one is run hundreds of times."""
    kinds = {}
    for case in cases:
        if "_expanded" not in case.name and not case.chances:
            types = frozenset(array.dtype for array in (*case.feeds.values(), *case.expected.values()))
            kinds.setdefault((frozenset(case.ops), types), case)
    return list(kinds.values())


@pytest.mark.parametrize("target", ["aarch64", "x86-64-v3-windows"])
def test_onnxs_node_cases(target):
    emulator_for(target)
    results = outcomes_here(one_of_each_kind(plain_cases()), target=target)
    assert {name: it.detail for name, it in results.items() if it.kind not in ("passed", "refused")} == {}
    assert sum(it.kind == "passed" for it in results.values()) >= 380
