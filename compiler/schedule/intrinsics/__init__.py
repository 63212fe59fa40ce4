"""Tensor intrinsics: the registry, our own tiles, and `tensorize`, which puts one in place of loops."""

from compiler.schedule.intrinsics.amx import register_amx_tiles
from compiler.schedule.intrinsics.block_dots import register_block_dots
from compiler.schedule.intrinsics.dots import register_dots
from compiler.schedule.intrinsics.mma import register_warp_tiles
from compiler.schedule.intrinsics.mmla import register_mmla_tiles
from compiler.schedule.intrinsics.narrow import register_narrow_tiles
from compiler.schedule.intrinsics.nibbles import register_nibble_tiles
from compiler.schedule.intrinsics.registry import TensorIntrin, available, get, register
from compiler.schedule.intrinsics.saturating import register_saturating_tiles
from compiler.schedule.intrinsics.tensorize import Mismatch, tensorize
from compiler.schedule.intrinsics.tiles import register_tiles

__all__ = ["Mismatch", "TensorIntrin", "available", "get", "register", "tensorize"]

register_tiles()
register_narrow_tiles()
register_dots()
register_saturating_tiles()
register_mmla_tiles()
register_amx_tiles()
register_nibble_tiles()
register_warp_tiles()
register_block_dots()
