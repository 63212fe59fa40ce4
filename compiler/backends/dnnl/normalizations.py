"""Softmax and the normalisations. Each sees its operand as rows, or as planes of channels."""

from collections.abc import Iterator

from compiler.backends.dnnl.elementwise import eltwise_primitive
from compiler.backends.dnnl.layouts import channels_last, innermost, row_major, squeezed
from compiler.backends.dnnl.lowering import Lowering, demand, demand_elements, demand_short_sum, rule
from compiler.backends.dnnl.primitive import Eltwise, Primitive, Tensor
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.sizes import product
from compiler.ops.common import axis_of, show
from compiler.ops.normalization import softmax_axes


@rule("Softmax", "LogSoftmax")
def softmax(call: Call, region: Lowering) -> Iterator[Primitive]:
    """oneDNN is fast only along the innermost axis, so that is where the rows are put."""
    (x,), (y,) = call.given, call.results
    axes = [axis - x.rank for axis in softmax_axes(x.rank, call.options["axis"], call.options["opset"])]
    layout = innermost(region.layout(x), axes)
    rows = [product(x.shape[axis] for axis in row_major(x) if (axis in axes) == is_row) for is_row in (False, True)]
    demand_short_sum(rows[1])
    source, result = Tensor(region.read(x, layout), rows), Tensor(region.write(y, layout), rows)
    algorithm = "dnnl_softmax_accurate" if call.op == "Softmax" else "dnnl_softmax_log"
    yield Primitive("softmax", {"SRC": source}, {"DST": result}, {"algorithm": algorithm})


@rule("LayerNormalization")
def layer_normalization(call: Call, region: Lowering) -> Iterator[Primitive]:
    (x, *affine), (y, mean, inverse), epsilon = call.given, call.results, call.options["epsilon"]
    axis = axis_of(call.options["axis"], x.rank)
    rows, length = product(x.shape[:axis]), product(x.shape[axis:])
    demand_elements(length, "the length of its rows")
    demand_short_sum(length)
    inputs = {"SRC": Tensor(region.read(x), [rows, length])}
    for role, operand in zip(("SCALE", "SHIFT"), affine):
        reason = f"its scale or bias is {show(operand.shape)}; dnnl takes that of a row, {show(x.shape[axis:])}"
        demand(operand.size == product(operand.shape[axis - x.rank :]) == length, "broadcast", reason)
        inputs[role] = Tensor(region.read(operand), [length])
    outputs = {"DST": Tensor(region.write(y), [rows, length])}
    variance, widened = (Buffer(f"{inverse.name}~{n}", inverse.dtype, inverse.shape) for n in ("variance", "widened"))
    if region.is_read(mean) or region.is_read(inverse):
        outputs |= {"MEAN": Tensor(region.write(mean), [rows]), "VARIANCE": Tensor(variance, [rows])}
    yield Primitive("layer_normalization", inputs, outputs, {"epsilon": epsilon})
    if region.is_read(inverse):
        yield eltwise_primitive(Eltwise("linear", 1, epsilon), variance, widened)
        yield eltwise_primitive(Eltwise("pow", 1, -0.5), widened, region.write(inverse))


@rule("BatchNormalization")
def batch_normalization(call: Call, region: Lowering) -> Iterator[Primitive]:
    (x, *statistics), y, options = call.given, call.results[0], call.options
    demand(not options["training_mode"], "training", "its training_mode is 1; dnnl takes inference only")
    demand(x.rank > 1, "rank", f"its operand has rank {x.rank}; dnnl takes at least 2")
    demand(options["spatial"], "attribute", "its `spatial` is 0; dnnl takes statistics by channel only")
    batch, channels, plane = *x.shape[:2], product(x.shape[2:])
    is_last = squeezed(x, region.layout(x)) == squeezed(x, channels_last(x))
    layout, dims = (channels_last(x), [batch * plane, channels]) if is_last else (None, [batch, channels, plane])
    inputs = {"SRC": Tensor(region.read(x, layout), dims)}
    for role, operand in zip(("SCALE", "SHIFT", "MEAN", "VARIANCE"), statistics):
        inputs[role] = Tensor(region.read(operand), [channels])
    outputs = {"DST": Tensor(region.write(y, layout), dims)}
    yield Primitive("batch_normalization", inputs, outputs, {"epsilon": options["epsilon"]})
