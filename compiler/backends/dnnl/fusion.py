"""Fuses the calls after a convolution or a matrix product into its primitive, as post-ops:

    activation(product + addend + addend)

An addend with a value for each channel becomes the primitive's bias, if it has none yet. One with a value for each
element is a residual. If nothing reads that later, the primitive adds to it in place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compiler.backends.dnnl.elementwise import ACTIVATIONS, REPAIRED, apply_eltwise, covers
from compiler.backends.dnnl.layouts import Layout, extent
from compiler.backends.dnnl.lowering import RULES, Lowering, demand, rule
from compiler.backends.dnnl.primitive import Addition, Eltwise, PostOp, Primitive, Tensor
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.pattern import OneOf, Op, Pattern, Value
from compiler.ir.sizes import Size
from compiler.ops.common import show

_SWISH = Eltwise("swish", 1)


def _swish(x: Pattern) -> Pattern:
    return Op("Mul", x, Op("Sigmoid", x))


def _with_post_ops(*heads: str) -> Pattern:
    head = OneOf(*(Op(op, name="head") for op in heads))
    once = Op("Add", head, Value("first addend"), name="first sum")
    twice = Op("Add", once, Value("second addend"), name="second sum")
    sums: tuple[Pattern, ...] = (head, once, twice)
    return OneOf(once, twice, *(Op(op, OneOf(*sums)) for op in ACTIVATIONS if op not in REPAIRED), *map(_swish, sums))


PATTERNS = {
    "conv_post_ops": _with_post_ops("Conv"),
    "matmul_post_ops": _with_post_ops("MatMul", "Gemm"),
    "swish": _swish(Value("x")),
}


@rule("conv_post_ops", "matmul_post_ops")
def with_post_ops(call: Call, region: Lowering) -> Iterator[Primitive]:
    return RULES[call.parts[0].op](call, region)


@rule("swish")
def swish(call: Call, region: Lowering) -> Iterator[Primitive]:
    yield apply_eltwise(_SWISH, call.given[0], call.results[0], region)


@dataclass(frozen=True)
class Destination:
    """How a primitive sees its result. `channel` is the axis along which a bias runs, if the result has it."""

    layout: Layout
    dims: Sequence[Size]
    channel: int | None
    bias_dims: Sequence[Size]
    takes_residuals: bool = True

    def tensor(self, buffer: Buffer) -> Tensor:
        is_row_major = list(self.layout) == sorted(self.layout)
        return Tensor(buffer, self.dims, None if is_row_major else [len(self.dims) + axis for axis in self.layout])

    def per_channel(self, buffer: Buffer) -> Tensor:
        return Tensor(buffer, [buffer.size if axis == self.channel else 1 for axis in range(-len(self.dims), 0)])


def fused(
    primitive: Primitive, call: Call, region: Lowering, into: Destination, first: Sequence[Buffer | Eltwise] = ()
) -> Primitive:
    """Completes `primitive`, which computes the call's first part. `first` and then the other parts become post-ops."""
    product, y = call.parts[0].results[0], call.results[0]
    inputs, settings, post_ops = dict(primitive.inputs), dict(primitive.settings), list[PostOp]()
    for step in (*first, *_post_op_steps(call)):
        if isinstance(step, Eltwise):
            settings |= step.settings
            if not step.only_clamps:
                post_ops.append(step)
        elif not post_ops and "BIAS" not in inputs and _is_per_channel(step, product, into.channel):
            inputs["BIAS"] = Tensor(region.read(step), into.bias_dims)
        elif step.size == 1 or _is_per_channel(step, product, into.channel):
            post_ops.append(Addition(into.per_channel(region.read(step))))
        else:
            shapes = f"it adds {show(step.shape)} to {show(product.shape)}"
            is_residual = covers(step, product) and covers(product, step)
            demand(is_residual, "broadcast", f"{shapes}; dnnl adds one value, or one for each channel or element")
            demand(into.takes_residuals, "post_op", f"{shapes}; oneDNN is slow to fuse that with these groups")
            # A bias that is not constant may be the caller's, and then unaligned, on which the sum for SSE4.1 faults.
            is_aligned = "BIAS" not in inputs or inputs["BIAS"].buffer in call.constants
            in_place = not post_ops and is_aligned and region.overwrite(step, call, into.layout)
            post_ops.append(Addition(None if in_place else into.tensor(region.read(step, into.layout))))
    outputs = {"DST": into.tensor(region.write(y, into.layout))}
    return replace(primitive, inputs=inputs, outputs=outputs, settings=settings, post_ops=post_ops)


def _post_op_steps(call: Call) -> Iterator[Buffer | Eltwise]:
    """Yields the addends and the activation that follow the call's first part."""
    for before, part in zip(call.parts, call.parts[1:]):
        if part.op == "Add":
            yield next(x for x in part.given if x is not before.results[0])
        else:
            yield _SWISH if call.parts[-1].op == "Mul" else ACTIVATIONS[part.op](part)
            return


def _is_per_channel(addend: Buffer, y: Buffer, channel: int | None) -> bool:
    return channel is not None and addend.size == extent(addend, channel) == y.shape[channel]
