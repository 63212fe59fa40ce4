"""Register tiles of instructions that add a small group of narrow products to each lane:

    c[i, j] += a[i, k, g] * b[k, j, g]        for each g of the group

A step loads a row of `b`, and multiplies it by each row's group of `a`, repeated in every lane.

x86 without VNNI has such an instruction for bytes too, but it saturates, and so suits only the weights that
`saturating` takes. For any others, `a` is stored in 16 bits, `b` is widened as it is loaded, and a product takes one
more register until it has been added. Winograd's convolution has both factors in 16 bits.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, cast
from compiler.ir.loops import LoopFunction
from compiler.ir.vector import Dot, Repeated, VectorLoad
from compiler.schedule.intrinsics.registry import TensorIntrin
from compiler.schedule.intrinsics.tiles import DEPTH, in_registers, register_family, step_cycles, widened


class Family(NamedTuple):
    """`most_rows` is by the number of vectors across, and `instructions` counts those for one vector of sums."""

    key: str
    name: str
    lanes: int
    a: DType
    b: DType
    most_rows: Mapping[int, int]
    instructions: float = 1

    @property
    def group(self) -> int:
        return 4 // self.a.bytes

    @property
    def total(self) -> DType:
        return DType.FLOAT32 if self.name == "bf16" else DType.INT32


_WITH_32_REGISTERS = {4: 6, 2: 8, 1: 8}
FAMILIES = (
    Family("avx512bf16", "bf16", 16, DType.UINT16, DType.UINT16, _WITH_32_REGISTERS),
    Family("avx512vnni", "u8i8", 16, DType.UINT8, DType.INT8, _WITH_32_REGISTERS),
    Family("avxvnni", "u8i8", 8, DType.UINT8, DType.INT8, {2: 6, 1: 8}),
    Family("dotprod", "i8i8", 4, DType.INT8, DType.INT8, _WITH_32_REGISTERS),
    Family("bf16", "bf16", 4, DType.UINT16, DType.UINT16, _WITH_32_REGISTERS),
    Family("avx512", "i16i8", 16, DType.INT16, DType.INT8, _WITH_32_REGISTERS, 2.2),
    Family("avx2", "i16i8", 8, DType.INT16, DType.INT8, {2: 6, 1: 8}, 1.5),
    Family("cpu", "i16i8", 4, DType.INT16, DType.INT8, {2: 5, 1: 8}, 1.5),
    Family("neon", "i16i8", 4, DType.INT16, DType.INT8, {3: 7, 2: 8, 1: 8}, 1.5),
    Family("avx512vnni", "i16i16", 16, DType.INT16, DType.INT16, {4: 6, 2: 6}),
    Family("avx512", "i16i16", 16, DType.INT16, DType.INT16, {4: 6, 2: 6}, 2),
    Family("avx2", "i16i16", 8, DType.INT16, DType.INT16, {2: 6}, 1.4),
    Family("cpu", "i16i16", 4, DType.INT16, DType.INT16, {2: 5}, 1.4),
    Family("neon", "i16i16", 4, DType.INT16, DType.INT16, {4: 5}, 1.4),
)


def register_dots() -> None:
    for family in FAMILIES:
        register_family(family.key, family.name, family.lanes, family.most_rows, partial(dot_tile, family))


def dot_tile(family: Family, rows: int, vectors: int) -> TensorIntrin:
    lanes, group, columns = family.lanes, family.group, vectors * family.lanes
    a, b = Buffer("a", family.a, (rows, DEPTH, group)), Buffer("b", family.b, (DEPTH, columns, group))
    c = Buffer("c", family.total, (rows, columns))

    plain = Builder()
    with plain.loop("k", DEPTH) as k, plain.loops("i", [rows, columns, group]) as (i, j, g):
        plain.store(c[i, j], c[i, j] + widened(a[i, k, g], c.dtype) * widened(b[k, j, g], c.dtype))

    taken = family.a if family.a.bytes > family.b.bytes else family.b
    implementation = in_registers(
        c,
        lanes,
        of_a=lambda i, k: [Repeated(VectorLoad(a[i, k, 0], group), lanes)],
        of_b=lambda k, j: [cast(VectorLoad(b[k, j, 0], lanes * group), taken)],
        step=lambda total, xs, ys: Dot(total, xs[0], ys[0]),
    )
    description = LoopFunction("tile", (c,), plain.body)
    return TensorIntrin(description, implementation, family.key, step_cycles(rows, vectors) * family.instructions)
