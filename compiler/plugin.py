"""All that a plug-in may import. docs/plugins.md says which attributes of these are public."""

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.loops import LoopFunction
from compiler.ir.pattern import Number, OneOf, Op, Value
from compiler.ir.sizes import Dim, Size, bounds, typical
from compiler.ir.vector import Splat, VectorLoad
from compiler.placement import Library, LibraryBackend, Refusal, Routine, Unavailable, work_of
from compiler.schedule.intrinsics import TensorIntrin
from compiler.target import Rates, Target

__all__ = [
    "Buffer",
    "Builder",
    "Call",
    "DType",
    "Dim",
    "Function",
    "Library",
    "LibraryBackend",
    "LoopFunction",
    "Number",
    "OneOf",
    "Op",
    "Rates",
    "Refusal",
    "Routine",
    "Size",
    "Splat",
    "Target",
    "TensorIntrin",
    "Unavailable",
    "Value",
    "VectorLoad",
    "bounds",
    "typical",
    "work_of",
]
