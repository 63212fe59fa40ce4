"""What the tests of the floats of 8 and 16 bits share between CPUs and devices."""

import numpy as np

from compiler.ir.dtypes import DType
from tests.support.graphs import Graph
from tests.support.running import compiled

E8M0 = DType.FLOAT8_E8M0FNU
FLOAT8 = [dtype for dtype in DType if dtype.is_float8 and dtype != E8M0]


def every_value(dtype):
    return np.arange(256**dtype.bytes).astype(f"u{dtype.bytes}").view(dtype.numpy)


def assert_casts_round_rightly(**spec):
    """Widens every value of each type, and narrows each value, each tie, and the floats next to them, bit for bit."""
    graph, wanted = Graph(opset=24), []
    with np.errstate(all="ignore"):
        for dtype in (each for each in DType if each.is_storage):
            wanted.append(values := every_value(dtype).astype(np.float32))
            graph.node("Cast", graph.input(every_value(dtype)), to=DType.FLOAT32.code)
            if dtype != E8M0:
                finite = np.unique(values[np.isfinite(values)]).astype(np.float64)
                steps = np.concatenate([finite, [2 * finite[-1] - finite[-2]]])
                marks = np.float32([*values, *(steps[1:] + steps[:-1]) / 2, 3e38, -np.inf, -1e-30, -0.0])
                x = np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, -np.inf)])
                wanted.append(x.astype(dtype.numpy))
                graph.node("Cast", graph.input(x), to=dtype.code, saturate=0)
    with compiled(graph.model(), **spec) as library:
        for got, want in zip(library.run(None, graph.feeds), wanted, strict=True):
            assert got.dtype == want.dtype
            np.testing.assert_array_equal(_bits(got), _bits(want), err_msg=str(want.dtype))


def _bits(values):
    """Tells 0 from -0, but not one NaN from another."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(values), -1, values.view(f"u{values.itemsize}").astype(np.int64))
