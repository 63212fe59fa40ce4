"""What every schedule has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeAlias, TypeVar

from compiler.ir.loops import LoopFunction
from compiler.schedule.common.builder import KernelBuilder

B = TypeVar("B", bound=KernelBuilder)
C = TypeVar("C")

Offers: TypeAlias = Iterator[tuple[float, C]]
"""The configs of one schedule that are valid for a stage, each after its cost. Costs compare only within a schedule.

They are estimated at typical sizes. They steer speed alone, and every config is right for any size."""


class Declined(Exception):
    """A schedule that is meant for this kind of stage does not suit this one. The message says why."""


class Config(ABC, Generic[B]):
    """All the choices that a schedule makes for one stage. Each subclass is a frozen dataclass."""

    @abstractmethod
    def emit(self, s: B, stage: LoopFunction) -> None:
        """Writes the kernel's loops."""

    @abstractmethod
    def describe(self, stage: LoopFunction) -> str:
        """A sentence for the report."""


def cheapest(offers: Offers[C]) -> C:
    """The first of equally cheap configs wins."""
    return min(offers, key=lambda offer: offer[0])[1]
