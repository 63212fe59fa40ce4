"""The schedules whose kernels Triton builds. They say what a block does to whole tiles, and Triton decides what each
thread does: the layouts in registers and in shared memory, the asynchronous copies, and the matrix instructions."""

from compiler.schedule.gpu.triton import attention, contraction, rows, sweep

SCHEDULES = (contraction.offers, attention.offers, rows.offers, sweep.offers)
