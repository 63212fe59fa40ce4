"""Convolutions and pools. They work with the channels last."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.backends.dnnl.fusion import Destination, fused
from compiler.backends.dnnl.layouts import channels_last
from compiler.backends.dnnl.lowering import Lowering, demand, demand_elements, demand_short_sum, rule
from compiler.backends.dnnl.primitive import Primitive, Setting, Tensor
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.sizes import Size, bounds, greatest, largest, never_negative, product
from compiler.ops.common import axes_of, show

_MOST_AVERAGED = 256  # oneDNN's relative error grows by about 1e-8 for each term, four times as fast as onnxruntime's.


@dataclass(frozen=True)
class _Axis:
    """`after` is how far the last window reaches beyond the image, and is negative if it ends short of the edge.
    `padding` is what the node asks for there."""

    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    padding: int

    @property
    def span(self) -> int:
        """The fewest elements of the image that the window can span."""
        return (bounds(self.taps)[0] - 1) * self.dilation + 1


def _axes(call: Call, kernel: Sequence[Size], image: Buffer, windows: Buffer) -> list[_Axis]:
    """Returns the geometry of each spatial axis. `windows` has an element for each position of the kernel on `image`.

    For ConvTranspose, `windows` is the operand and `image` the result. The padding follows from their shapes, which
    already reflect `ceil_mode`, `output_padding` and `output_shape`."""
    rank, options, mode = len(kernel), call.options, call.options["auto_pad"] or "NOTSET"
    demand(rank <= 3, "rank", f"its window has {rank} axes; dnnl takes 1 to 3")
    x, y = call.given[0], call.results[0]
    demand_elements(x.shape[1] * product(kernel), "the size of its window, with the channels,")
    is_implied = mode.startswith("SAME") or options.get("output_shape")
    pads = options["pads"] if options["pads"] and mode == "NOTSET" and not is_implied else [0] * 2 * rank

    def along(axis: int) -> _Axis:
        stride, dilation = ((options[name] or [1] * rank)[axis] for name in ("strides", "dilations"))
        if not never_negative(x.shape[2 + axis] * stride - y.shape[2 + axis]):  # An empty image could have a result.
            demand_elements(x.shape[2 + axis], "a side of its image")
        excess = (windows.shape[2 + axis] - 1) * stride + (kernel[axis] - 1) * dilation + 1 - image.shape[2 + axis]
        total = greatest(excess + (options.get("output_padding") or [0] * rank)[axis], 0)
        before = (total + (mode != "SAME_UPPER")) // 2 if is_implied else pads[axis]
        return _Axis(kernel[axis], stride, dilation, before, excess - before, pads[rank + axis])

    axes = [along(axis) for axis in range(rank)]
    spans = [axis.span for axis in axes]
    reason = f"its pads are {show(pads)}, and its window spans {show(spans)}; dnnl takes pads that are smaller"
    demand(all(pad < span for pad, span in zip(pads, spans * 2)), "padding", reason)
    return axes


def _geometry(axes: Sequence[_Axis]) -> dict[str, Setting]:
    return {
        "strides": [axis.stride for axis in axes],
        "gaps": [axis.dilation - 1 for axis in axes],
        "before": [axis.before for axis in axes],
        "after": [greatest(axis.after, 0) for axis in axes],
    }


def _image(buffer: Buffer, dims: Sequence[Size]) -> Tensor:
    return Tensor(buffer, dims, [0, *range(2, len(dims)), 1])


@rule("Conv")
def conv(call: Call, region: Lowering) -> Iterator[Primitive]:
    head = call.parts[0]
    (x, w, *_), (y,) = head.given, head.results
    weights = _grouped(region.read(w), head.options["group"])
    yield _convolution("convolution", call, region, weights, _axes(head, w.shape[2:], x, y))


@rule("ConvTranspose")
def conv_transpose(call: Call, region: Lowering) -> Iterator[Primitive]:
    """No pattern starts with ConvTranspose, since oneDNN runs its post-ops far more slowly than separate primitives."""
    (x, w, *_), (y,) = call.given, call.results
    axes = _axes(call, w.shape[2:], y, x)
    for axis in axes:
        is_within = -axis.stride < bounds(axis.after)[0] and max(map(largest, (axis.before, axis.after))) < axis.span
        found = f"its result crops {axis.before} and {axis.after} from the ends of an axis"
        demand(is_within, "padding", f"{found}; dnnl takes {1 - axis.stride} to {axis.span - 1}")
    given = _grouped(region.read(w), call.options["group"])
    first = (
        len(given.dims) - w.rank
    )  # ONNX has the input channels at this axis and then the outputs. oneDNN swaps them.
    order = [*range(first), first + 1, first, *range(first + 2, len(given.dims))]
    yield _convolution("deconvolution", call, region, Tensor(w, [given.dims[axis] for axis in order], order), axes)


def _grouped(w: Buffer, groups: int) -> Tensor:
    return Tensor(w, w.shape if groups == 1 else [groups, w.shape[0] // groups, *w.shape[1:]])


def _convolution(kind: str, call: Call, region: Lowering, weights: Tensor, axes: Sequence[_Axis]) -> Primitive:
    head = call.parts[0]
    (x, w, *bias), (y,) = head.given, head.results
    inputs = {"SRC": _image(region.read(x, channels_last(x)), x.shape), "WEIGHTS": weights}
    if bias:
        inputs["BIAS"] = Tensor(region.read(bias[0]), y.shape[1:2])
    packing = "PACKED_ONCE" if w in call.constants else "PACKED_EACH_RUN"
    settings = {"algorithm": f"dnnl_{kind}_direct", **_geometry(axes), "weights": packing}
    groups = head.options["group"]
    demand_short_sum(x.shape[1] // groups * product(w.shape[2:]))
    is_plain = groups == 1 or (groups == x.shape[1] == y.shape[1] and len(axes) == 2)
    into = Destination(channels_last(y), y.shape, 1 - y.rank, y.shape[1:2], takes_residuals=is_plain)
    return fused(Primitive(kind, inputs, {}, settings), call, region, into)


@rule("MaxPool", "AveragePool")
def pool(call: Call, region: Lowering) -> Iterator[Primitive]:
    demand(len(call.results) == 1, "indices", "it gives the indices of its maxima; dnnl gives only the maxima")
    (x,), (y,), options = call.given, call.results, call.options
    axes = _axes(call, options["kernel_shape"], x, y)
    dilated = f"its dilations are {show(axis.dilation for axis in axes)}"
    demand(all(axis.dilation == 1 for axis in axes), "dilation", f"{dilated}; oneDNN is fast only without")
    algorithm = "max" if call.op == "MaxPool" else "avg_exclude_padding"
    if options.get("count_include_pad"):
        algorithm = "avg_include_padding"
        hangs_over = any(largest(axis.after) > axis.padding for axis in axes)
        reason = "ceil_mode lets a window hang over the padding, and with count_include_pad oneDNN would count that too"
        demand(not hangs_over, "ceil_mode", reason)
    yield _pooling(algorithm, call, region, axes, x.shape, y.shape)


@rule("ReduceMean")
def mean_of_image(call: Call, region: Lowering) -> Iterator[Primitive]:
    """PyTorch exports a global pool as a ReduceMean. Tensors of a rank below 4 are declined, being seldom images."""
    rank, axes = call.given[0].rank, call.options["axes"]
    along = sorted(axes_of(() if axes is None else axes, rank))
    reason = f"its axes are {show(along)} of rank {rank}; dnnl takes all after the first two, of rank 4 or more"
    demand(rank >= 4 and along == list(range(2, rank)), "attribute", reason)
    return global_pool(call, region)


@rule("GlobalMaxPool", "GlobalAveragePool")
def global_pool(call: Call, region: Lowering) -> Iterator[Primitive]:
    """The image becomes one column, since oneDNN unrolls a window's width and loops over its height."""
    (x,) = call.given
    demand(x.rank > 2, "rank", f"its operand has rank {x.rank}; dnnl takes at least 3")
    outer, count = x.shape[:2], product(x.shape[2:])
    demand_elements(count, "the size of its image")
    algorithm = "max" if call.op == "GlobalMaxPool" else "avg_include_padding"
    axes = [_Axis(taps, 1, 1, 0, 0, 0) for taps in (count, 1)]
    yield _pooling(algorithm, call, region, axes, [*outer, count, 1], [*outer, 1, 1])


def _pooling(
    algorithm: str, call: Call, region: Lowering, axes: Sequence[_Axis], given: Sequence[Size], pooled: Sequence[Size]
) -> Primitive:
    (x,), (y,), taps = call.given, call.results, largest(product(axis.taps for axis in axes))
    reason = f"it averages up to {taps} numbers; oneDNN's one running sum drifts above {_MOST_AVERAGED}"
    demand(algorithm == "max" or taps <= _MOST_AVERAGED, "accuracy", reason)
    source, result = _image(region.read(x, channels_last(x)), given), _image(region.write(y, channels_last(y)), pooled)
    settings = {"algorithm": f"dnnl_pooling_{algorithm}", "kernel": [axis.taps for axis in axes], **_geometry(axes)}
    return Primitive("pooling", {"SRC": source}, {"DST": result}, settings)
