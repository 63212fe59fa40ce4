"""Matrix products. They work on row-major tensors."""

from collections.abc import Iterator, Sequence

from compiler.backends.dnnl.elementwise import apply_eltwise
from compiler.backends.dnnl.fusion import Destination, fused
from compiler.backends.dnnl.layouts import row_major
from compiler.backends.dnnl.lowering import Lowering, demand, demand_elements, demand_short_sum, rule
from compiler.backends.dnnl.primitive import Eltwise, Primitive, Tensor, scaling
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.sizes import product
from compiler.ops.common import show


@rule("MatMul")
def matmul(call: Call, region: Lowering) -> Iterator[Primitive]:
    a, b = call.parts[0].given
    rank = max(a.rank, b.rank, 2)
    left, right = ((1,) * (rank - len(s)) + s for s in (a.shape, b.shape if b.rank > 1 else (*b.shape, 1)))
    is_known = all(one == other or 1 in (one, other) for one, other in zip(left[:-2], right[:-2]))
    reason = f"its operands are {show(a.shape)} and {show(b.shape)}, and only a run can tell which sizes are 1"
    demand(is_known, "broadcast", f"{reason}; dnnl must know")
    if product(right[:-2]) == 1:  # One tall matrix is faster than a stack.
        left, right = (product(left[:-1]), left[-1]), right[-2:]
    yield _product(call, region, Tensor(region.read(a), left), Tensor(region.read(b), right))


@rule("Gemm")
def gemm(call: Call, region: Lowering) -> Iterator[Primitive]:
    head = call.parts[0]
    (a, b, *addends), alpha, beta = head.given, head.options["alpha"], head.options["beta"]
    demand(a.rank == 2, "rank", f"its first factor has rank {a.rank}; dnnl takes 2")
    if addends and beta not in (0, 1):
        (c,) = addends
        addends = [Buffer(f"{head.results[0].name}~c", c.dtype, c.shape)]
        yield apply_eltwise(scaling(beta), c, addends[0], region)
    left, right = (
        Tensor(region.read(x), x.shape[::-1], [1, 0]) if head.options[option] else Tensor(region.read(x), x.shape)
        for x, option in ((a, "transA"), (b, "transB"))
    )
    first: list[Buffer | Eltwise] = [] if alpha == 1 else [scaling(alpha)]
    yield _product(call, region, left, right, first if beta == 0 else [*first, *addends])


def _product(
    call: Call, region: Lowering, left: Tensor, right: Tensor, first: Sequence[Buffer | Eltwise] = ()
) -> Primitive:
    (*batch, rows, k), (*others, _, columns) = left.dims, right.dims
    demand_elements(k, "the inner size of its product")
    demand_short_sum(k)
    batch = [other if one == 1 else one for one, other in zip(batch, others)]
    channel = -1 if call.parts[0].given[1].rank > 1 else None
    into = Destination(row_major(call.results[0]), [*batch, rows, columns], channel, [*[1] * len(batch), 1, columns])
    settings = {"weights": "PACKED_ONCE"} if right.buffer in call.constants else {}
    return fused(Primitive("matmul", {"SRC": left, "WEIGHTS": right}, {}, settings), call, region, into, first)
