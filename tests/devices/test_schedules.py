"""Each schedule other than that of products, at its edges. The emulated card also finds a missing barrier, and an
access past an array's end."""

import numpy as np
import pytest

from compiler.ir.loops import Threads, statements
from compiler.schedule.gpu import plain
from compiler.schedule.gpu.groups import GroupPerRow
from compiler.schedule.gpu.reductions import GroupReduction
from compiler.schedule.gpu.sweep import ThreadSweep
from compiler.schedule.gpu.thread_groups import ThreadGroups
from compiler.schedule.gpu.transposes import SharedTranspose
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal
from tests.support.on_devices import checked, limited


def test_sweeps_of_every_length_around_a_block(device):
    graph = Graph()
    x = graph.input(normal(999), ["n"])
    graph.node("Concat", graph.node("Relu", x, keep=False), normal(3), axis=0)
    graph.node("Add", graph.input(normal(7, 5, 3), ["n", "m", 3]), graph.input(normal(5, 1), ["m", 1]))
    checked(graph, device, {"n": [0, 1, 255, 256, 257, 999, 4], "m": [2, 1, 3, 5, 1, 7, 0]})


def test_a_thread_takes_several_results_where_there_are_plenty(device):
    graph = Graph()
    ragged = graph.node("Mul", graph.input(normal(2053, 515)), graph.input(normal(515)))
    few = graph.node("Neg", graph.input(normal(5)))
    found = checked(graph, device)
    assert found[ragged] == [ThreadSweep(threads=256, results_per_thread=4)]
    assert found[few] == [ThreadSweep(threads=8, results_per_thread=1)]


def test_transposes_go_through_tiles(device):
    graph = Graph()
    x = graph.input(normal(2, 33, 70))
    turned = graph.node("Transpose", x, perm=[0, 2, 1], keep=False)
    wide = [
        graph.node("Transpose", graph.input(normal(20, 17, dtype=np.float64, seed=n)), keep=False) for n in range(3)
    ]
    tiled = [
        graph.node("Transpose", graph.input(normal(40, 3, 64)), perm=[2, 1, 0]),
        graph.node("Add", turned, graph.input(normal(2, 70, 33))),
        graph.node("Pad", turned, ints(0, 1, 2, 0, 3, 4)),
        graph.node("Sum", graph.input(normal(17, 20, dtype=np.float64)), *wide),
    ]
    narrow = graph.node("Transpose", graph.input(normal(3, 100)))
    found = checked(graph, limited(device))
    assert all(isinstance(found[name][0], SharedTranspose) for name in tiled)
    assert isinstance(found[narrow][0], ThreadSweep)


def test_transposes_of_ranged_sizes(device):
    graph = Graph()
    y = graph.node("Transpose", graph.input(normal(67, 41), ["m", "n"]))
    found = checked(graph, device, {"m": [0, 1, 32, 33, 600, 5], "n": [3, 700, 32, 65, 1, 0]})
    assert found[y] == [SharedTranspose(across=0)]


@pytest.mark.parametrize("is_limited", [False, True])
def test_reductions_get_groups_of_threads_that_suit_their_shapes(device, is_limited):
    graph = Graph()

    def reduced(op, shape, *axes, dtype=np.float32):
        return graph.node(op, graph.input((normal(*shape) * 3).astype(dtype)), ints(*axes))

    # For each node: the sizes that its group may have, whether the groups are interleaved, and whether there are parts.
    wanted = {
        reduced("ReduceSum", (300, 5), 1): ({1}, True, False),
        reduced("ReduceMax", (37, 33), 1): ({8}, False, False),
        reduced("ReduceMin", (3, 1001), 1, dtype=np.int32): ({64, 128}, False, False),
        reduced("ReduceMean", (301, 45), 0): ({4, 16}, True, False),
        reduced("ReduceL2", (5, 7, 19), 0, 2, dtype=np.float64): ({16}, False, False),
        reduced("ReduceL1", (70001,), 0): ({64, 256}, False, True),
        reduced("ReduceMax", (30011, 3), 0): ({16, 64}, True, True),
    }
    found = checked(graph, limited(device) if is_limited else device)
    for name, (sizes, is_interleaved, has_parts) in wanted.items():
        first, *later = found[name]
        assert first.groups.size in sizes, (name, first)
        assert (first.groups.is_interleaved, first.parts > 1) == (is_interleaved, has_parts), (name, first)
        assert len(later) == has_parts, "a second kernel combines the parts"


def test_reductions_of_ranged_sizes(device):
    graph = Graph()
    x = graph.input(normal(31, 37), ["m", "n"])
    for op, axes in ("ReduceSum", [1]), ("ReduceMax", [0]), ("ReduceL1", [0, 1]):
        graph.node(op, x, ints(*axes))
    graph.node("ArgMax", graph.node("Pad", x, ints(0, 0, 0, 1), keep=False), axis=1)
    found = checked(graph, device, {"m": [1, 9, 3000, 2, 0, 4], "n": [1, 257, 3, 5000, 4, 0]})
    assert [len(configs) for configs in found.values()][:3] == [1, 1, 2]


def test_rows_share_a_block_or_have_one_each(device):
    graph = Graph()
    groups = graph.input(normal(5, 6, 50))
    centred = graph.node("Sub", groups, graph.node("ReduceMax", groups, ints(1, 2), keep=False), keep=False)
    columns = graph.input(normal(7, 40, 3))
    scaled = graph.node("Div", columns, graph.node("ReduceL1", columns, ints(1, 2), keep=False), keep=False)
    wanted = {
        graph.node("Softmax", graph.input(normal(300, 3))): ThreadGroups(count=256, size=1),
        graph.node("LogSoftmax", graph.input(normal(37, 50))): ThreadGroups(count=32, size=8),
        graph.node("LayerNormalization", graph.input(normal(3, 2500)), normal(2500)): ThreadGroups(count=1, size=256),
    }
    others = [
        graph.node("ReduceLogSumExp", graph.input(normal(9, 100)), ints(1)),
        graph.node("Softmax", centred),
        graph.node("ReduceSum", scaled, ints(2)),
    ]
    found = checked(graph, device)
    assert {name: found[name][-1].groups for name in wanted} == wanted
    assert {type(found[name][-1]) for name in (*wanted, *others)} == {GroupPerRow}


def test_rows_that_outgrow_shared_memory_run_stage_by_stage(device):
    graph = Graph()
    fitting = graph.node("Softmax", graph.input(normal(40, 3000)))
    too_long = graph.node("Softmax", graph.input(normal(33, 4100)))
    lonely = graph.node("LayerNormalization", graph.input(normal(1, 40000)), normal(40000))
    found = checked(graph, limited(device))
    assert found[fitting] == [GroupPerRow(ThreadGroups(count=1, size=64))]
    for name in too_long, lonely:
        assert {type(config) for config in found[name]} == {GroupReduction, ThreadSweep}


def test_rows_of_ranged_sizes(device):
    graph = Graph()
    x = graph.input(normal(31, 37), ["m", "n"])
    graph.node("Softmax", x)
    graph.node("LayerNormalization", x, graph.input(normal(37), ["n"]), epsilon=0.1)
    checked(graph, device, {"m": [1, 9, 70, 2, 0], "n": [1, 257, 3, 3000, 4]})


def test_plain_loops_keep_large_arrays_in_the_arena(device, monkeypatch, recording):
    monkeypatch.setattr(plain, "_WORKSPACE_BYTES", 70 * 40 * 8)
    graph = Graph()
    x = graph.input(normal(150, 50), ["n", 50])
    graph.node("TopK", x, ints(3), outputs=2)
    graph.node("TopK", x, ints(40), outputs=2)
    graph.node("CumSum", x, np.array(1))
    graph.node("Det", graph.input(normal(3, 9, 9)))
    found = checked(graph, device, {"n": [1, 69, 70, 71, 150]})
    assert list(found.values()) == [[plain.ThreadPerTask()]] * 4
    workspaces = [[y for y in launch.kernel.outputs if "arrays" in y.name] for (launch,) in recording.launches.values()]
    assert [bool(own) for own in workspaces] == [False, True, False, True]


def threads_of(kernel):
    """How many threads a launch starts, in all of its blocks."""
    (threads,) = (each for each in statements(kernel.body) if isinstance(each, Threads))
    return threads.axis.extent * (kernel.task_loop.axis.extent if kernel.task_loop else 1)


def test_a_scatter_copies_in_parallel_and_keeps_the_order_of_its_updates(device, recording):
    graph = Graph()
    data, picks = graph.input(normal(9, 5, 14)), np.array([[3], [0], [3], [-1], [3]])
    slices = graph.node("ScatterND", data, graph.input(picks), graph.input(normal(5, 5, 14)), reduction="add")
    last_wins = graph.node("ScatterND", data, graph.input(picks), graph.input(normal(5, 5, 14, seed=1)))
    places = np.random.default_rng(0).integers(0, 5, (9, 8, 11))
    elements = graph.node(
        "ScatterElements", data, graph.input(places), graph.input(normal(9, 8, 11)), axis=1, reduction="max"
    )
    found = checked(graph, device)
    for name, tasks in {slices: 70, last_wins: 70, elements: 9}.items():
        assert [type(config) for config in found[name]] == [ThreadSweep, plain.ThreadPerTask]
        assert threads_of(recording.launches[name][1].kernel) in range(tasks, 2 * tasks)
