from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer
from compiler.ir.loops import LoopFunction, Store
from compiler.ir.sizes import Dim
from compiler.ir.steps import Repeat
from compiler.link.memory import plan_memory


def buffer(name, length=64):
    return Buffer(str(name), DType.UINT8, (length,))


def step(output, *inputs):
    return LoopFunction("step", (output,), tuple(Store(output[0], x[0]) for x in inputs))


def test_a_chain_needs_two_buffers_at_their_largest():
    chain = [buffer(n, Dim("n", 1, 640, 1)) for n in range(10)]
    plan = plan_memory(tuple(map(step, chain[1:], chain)), elsewhere={"0", "9"})
    assert (plan.bytes, len(plan.offsets)) == (2 * 640, 8)


def test_what_a_loop_reads_outlives_its_last_reader_in_the_body():
    before, first, second = buffer("before"), buffer("first"), buffer("second")
    loop = Repeat(TRUE, Dim("trip", 0, 9, 9), (step(first, before), step(second, first)), ())
    assert len(set(plan_memory((step(before), loop), elsewhere=()).offsets.values())) == 3


@given(st.lists(st.tuples(st.integers(0, 500), st.sets(st.integers(1, 6), max_size=3)), min_size=2, max_size=30))
def test_buffers_that_live_together_never_overlap(recipe):
    buffers = [buffer(n, length) for n, (length, _) in enumerate(recipe)]
    sources = [[n - back for back in backs if back <= n] for n, (_, backs) in enumerate(recipe)]
    plan = plan_memory(tuple(step(y, *(buffers[n] for n in xs)) for y, xs in zip(buffers, sources)), elsewhere=())
    spans = [range(plan.offsets[x.name], plan.offsets[x.name] + x.size) for x in buffers]
    assert all(span.start % 64 == 0 and span.stop <= plan.bytes for span in spans)
    for early, late in combinations(range(len(buffers)), 2):
        if any(early in xs for xs in sources[late:]):
            assert set(spans[early]).isdisjoint(spans[late])
