"""The value of an input that decides a shape, such as Reshape's. Where it is data, the host reads it in each run."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import Buffer, Const, Expr, cast, index, maximum, minimum
from compiler.ir.origins import Origin
from compiler.ir.sizes import Dim, Size, Term, largest
from compiler.ir.tensor import Malformed, Unsupported, compute, read_size, trace
from compiler.limits import OPEN
from compiler.ops.registry import call_of
from compiler.transform import GraphBuilder
from compiler.transform.symbolic import as_size, is_small, points


class Known:
    """Values for one graph. What has been read once is the same size wherever it is used."""

    def __init__(self, graph: GraphBuilder) -> None:
        self._graph = graph
        self._read: ChainMap[Expr, Dim] = ChainMap()

    def within(self, graph: GraphBuilder) -> "Known":
        """What a subgraph reads may not have been read once it is over."""
        inner = Known(graph)
        inner._read = self._read if graph is self._graph else self._read.new_child()
        return inner

    def value(
        self, tensor: Buffer, label: str, origins: tuple[Origin, ...], bound: int | None, is_start: bool = False
    ) -> Any:
        """A number or a size, or a tuple of them. A number that is read must lie in `0..bound`, if there is a bound.

        It is typically what gives the largest result: its greatest, or if a part starts there, the nearest to 0."""
        if tensor.rank > 1:
            raise Malformed(f"{tensor.name!r} decides a shape, so its rank must be 0 or 1, but is {tensor.rank}")
        if tensor in self._graph.constants:
            return _plain(self._graph.constants[tensor])
        if not is_small(tensor.size):
            raise Unsupported(f"{tensor.name!r} decides a shape, so it must be a constant; fix it through `constants`")
        values = np.empty(tensor.type.max_shape, object)
        for at, element in zip(points(tensor.shape), self._graph.elements(tensor)):
            size: Any = element.value if isinstance(element, Const) else as_size(element)
            if size is None or (bound is not None and isinstance(size, Term) and largest(size) >= OPEN // 64):
                size = self._learn(tensor, at, element, label, origins, bound, is_start)
            values[at] = size
        return _plain(values)

    def narrowed(self, tensor: Buffer, loose: Sequence[Size], bound: int, origins: tuple[Origin, ...]) -> Buffer:
        """The tensor with each `loose` size learnt anew, so that a run checks it and what follows can count on it."""
        dims = {size: Dim(f"{tensor.name}#bounded{n}", 0, bound, bound) for n, size in enumerate(loose)}

        def narrow(x: Buffer) -> Buffer:
            learnt = {size: read_size(index(size), dim) for size, dim in dims.items()}
            return compute([learnt.get(size, size) for size in x.shape], lambda i: x[i])

        return self._graph.define("CheckBound", narrow, [tensor], f"{tensor.name}~bounded", origins)[0]

    def _learn(
        self,
        tensor: Buffer,
        at: tuple[int, ...],
        element: Expr,
        label: str,
        origins: tuple[Origin, ...],
        bound: int | None,
        is_start: bool,
    ) -> Size:
        if tensor.dtype.is_float:
            raise Unsupported(f"{tensor.name!r} decides a shape, so it must be a constant; fix it through `constants`")
        earlier = self._read.get(element)
        if earlier and (bound is None or earlier.high <= bound):
            return earlier
        least, most = (min(max(each, -OPEN), OPEN) for each in self._graph.value_range(element))
        low, high = (least, most) if bound is None else (0, bound)
        typical = min(max(low, 0), high) if is_start else high
        dim = self._read[element] = Dim(f"{label}#{tensor.name}{list(at)}", low, high, typical)

        def read(x: Buffer) -> Buffer:
            whole = cast(x[at], DType.INT64)
            read_size(minimum(maximum(whole, low), high) if bound is None else whole, dim)
            return compute([], lambda _: index(dim))

        call = call_of("ReadSize", trace(read, [tensor.type]), [tensor], {}, [f"{dim.name}~read"], origins)
        self._graph.add(replace(call, host_duty="reads a size"))
        return dim


def _plain(values: Array) -> Any:
    return tuple(values.tolist()) if values.ndim else values.item()
