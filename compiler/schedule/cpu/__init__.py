"""The schedules of CPUs. A kernel is a parallel loop over tasks, with vectors inside."""

from compiler.schedule.cpu import groups, sweep, transform, transposition, window
from compiler.schedule.cpu.contraction import block_scaled, split_sums, tiling

SCHEDULES = {
    "cpu": (
        transform.offers,
        window.offers,
        block_scaled.offers,
        split_sums.offers,
        tiling.offers,
        groups.offers,
        transposition.offers,
        sweep.offers,
        sweep.plain_offers,
    )
}
