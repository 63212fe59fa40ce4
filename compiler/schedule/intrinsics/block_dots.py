"""Triton's `tl.dot`, which all the warps of a block compute together: `c[i, j] += a[i, k] * b[k, j]` on whole tiles.

Triton picks the card's own instruction for it: `mma.sync`, `wgmma` or `tcgen05.mma`, and plain multiply-adds for
float32. It takes any extents that are powers of two from 16 on, so one intrinsic stands for all of them.
"""

from dataclasses import dataclass, replace
from typing import Self

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, cast
from compiler.ir.loops import Instruction, LoopFunction
from compiler.schedule.intrinsics.registry import TensorIntrin, register

LEAST_EXTENT = 16

# For each format: the type of its operands, and the multiply-adds that a multiprocessor of an A100 does in a cycle.
_FORMATS = {
    "f16": (DType.FLOAT16, 1024),
    "bf16": (DType.BFLOAT16, 1024),
    "tf32": (DType.FLOAT32, 512),
    "f32": (DType.FLOAT32, 64),
}


@dataclass(frozen=True)
class BlockDot(TensorIntrin):
    """Its `cycles` are those of one multiply-add."""

    format: str

    @property
    def operand(self) -> DType:
        return self.operands[0]

    @property
    def uses_tensor_cores(self) -> bool:
        return self.format != "f32"

    def sized(self, rows: int, columns: int, depth: int) -> Self:
        description, implementation = _functions(self.format, self.operand, rows, columns, depth)
        return replace(self, description=description, implementation=implementation)


def register_block_dots() -> None:
    for name, (operand, rate) in _FORMATS.items():
        functions = _functions(name, operand, LEAST_EXTENT, LEAST_EXTENT, LEAST_EXTENT)
        register(f"triton.{name}.dot", BlockDot(*functions, "triton", 1 / rate, name))


def _functions(name: str, operand: DType, rows: int, columns: int, depth: int) -> tuple[LoopFunction, LoopFunction]:
    a, b = Buffer("a", operand, (rows, depth)), Buffer("b", operand, (depth, columns))
    c, plain = Buffer("c", DType.FLOAT32, (rows, columns)), Builder()
    with plain.loop("k", depth) as k, plain.loop("i", rows) as i, plain.loop("j", columns) as j:
        plain.store(c[i, j], c[i, j] + cast(a[i, k], c.dtype) * cast(b[k, j], c.dtype))
    dot = Instruction(f"dot_{name}", operand, (c[0, 0],), (a[0, 0], b[0, 0]))
    return LoopFunction("tile", (c,), plain.body), LoopFunction("tile", (c,), (dot,))
