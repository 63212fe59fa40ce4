"""Operators and short chains in the shapes of real models, for `cliffs.py`.

Convolutions before and after a chain give it the channels-last layout that it has inside a network.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tests.support.graphs import Graph, normal

Chain = Callable[[Graph], object]
Step = Callable[[Graph, str], str]


def weight(*shape: int) -> np.ndarray:
    return normal(*shape, seed=1) / np.float32(np.prod(shape[1:]) ** 0.5)


def conv(graph: Graph, x: str, channels: int, filters: int, kernel: tuple[int, ...], group: int = 1, **options) -> str:
    pads = [size // 2 for size in kernel] * 2
    w = weight(filters, channels // group, *kernel)
    return graph.node("Conv", x, w, normal(filters), group=group, pads=pads, keep=False, **options)


def inside_network(step: Step, channels: int, *pixels: int, results: int = 0) -> Chain:
    """`step` takes this many channels, and gives as many unless `results` says otherwise."""

    def chain(graph: Graph) -> None:
        point = (1,) * len(pixels)
        x = conv(graph, graph.input(normal(1, 4, *pixels)), 4, channels, point)
        graph.node("Conv", step(graph, x), weight(4, results or channels, *point))

    return chain


def operator(op: str, *operands: object, **attributes: object) -> Step:
    return lambda graph, x: graph.node(op, x, *operands, keep=False, **attributes)


def normalisation(op: str, channels: int, *pixels: int, **attributes: object) -> Chain:
    return inside_network(operator(op, normal(channels), normal(channels), **attributes), channels, *pixels)


def convolution(channels: int, kernel: tuple[int, ...], *pixels: int, **options) -> Chain:
    return inside_network(
        partial(conv, channels=channels, filters=channels, kernel=kernel, **options), channels, *pixels
    )


def squeeze_and_excite(graph: Graph, x: str) -> str:
    gate = graph.node("Sigmoid", graph.node("GlobalAveragePool", x, keep=False), keep=False)
    return graph.node("Mul", x, gate, keep=False)


def then(*steps: Step) -> Step:
    return lambda graph, x: reduce(lambda value, step: step(graph, value), steps, x)


def shuffled(channels: int) -> Step:
    """ShuffleNet's exchange of channels between two groups."""
    side = 28
    halves, whole = np.int64([1, 2, channels // 2, side, side]), np.int64([1, channels, side, side])
    return then(operator("Reshape", halves), operator("Transpose", perm=[0, 2, 1, 3, 4]), operator("Reshape", whole))


def dense_block(graph: Graph, x: str) -> str:
    for channels in range(128, 256, 32):
        statistics = [normal(channels), normal(channels), normal(channels), abs(normal(channels)) + 1]
        active = then(operator("BatchNormalization", *statistics), operator("Relu"))(graph, x)
        x = graph.node("Concat", x, conv(graph, active, channels, 32, (1, 1)), axis=1, keep=False)
    return x


def sampled(graph: Graph, x: str) -> str:
    return graph.node("GridSample", x, graph.input(np.tanh(normal(1, 64, 64, 2))), keep=False)


def side_by_side(graph: Graph) -> None:
    graph.node("Concat", *(graph.input(normal(2048, 3, seed=n)) for n in range(100)), axis=1)


def causal_attention(graph: Graph) -> None:
    q, k = (graph.input(normal(1, 1024, 64 * heads)) for heads in (8, 2))
    operands = q, k, k, None, None, np.int32([1023]), np.int32(1024)
    graph.node("com.microsoft.GroupQueryAttention", *operands, outputs=3, num_heads=8, kv_num_heads=2)


def of_inputs(op: str, *shapes: tuple[int, ...], **attributes: object) -> Chain:
    return lambda graph: graph.node(op, *(graph.input(normal(*shape)) for shape in shapes), **attributes)


def alone(op: str, shape: tuple[int, ...], *operands: object, **attributes: object) -> Chain:
    return lambda graph: graph.node(op, graph.input(normal(*shape)), *operands, **attributes)


def recurrent(op: str, gates: int, steps: int, batch: int, size: int, **options: object) -> Chain:
    def chain(graph: Graph) -> None:
        w = weight(2 * gates * size, size).reshape(2, -1, size)
        x = graph.input(normal(steps, batch, size))
        graph.node(op, x, w, w[::-1].copy(), hidden_size=size, direction="bidirectional", **options)

    return chain


def chains() -> dict[str, Chain]:
    doubled = np.float32([1, 1, 2, 2])
    return {
        "instance-norm-sound": normalisation("InstanceNormalization", 512, 6399),
        "instance-norm-image": normalisation("InstanceNormalization", 64, 128, 128),
        "group-norm": normalisation("GroupNormalization", 256, 64, 64, num_groups=32),
        "squeeze-and-excite": inside_network(squeeze_and_excite, 144, 56, 56),
        "max-over-time": inside_network(operator("GlobalMaxPool"), 512, 2048),
        "softmax-over-channels": inside_network(operator("Softmax", axis=1), 21, 128, 128),
        "max-pool": inside_network(
            operator("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64, 112, 112
        ),
        "wide-max-pool": inside_network(operator("MaxPool", kernel_shape=[13, 13], pads=[6] * 4), 256, 20, 20),
        "average-pool": inside_network(operator("AveragePool", kernel_shape=[3, 3], pads=[1] * 4), 192, 35, 35),
        "resize-linear": inside_network(operator("Resize", None, doubled, mode="linear"), 64, 64, 64),
        "resize-nearest": inside_network(operator("Resize", None, doubled), 64, 64, 64),
        "depth-to-space": inside_network(operator("DepthToSpace", blocksize=2, mode="CRD"), 256, 64, 64, results=64),
        "transposed-conv": inside_network(operator("ConvTranspose", weight(64, 64, 4, 4), strides=[2, 2]), 64, 48, 48),
        "resize-cubic": inside_network(operator("Resize", None, doubled, mode="cubic"), 32, 64, 64),
        "space-to-depth": inside_network(operator("SpaceToDepth", blocksize=2), 32, 128, 128, results=128),
        "reflected-border": inside_network(operator("Pad", np.int64([0, 0, 1, 1] * 2), mode="reflect"), 128, 56, 56),
        "channel-shuffle": inside_network(shuffled(116), 116, 28, 28),
        "dense-block": inside_network(dense_block, 128, 28, 28, results=256),
        "grid-sample": inside_network(sampled, 32, 64, 64),
        "local-response": inside_network(operator("LRN", size=5), 96, 54, 54),
        "mish": inside_network(operator("Mish"), 64, 64, 64),
        "power": inside_network(then(operator("Abs"), operator("Pow", np.float32(0.3))), 64, 64, 64),
        "three-filters": inside_network(partial(conv, channels=32, filters=3, kernel=(9, 9)), 32, 96, 96, results=3),
        "one-filter": inside_network(partial(conv, channels=64, filters=1, kernel=(3, 3)), 64, 128, 128, results=1),
        "transposed-sound": inside_network(operator("ConvTranspose", weight(128, 128, 16), strides=[8]), 128, 500),
        "volume": convolution(32, (3, 3, 3), 16, 32, 32),
        "dilated-image": convolution(128, (3, 3), 33, 33, dilations=[6, 6]),
        "five-by-five": convolution(48, (5, 5), 35, 35),
        "groups-of-4": convolution(128, (3, 3), 56, 56, group=32),
        "groups-of-8": convolution(152, (3, 3), 28, 28, group=19),
        "groups-of-24": convolution(192, (3, 3), 28, 28, group=8),
        "depthwise-3x3": convolution(144, (3, 3), 56, 56, group=144),
        "depthwise-7x7": convolution(192, (7, 7), 28, 28, group=192),
        "depthwise-31": convolution(256, (31,), 1000, group=256),
        "dilated-sound": convolution(64, (7,), 8000, dilations=[3]),
        "lstm": recurrent("LSTM", 4, 64, 1, 256),
        "lstm-batch": recurrent("LSTM", 4, 32, 8, 128),
        "gru": recurrent("GRU", 3, 64, 1, 256, linear_before_reset=1),
        "one-row": alone("MatMul", (1, 768), weight(768, 3072)),
        "few-columns": alone("MatMul", (4096, 768), weight(768, 2)),
        "sum-of-rows": alone("ReduceSum", (4096, 768), np.int64([0])),
        "causal-attention": causal_attention,
        "small-products": of_inputs("MatMul", (512, 7, 16), (512, 16, 7)),
        "dot-products": of_inputs("Einsum", (64, 256, 64), (64, 256, 64), equation="bnd,bnd->bn"),
        "matrix-by-vector": of_inputs("MatMul", (2048, 512), (512,)),
        "best-class": alone("ArgMax", (1, 21, 256, 256), axis=1),
        "top-k": alone("TopK", (16, 20_000), np.int64([100]), outputs=2),
        "running-sum": alone("CumSum", (64, 512, 32), np.int64(1)),
        "narrow-concat": side_by_side,
        "pixels-first": alone("Transpose", (1, 512, 512, 3), perm=[0, 3, 1, 2]),
        "short-softmax": alone("Softmax", (20_000, 4)),
        "log-softmax": alone("LogSoftmax", (32, 32_000)),
        "long-softmax": alone("Softmax", (8, 50_000)),
        "transpose": alone("Transpose", (1024, 1024)),
    }
