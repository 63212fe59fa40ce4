"""One primitive of oneDNN, and the routine that hands it to the support code. support/problem.h is its form in C."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_lowercase
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.sizes import Size, largest
from compiler.placement import Routine

_WIDEST_BLOCK = 64  # Four vectors of AVX-512.

Setting: TypeAlias = str | float | Sequence[Size]


@dataclass(frozen=True)
class Tensor:
    """A view of a buffer with the dimensions `dims`. `order` lists the axes as they lie in memory, outermost first."""

    buffer: Buffer
    dims: Sequence[Size]
    order: Sequence[int] | None = None

    @property
    def tag(self) -> str:
        return "".join(ascii_lowercase[axis] for axis in self.order or range(len(self.dims)))


class Eltwise(NamedTuple):
    """One of oneDNN's elementwise functions, as in `dnnl_eltwise_relu`, and then perhaps a clamp between two bounds.

    The support code does the clamping, since oneDNN's own would turn a NaN into a bound."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0
    bounds: tuple[float, float] | None = None

    @property
    def only_clamps(self) -> bool:
        return self._replace(bounds=None) == scaling(1)

    @property
    def settings(self) -> dict[str, Setting]:
        return {"clamps": "true", "low": self.bounds[0], "high": self.bounds[1]} if self.bounds else {}


def scaling(factor: float) -> Eltwise:
    """Returns the function `factor * x`. Its offset is -0.0, since adding +0.0 would change the sign of a zero."""
    return Eltwise("linear", factor, -0.0)


@dataclass(frozen=True)
class Addition:
    """A post-op that adds `addend`, or the destination's previous content if `addend` is None."""

    addend: Tensor | None = None


PostOp: TypeAlias = Eltwise | Addition


@dataclass(frozen=True)
class Primitive:
    """Tensors are keyed by their roles, as in `DNNL_ARG_SRC`, and `settings` by the fields of a `problem` in C."""

    kind: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    post_ops: Sequence[PostOp] = ()

    def routine(self, name: str, calls: Sequence[Call]) -> Routine:
        addends = {f"ADDEND({n})": op.addend for n, op in enumerate(self.post_ops) if isinstance(op, Addition)}
        read = {f"DNNL_ARG_{role}": x for role, x in self.inputs.items()} | {r: x for r, x in addends.items() if x}
        written = {f"DNNL_ARG_{role}": y for role, y in self.outputs.items()}
        outputs = [y.buffer for y in written.values()]
        inputs = [x.buffer for x in read.values()] + (outputs if Addition() in self.post_ops else [])

        printer = _Printer([*inputs, *outputs])
        code = printer.problem(self, read | written)
        return Routine(
            name=name,
            code=code,
            inputs=inputs,
            outputs=outputs,
            calls=calls,
            sizes=list(printer.sizes),
            keeps_bytes=self._packed_bytes(),
            description=self._description(),
        )

    def _packed_bytes(self) -> int:
        """Estimates the size of the packed weights, whose output channels are padded to whole blocks."""
        if "weights" not in self.settings:
            return 0
        channels = max(largest(self.outputs["DST"].dims[-1 if self.kind == "matmul" else 1]), 1)
        return self.inputs["WEIGHTS"].buffer.type.max_bytes // channels * (channels + -channels % _WIDEST_BLOCK)

    def _description(self) -> str:
        names = ", ".join(op.name if isinstance(op, Eltwise) else "add" if op.addend else "sum" for op in self.post_ops)
        post_ops = f", with the post-ops {names}" if names else ""
        clamps = " A pass of our own then clamps the result." if "clamps" in self.settings else ""
        return f"oneDNN's {self.kind}, from {self.inputs['SRC'].tag} to {self.outputs['DST'].tag}{post_ops}.{clamps}"


class _Printer:
    """Prints a primitive as C. `sizes` collects the sizes that only a run knows, with their places in `call->sizes`."""

    def __init__(self, args: Sequence[Buffer]) -> None:
        self._args = args
        self.sizes: dict[Size, int] = {}

    def problem(self, primitive: Primitive, tensors: Mapping[str, Tensor]) -> str:
        lines = [f".kind = dnnl_{primitive.kind},"]
        lines += [f".{name} = {self._setting(value)}," for name, value in primitive.settings.items()]
        lines += [".tensors = {", *(f"    {self._tensor(role, x)}," for role, x in tensors.items()), "},"]
        if primitive.post_ops:
            lines.append(f".post_ops = {{{', '.join(map(self._post_op, primitive.post_ops))}}},")
        if self.sizes:
            lines.append(f".size_count = {len(self.sizes)},")
        return "\n    ".join(["return kiln_dnnl_run(call, &(problem){", *lines]) + "\n});"

    def _tensor(self, role: str, x: Tensor) -> str:
        return f'{{{role}, call->args[{self._args.index(x.buffer)}], "{x.tag}", {self._list(x.dims)}}}'

    def _post_op(self, op: PostOp) -> str:
        if isinstance(op, Eltwise):
            return f"{{dnnl_eltwise, dnnl_eltwise_{op.name}, {_number(op.alpha)}, {_number(op.beta)}}}"
        return "{dnnl_binary, dnnl_binary_add}" if op.addend else "{dnnl_sum}"

    def _setting(self, value: Setting) -> str:
        if isinstance(value, int | float):
            return _number(value)
        return value if isinstance(value, str) else self._list(value)

    def _list(self, sizes: Sequence[Size]) -> str:
        return f"{{{', '.join(map(self._size, sizes))}}}"

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return f"call->sizes[{self.sizes.setdefault(size, len(self.sizes))}]"


def _number(value: float) -> str:
    return f"{np.float32(value)!s}f" if math.isfinite(value) else str(value).replace("inf", "INFINITY").upper()
