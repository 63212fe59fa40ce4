"""onnxruntime's own versions of ONNX's operators, and small ones like them, which it calls contrib operators.

Exporters wrote most of these before ONNX had the operator. They have no schema here, so each checks its types."""

from collections.abc import Sequence

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, apply, cast
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, reduce, require
from compiler.ops.common import FLOATS, one_of, require_dtype, require_equal, require_integers, show, single_size
from compiler.ops.filtering import unique
from compiler.ops.fused_layers import require_floats
from compiler.ops.indexing import gather_nd
from compiler.ops.padding import pad
from compiler.ops.products import matrix_product
from compiler.ops.progressions import Number, range_of
from compiler.ops.registry import operator
from compiler.ops.sampling import grid_sample
from compiler.ops.shaping import unsqueeze

InputTypes = Sequence[DType | None]


@operator("MemcpyFromHost", moves_data=True, is_unofficial=True)
@operator("MemcpyToHost", moves_data=True, is_unofficial=True)
def device_copy(x: Buffer) -> Buffer:
    """A model that onnxruntime has optimised for a GPU has these. Placement plans its own copies."""
    return x


@operator("com.microsoft.ExpandDims", moves_data=True, inputs=("x", "axis"))
def expand_dims(x: Buffer, *, axis: Sequence[Size] | Size, dtypes: InputTypes) -> Buffer:
    require_integers("the axis", *dtypes[1:])
    return unsqueeze(x, axes=[single_size(axis)])


@operator("com.microsoft.GatherND", moves_data=True)
def contrib_gather_nd(data: Buffer, indices: Buffer) -> Buffer:
    require_integers("the indices", indices.dtype)
    return gather_nd(data, indices)


@operator("com.microsoft.GridSample", moves_data=True)
def contrib_grid_sample(
    x: Buffer, grid: Buffer, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Buffer:
    require_dtype("the operands", FLOATS, x, grid)
    return grid_sample(x, grid, opset=16, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@operator("com.microsoft.Pad", moves_data=True, inputs=("data", "pads"))
def contrib_pad(
    data: Buffer, value: Buffer | None = None, *, pads: Sequence[Size], mode: str = "constant", dtypes: InputTypes
) -> Buffer:
    require_integers("pads", *dtypes[1:2])
    require_dtype("the operand and the value", [data.dtype], value)
    return pad(data, value, pads=pads, mode=mode)


@operator("com.microsoft.Range", moves_data=True, inputs=("start", "limit", "delta"))
def contrib_range(*, start: Number, limit: Number, delta: Number = 1, dtypes: InputTypes) -> Buffer:
    given = [dtype for dtype in dtypes if dtype]
    require(
        len(set(given)) == 1 and DType.BOOL not in given, f"its inputs must be numbers of one type, not {show(given)}"
    )
    return range_of(start=start, limit=limit, delta=delta, dtypes=given)


@operator("com.microsoft.Unique")
def contrib_unique(x: Buffer) -> list[Buffer]:
    """Returns the values in the order of their first appearance, each element's place among them, and their counts."""
    require(x.rank == 1, f"the operand must be a vector, but has shape {show(x.shape)}")
    values, _, places, counts = unique(x, outputs=4, sorted=0)
    return [values, places, counts]


@operator("com.microsoft.MatMulInteger16")
def matmul_integer16(a: Buffer, b: Buffer) -> Buffer:
    require_dtype("the factors", [DType.INT16], a, b)
    return matrix_product(a.shape, b.shape, lambda i: cast(a[i], DType.INT32), lambda i: cast(b[i], DType.INT32))


@operator("com.microsoft.CDist")
def pairwise_distances(a: Buffer, b: Buffer, *, metric: str = "sqeuclidean") -> Buffer:
    """Gives the distance from each row of `a` to each row of `b`. onnxruntime runs only these two metrics."""
    require_floats(a, b)
    require(a.rank == b.rank == 2, f"both operands must be matrices, but have ranks {a.rank} and {b.rank}")
    require_equal(a.shape[1], b.shape[1], "the lengths of the rows")
    is_squared = one_of("metric", metric, ["sqeuclidean", "euclidean"]) == "sqeuclidean"

    def element(i: Shape) -> Expr:
        total = reduce("add", a.shape[1:], lambda k: apply("pow", a[i[:1] + k] - b[i[1:] + k], 2))
        return total if is_squared else apply("sqrt", total)

    return compute([a.shape[0], b.shape[0]], element)
