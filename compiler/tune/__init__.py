"""Tuning: replaces the cost model's choices by those that are measured to be faster on this machine."""

from compiler.tune.report import write_tuning
from compiler.tune.search import tune
from compiler.tune.trials import check_tunable

__all__ = ["check_tunable", "tune", "write_tuning"]
