"""What the tests of a device's kernels share."""

from compiler.bundle.load import load_model
from tests.support.configs import recorded
from tests.support.ranges import cases_at
from tests.support.running import assert_same, bundle, oracle, placement_in


def having(device, **attrs):
    """The same device, with these attributes."""
    return {**device, "devices": {"gpu": {**device["devices"]["gpu"], **attrs}}}


def limited(device):
    """The same device, with the least that a target may promise."""
    return having(device, max_threads=64, shared_bytes=16 << 10)


def checked(graph, device, sizes=None):
    """Holds the graph, which must run on the device alone, against the oracle, at the sizes if some are given.
    Returns the configs of each node's kernels, by the node's name."""
    model, (cases, dims) = graph.model(), cases_at(graph, sizes) if sizes else ([graph.feeds], {})
    with recorded() as recording, bundle(model, dims=dims, **device) as out, load_model(out) as library:
        for feeds in cases:
            want = oracle(model, feeds)
            assert_same(dict(zip(want, library.run(None, feeds), strict=True)), want)
        assert {node.device for node in placement_in(out).nodes if node.fate == "placed"} == {"gpu"}
    return recording.configs
