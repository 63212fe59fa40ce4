"""The schedules of devices. A kernel is a grid of blocks, each with its shared memory and its threads."""

from compiler.schedule.gpu import groups, plain, reductions, sweep, transposes, triton
from compiler.schedule.gpu.contraction import config

SCHEDULES = {
    "triton": triton.SCHEDULES,
    "sm_80": (config.tensor_core_offers,),
    "gpu": (config.offers, groups.offers, reductions.offers, transposes.offers, sweep.offers, plain.offers),
}
