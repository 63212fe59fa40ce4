"""Decides which backend gets each call, groups the calls into regions, and reports every decision."""

from compiler.placement.annotate import annotate
from compiler.placement.backend import Backend, Refusal
from compiler.placement.partition import partition
from compiler.placement.report import report_placement

__all__ = ["Backend", "Refusal", "annotate", "partition", "report_placement"]
