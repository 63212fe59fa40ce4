"""What a device asks of the passes that fuse its stages."""

from compiler.ir.dtypes import DType
from compiler.ir.loops import LoopFunction
from compiler.lower.passes import DevicePreferences
from compiler.schedule.common.config import Declined
from compiler.schedule.gpu.triton import attention
from compiler.spec import Precision
from compiler.target import GpuTarget


def device_preferences(target: GpuTarget, precision: Precision) -> DevicePreferences:
    def takes_attention(chain: LoopFunction) -> bool:
        try:
            return target.uses_triton and next(attention.offers(chain, target, precision), None) is not None
        except Declined:
            return False

    half = DType(precision) if precision in (DType.FLOAT16, DType.BFLOAT16) else None
    return DevicePreferences(takes_attention, half, wants_halves=target.uses_triton)
