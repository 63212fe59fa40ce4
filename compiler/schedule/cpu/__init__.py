"""The schedules of CPUs. A kernel is a parallel loop over tasks, with vectors inside."""

from compiler.schedule.cpu import block_scaled, groups, split_sums, sweep, tiling, transform, transposition, window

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
