"""The schedules of CPUs. A kernel is a parallel loop over tasks, with vectors inside."""

from compiler.schedule.cpu import groups, sweep, tiling, transform, window

SCHEDULES = {"cpu": (transform.offers, window.offers, tiling.offers, groups.offers, sweep.offers, sweep.plain_offers)}
