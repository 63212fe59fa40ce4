"""Decides which backend gets each call, groups the calls into regions, and reports every decision.

annotate > decide, by `priority` or by `cost` > partition > report
"""

from compiler.placement.annotate import annotate
from compiler.placement.backend import Backend, Options, Refusal
from compiler.placement.device import Device, compile_region
from compiler.placement.library import Library, LibraryBackend, Routine, Unavailable
from compiler.placement.plan import Plan
from compiler.placement.policy import Decision, decide
from compiler.placement.report import report_placement
from compiler.placement.work import work_of
