"""What a backend is: it says which calls it takes, and compiles the regions that are made of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir.graph import Call, Function
from compiler.ir.steps import Program
from compiler.target import Target

EVERY_OP = "*"


@dataclass(frozen=True)
class Refusal:
    """`code` is stable, for programs. `reason` says what was found and what the backend takes."""

    code: str
    reason: str


Predicate = Callable[[Call], Refusal | None]


class Backend(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self._predicates: dict[str, Predicate] = {}

    def supports(self, op: str, supported: bool = True) -> Callable[[Predicate], Predicate]:
        """Declares an operator, outright or as the decorator of a predicate:

        backend.supports("Add")
        backend.supports("Mul", False)

        @backend.supports("Conv")
        def conv(call):
            return None if call.options["group"] == 1 else Refusal("attribute", "it has groups")
        """

        def decide_by(predicate: Predicate) -> Predicate:
            self._predicates[op] = predicate
            return predicate

        decide_by(lambda call: None if supported else self._unknown(call))
        return decide_by

    def refusal(self, call: Call) -> Refusal | None:
        """Why the backend does not take the call, or None if it does."""
        return self._predicates.get(call.op, self._predicates.get(EVERY_OP, self._unknown))(call)

    @abstractmethod
    def compile(self, region: Function, target: Target) -> Program:
        """Steps that fill the region's outputs from its inputs, all of which are row-major."""

    def _unknown(self, call: Call) -> Refusal:
        return Refusal("op", f"{self.name} does not take {call.op}")
