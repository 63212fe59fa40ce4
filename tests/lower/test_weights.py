"""A weight is stored once, and no wider than it needs to be."""

import json

import ml_dtypes
import numpy as np
import pytest

from tests.support.decoders import quantised
from tests.support.expecting import ints
from tests.support.graphs import Graph, normal, parse
from tests.support.kernels import runnable
from tests.support.quantised import codes
from tests.support.running import assert_right, assert_same, bundle, loaded, oracle, placement_in

ROWS, WIDTH = 1000, 64
TIED = """(int64[N] ids) => (float[N, V] logits) {
    x = Gather(table, ids)
    head = Transpose(table)
    logits = MatMul(x, head)
}"""


def weights_bytes(model, feeds, **spec):
    """The library must also be right."""
    want = oracle(model, feeds)
    with bundle(model, **spec) as out, loaded(out) as library:
        assert_same(dict(zip(want, library.run(list(want), feeds))), want)
        return json.loads((out / "manifest.json").read_bytes())["memory"]["weights_bytes"]


def test_a_tied_embedding_is_read_from_the_packed_copy():
    table = normal(ROWS, WIDTH)
    assert weights_bytes(parse(TIED, table=table), {"ids": np.arange(ROWS)}) < 1.1 * table.nbytes


def test_rows_that_the_product_leaves_out_are_still_gathered():
    text = TIED.replace("logits = MatMul(x, head)", "y = MatMul(x, head) logits = Slice(y, start, end, axis)")
    model = parse(text, table=normal(ROWS, WIDTH), start=ints(0), end=ints(500), axis=ints(1))
    assert_right(model, {"ids": np.arange(ROWS)})


def test_a_tied_embedding_of_4_bits_is_stored_once():
    graph, (table, scales) = Graph(), quantised(ROWS, 256)
    rows = graph.node("Reshape", table, ints(ROWS, -1), keep=False)
    x = graph.node("com.microsoft.GatherBlockQuantized", rows, graph.input(np.arange(ROWS)), scales, block_size=32)
    graph.node("com.microsoft.MatMulNBits", x, "w0", "w2", K=256, N=ROWS, block_size=32)
    assert weights_bytes(graph.model(), graph.feeds) < 1.1 * (table.nbytes + scales.nbytes)


def test_a_gather_widens_only_the_rows_that_it_takes():
    graph, table = Graph(), codes(np.int8, ROWS, WIDTH)
    floats = graph.node("DequantizeLinear", table, normal(ROWS), axis=0, keep=False)
    graph.node("Gather", floats, graph.input(ints(3, -1, 500)))
    assert weights_bytes(graph.model(), graph.feeds) < 1.2 * table.nbytes


@pytest.mark.parametrize(("last", "share"), [(1, 0.5), (1 + 2**-20, 1)])
def test_a_product_of_few_rows_stores_its_weight_in_16_bits_only_if_that_is_exact(last, share):
    table = normal(ROWS, WIDTH).astype(ml_dtypes.bfloat16).astype(np.float32)
    table[-1, -1] = last
    feeds = {"ids": ints(ROWS - 1, 7)}
    assert weights_bytes(parse(TIED, table=table), feeds) == pytest.approx(share * table.nbytes, 0.1)


def test_a_product_that_always_has_many_rows_keeps_its_weight_in_32_bits():
    table = normal(WIDTH, ROWS).astype(ml_dtypes.bfloat16).astype(np.float32)
    model = parse(f"(float[batch, 17, {WIDTH}] x) => (float[batch, 17, N] y) {{ y = MatMul(x, table) }}", table=table)
    assert weights_bytes(model, {"x": normal(1, 17, WIDTH)}) == pytest.approx(table.nbytes, 0.1)


def test_products_that_round_the_same_operand_do_so_once():
    graph = Graph()
    x = graph.input(normal(3, 64))
    for seed in range(2):
        graph.node(
            "com.microsoft.MatMulNBits", x, *quantised(32, 64, seed=seed), K=64, N=32, block_size=32, accuracy_level=4
        )
    with bundle(graph.model()) as out:
        first, second = placement_in(out).nodes
        launches = {kernel.name: kernel.launches for kernel in placement_in(out).kernels}
    assert [launches[name] for name in second.kernels[:2]] == [1, 1] and first.kernels[:2] == second.kernels[:2]


def test_a_run_of_few_rows_is_right_without_staging():
    graph = Graph()
    x, keys = graph.input(normal(9, 70), ["M", 70]), graph.input(normal(75, 70), ["N", 70])
    graph.node("Gemm", x, keys, transB=1)
    graph.node("MatMul", x, graph.node("Cast", normal(70, 75, dtype=np.float16), to=1, keep=False))
    others = [{x: normal(rows, 70), keys: normal(count, 70)} for rows, count in ((1, 75), (3, 2), (4, 130))]
    placement = assert_right(graph.model(), graph.feeds, *others)
    assert all("by each task" in kernel.schedule for kernel in placement.kernels)


def test_a_tied_embedding_of_bytes_is_stored_once_although_some_of_it_would_spill():
    text = """(int64[N] ids, uint8[1, 64] x) => (int8[N, 64] rows, int32[1, V] logits) {
        rows = Gather(table, ids)
        head = Transpose(table)
        logits = MatMulInteger(x, head)
    }"""
    table = codes(np.int8, ROWS, WIDTH) // 4
    table[5, :2] = 100
    feeds, target = {"ids": np.arange(ROWS), "x": codes(np.uint8, 1, WIDTH) // 2}, runnable("x86-64-v3").describe()
    assert weights_bytes(parse(text, table=table), feeds, target=target) < 1.1 * table.nbytes
