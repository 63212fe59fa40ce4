"""Counts a call's work at typical sizes, which is what estimates are made from."""

from dataclasses import dataclass
from functools import lru_cache

from compiler.ir.graph import Call
from compiler.ir.steps import Definition, stages
from compiler.lower.work import bytes_of, flops


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int
    """The bytes of the call's operands and results."""


def work_of(call: Call) -> Work:
    return Work(sum(_flops(part.definition) for part in call.parts), bytes_of((*call.reads, *call.results)))


@lru_cache(maxsize=1024)  # The equal calls of a model share a definition.
def _flops(definition: Definition) -> int:
    return sum(flops(stage.body) for stage in stages(definition.steps))
