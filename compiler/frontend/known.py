"""The value of an input that decides a shape, such as Reshape's. Where it is data, the host reads it in each run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.frontend.site import Site
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import Buffer, Const, Expr, Load, below, cast, index, maximum, minimum
from compiler.ir.origins import Origin
from compiler.ir.sizes import Dim, OpenDim, Size, Term, is_open, is_unbounded
from compiler.ir.tensor import TYPICAL_DATA_SIZE, Malformed, Unsupported, compute, read_size, trace
from compiler.ir.traverse import find
from compiler.limits import OPEN
from compiler.ops.registry import call_of
from compiler.transform import GraphBuilder
from compiler.transform.symbolic import as_size, is_small, points

_FRACTIONAL = ("scales", "start", "limit", "delta")  # Resize and Range take these as floats.
_LARGER_WITH = ("ends", "K", "split")  # With these, the operand limits the result, which is largest if they are.


def shape_value(graph: GraphBuilder, tensor: Buffer, site: Site, bound: int | None, role: str = "") -> Any:
    """The tensor's value as a number or a size, or a tuple of them. `role` is the input's name in ONNX.

    An integer that is data becomes a data-dependent size, which must lie in `0..bound` if there is a bound. A float
    that is neither a constant nor a size stays an expression, which may load from the tensor."""
    if tensor.rank > 1:
        raise Malformed(f"{tensor.name!r} decides a shape, so its rank must be 0 or 1, but is {tensor.rank}")
    if tensor in graph.constants:
        return _as_python(graph.constants[tensor])
    not_constant = f"{tensor.name!r} decides a shape, so it must be a constant; fix it through `constants`"
    if not is_small(tensor.size):
        raise Unsupported(not_constant)

    def data_dependent_size(at: tuple[int, ...], element: Expr) -> Dim:
        earlier = graph.sizes_read.get(element)
        if earlier and (bound is None or earlier.high <= bound):
            return earlier
        name = f"{site.names[0]}#{tensor.name}{list(at)}"
        dim = graph.sizes_read[element] = _dim_for(graph, element, name, bound, role)

        def read(x: Buffer) -> Buffer:
            whole = cast(x[at], DType.INT64)
            read_size(minimum(maximum(whole, dim.low), dim.high) if bound is None else whole, dim)
            return compute([], lambda _: index(dim))

        call = call_of("ReadSize", trace(read, [tensor.type]), [tensor], {}, [f"{dim.name}~read"], site.origins)
        graph.add(replace(call, host_duty="reads a size"))
        return dim

    values = np.empty(tensor.type.max_shape, object)
    for at, element in zip(points(tensor.shape), graph.elements(tensor)):
        checks: list[Expr] = []
        size: Any = element.value if isinstance(element, Const) else as_size(element, checks)
        if tensor.dtype.is_float and (size is None or (role == "scales" and isinstance(size, Term))):
            if role not in _FRACTIONAL:
                raise Unsupported(not_constant)
            size = tensor[at] if find(element, Load) else element
        elif size is None or (bound is not None and isinstance(size, Term) and is_unbounded(size)):
            size = data_dependent_size(at, element)
            if role not in ("starts", "ends"):  # The number is clamped as it is read, which only a Slice cannot notice.
                unclamped = below(size, OPEN) & below(-OPEN, size)
                graph.require_of_next([unclamped], f"a number that decides a size must be below {OPEN} in magnitude")
        else:
            graph.require_of_next(checks, "a size is too large for the model's own arithmetic on it")
        values[at] = size
    return _as_python(values)


def _dim_for(graph: GraphBuilder, element: Expr, name: str, bound: int | None, role: str) -> Dim:
    if bound is not None:
        return Dim(name, -1 if role == "shape" else 0, bound, 0 if role == "starts" else bound)
    low, high = (min(max(each, -OPEN), OPEN) for each in graph.value_range(element))
    is_limited = max(-low, high) < OPEN // 64 and not any(map(is_open, element.variables))
    usual = 0 if role == "starts" else high if is_limited or role in _LARGER_WITH else TYPICAL_DATA_SIZE
    return (Dim if is_limited else OpenDim)(name, low, high, min(max(usual, low), high))


def with_checked_bound(graph: GraphBuilder, x: Buffer, loose: Sequence[Size], bound: int, origin: Origin) -> Buffer:
    """A copy of `x` in which each `loose` size is a new data-dependent size, which a run checks against `bound`."""
    dims = {size: Dim(f"{x.name}#bounded{n}", 0, bound, bound) for n, size in enumerate(loose)}

    def narrow(given: Buffer) -> Buffer:
        checked = {size: read_size(index(size), dim) for size, dim in dims.items()}
        return compute([checked.get(size, size) for size in given.shape], lambda i: given[i])

    return graph.define("CheckBound", narrow, [x], f"{x.name}~bounded", (origin,))[0]


def _as_python(values: Array) -> Any:
    return tuple(values.tolist()) if values.ndim else values.item()
