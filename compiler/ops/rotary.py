"""onnxruntime's rotary position embedding, which turns pairs of a head's features by angles from two tables."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Expr, below, check, guard, same, select, trusted_index
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, require
from compiler.ops.common import fixed, piecewise, require_dtype, require_equal, require_shape, scalar, show
from compiler.ops.fused_layers import require_floats
from compiler.ops.registry import operator
from compiler.ops.shaping import reshaped


@dataclass(frozen=True)
class Rotation:
    """The tables have a row for each position, and a column for each pair. Features beyond the pairs are not turned.

    A pair is two neighbours if it `is_interleaved`, and otherwise one feature of each half."""

    cos: Buffer
    sin: Buffer
    is_interleaved: bool

    def __post_init__(self) -> None:
        require(self.cos.rank == 2, f"the cosines must be a matrix, but have shape {show(self.cos.shape)}")
        require_shape(self.sin, self.cos.shape, "like the cosines, the sines")

    @property
    def width(self) -> int:
        return 2 * fixed(self.cos.shape[1], "the width of the rotary tables")

    def applied(self, x: Buffer, position_at: Callable[[Shape], Expr]) -> Buffer:
        """Turns the last axis of `x`. `position_at` takes the indices of the other axes."""
        require_floats(x, self.cos, self.sin)
        rows, width, half = self.cos.shape[0], self.width, self.width // 2
        require(below(width - 1, x.shape[-1]), f"the tables turn {width} features, but a head has {x.shape[-1]}")

        def element(i: Shape) -> Expr:
            head, feature, position = i[:-1], i[-1], position_at(i[:-1])
            is_known = (position >= 0) & (position < rows)
            row = trusted_index(check(is_known, position, f"a position is outside the rotary tables' {rows}"), rows)

            def turned(member: Size, pair: Size) -> Expr:
                other = 2 * pair + 1 - member if self.is_interleaved else pair + (1 - member) * half
                kept, crossed = x[i] * self.cos[row, pair], x[(*head, other)] * self.sin[row, pair]
                return select(same(member, 0), kept - crossed, kept + crossed)

            value = turned(feature % 2, feature // 2) if self.is_interleaved else piecewise(feature, [half] * 2, turned)
            return guard(below(feature, width), value, x[i])

        return compute(x.shape, element)


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Buffer,
    position_ids: Buffer,
    cos: Buffer,
    sin: Buffer,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Buffer:
    """`x` is [batch, token, feature] or [batch, head, token, feature]. A single position is that of the first token.

    onnxruntime's result depends on neither `scale` nor `is_packed_batching`."""
    require(x.rank in (3, 4), f"the operand must have rank 3 or 4, but has shape {show(x.shape)}")
    require_dtype("the positions", [DType.INT64], position_ids)
    rotation, token_axis = Rotation(cos, sin, bool(interleaved)), x.rank - 2
    require_equal(rotary_embedding_dim or rotation.width, rotation.width, "the turned features and the tables'")
    if position_ids.rank > 1:
        require_shape(position_ids, [x.shape[0], x.shape[token_axis]], "the positions")

    def position_at(i: Shape) -> Expr:
        return position_ids[i[0], i[token_axis]] if position_ids.rank > 1 else scalar(position_ids) + i[token_axis]

    if x.rank == 4:
        require_equal(x.shape[3], x.shape[3] if rotary_embedding_dim else rotation.width, "a head's and a table's size")
        return rotation.applied(x, position_at)
    require(num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    size = x.shape[2] // num_heads if rotary_embedding_dim else rotation.width
    require(below(0, size) & same(x.shape[2] % size, 0), f"{x.shape[2]} features do not divide into heads of {size}")
    return reshaped(rotation.applied(reshaped(x, [*x.shape[:2], x.shape[2] // size, size]), position_at), x.shape)
