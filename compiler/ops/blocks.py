"""DepthToSpace and SpaceToDepth, which trade an image's channels for square blocks of pixels, and back.

Each channel of the deep image stands for a channel of the wide image, and for a row and a column within the block. The
wide image's channel varies fastest in mode DCR, and slowest in mode CRD, which is PyTorch's pixel shuffle.
"""

from compiler.ir.expr import Buffer, Expr, same
from compiler.ir.offsets import flatten, unflatten
from compiler.ir.sizes import Shape, Size
from compiler.ir.tensor import compute, require
from compiler.ops.common import one_of, show
from compiler.ops.registry import operator


def _require_image(x: Buffer, blocksize: int) -> None:
    require(x.rank == 4, f"the operand must have rank 4, but has shape {show(x.shape)}")
    require(blocksize > 0, f"blocksize must be positive, but is {blocksize}")


def _divided(extent: Size, divisor: int, what: str) -> Size:
    require(same(extent % divisor, 0), f"{what} must be a multiple of {divisor}, but is {extent}")
    return extent // divisor


def _is_channel_slowest(mode: str) -> bool:
    return one_of("mode", mode, ["DCR", "CRD"]) == "CRD"


@operator("DepthToSpace", moves_data=True)
def depth_to_space(x: Buffer, *, blocksize: int, mode: str = "DCR") -> Buffer:
    _require_image(x, blocksize)
    batch, depth, height, width = x.shape
    area = blocksize**2
    channels = _divided(depth, area, "the number of channels")

    def element(i: Shape) -> Expr:
        n, c, row, column = i
        within = flatten((row % blocksize, column % blocksize), (blocksize, blocksize))
        deep = c * area + within if _is_channel_slowest(mode) else within * channels + c
        return x[n, deep, row // blocksize, column // blocksize]

    return compute([batch, channels, height * blocksize, width * blocksize], element)


@operator("SpaceToDepth", moves_data=True)
def space_to_depth(x: Buffer, *, blocksize: int, mode: str = "DCR") -> Buffer:
    _require_image(x, blocksize)
    batch, channels, height, width = x.shape
    blocks = _divided(height, blocksize, "the height"), _divided(width, blocksize, "the width")

    def element(i: Shape) -> Expr:
        n, deep, row, column = i
        if _is_channel_slowest(mode):
            c, down, across = unflatten(deep, (channels, blocksize, blocksize))
        else:
            down, across, c = unflatten(deep, (blocksize, blocksize, channels))
        return x[n, c, row * blocksize + down, column * blocksize + across]

    return compute([batch, channels * blocksize**2, *blocks], element)
