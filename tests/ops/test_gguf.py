import numpy as np

from compiler.errors import InvalidModel, UnsupportedOps
from compiler.verify.compare import Limits
from tests.support.expecting import assert_refused
from tests.support.graphs import Graph
from tests.support.quantised import codes
from tests.support.running import assert_right

BYTES_FOR_256 = {
    "q1_0": 36,
    "q2_0": 72,
    "q4_0": 144,
    "q4_1": 160,
    "q5_0": 176,
    "q5_1": 192,
    "q8_0": 272,
    "q8_1": 288,
    "q2_k": 84,
    "q3_k": 110,
    "q4_k": 144,
    "q5_k": 176,
    "q6_k": 210,
    "q8_k": 292,
    "iq4_nl": 144,
    "iq4_xs": 136,
    "tq1_0": 54,
    "tq2_0": 66,
    "mxfp4": 136,
    "nvfp4": 144,
}


def test_random_bytes_in_every_format():
    graph = Graph(29)
    for name, size in BYTES_FOR_256.items():
        graph.node("DequantizePacked", graph.input(codes(np.uint8, 6 * size)), format=f"gguf:{name}", shape=[3, 512])
    blocks = codes(np.uint8, 6, 34)
    blocks[:, :2] = np.float16([0, -6e-8, 3e-5, 65504, np.inf, np.nan]).view(np.uint8).reshape(6, 2)
    for code in (1, 10, 11):
        graph.node(
            "DequantizePacked", graph.input(blocks.ravel()), format="gguf:q8_0", shape=[6, 32], output_dtype=code
        )
    assert_right(graph.model(), graph.feeds, limits=Limits(rtol=1e-6, atol=0))


def test_refusals():
    def refused(error, message, name, shape):
        assert_refused(error, message, "DequantizePacked", [codes(np.uint8, 18)], opset=29, format=name, shape=shape)

    refused(UnsupportedOps, "format is 'gguf:iq1_s'", "gguf:iq1_s", [256])
    refused(InvalidModel, "multiple of 32", "gguf:q4_0", [32, 1])
    refused(InvalidModel, r"must have shape \[36\], but has \[18\]", "gguf:q4_0", [2, 32])
