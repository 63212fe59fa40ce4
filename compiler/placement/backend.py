"""What a backend is: it says which calls it takes and what they would cost, and compiles the regions made of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import field

from pydantic import InstanceOf
from pydantic.dataclasses import dataclass  # Plug-ins fill in the fields, and pydantic checks them.

from compiler.errors import BackendFailed, KilnError
from compiler.ir.expr import HOST, Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.pattern import Pattern
from compiler.ir.steps import Program
from compiler.lower.choices import Choices
from compiler.placement.work import work_of
from compiler.spec import Precision
from compiler.target import Rates, Target

EVERY_OP = "*"

_CALL_SECONDS = 1e-6
_SHARE_OF_PEAK = 0.7


@dataclass(frozen=True)
class Refusal:
    """`code` is stable, for programs. `reason` says what was found and what the backend takes."""

    code: str
    reason: str


READS_DATA = Refusal("data_dependent", "the host must read data for it, to learn a size, branch or repeat")


@dataclass(frozen=True)
class Options:
    """What a spec allows a backend that compiles a region. `target` is the host's."""

    target: InstanceOf[Target]
    precision: Precision = "float32"
    allows_winograd: bool = True
    choices: InstanceOf[Choices] = field(default_factory=Choices)
    """The stored measurements that overrule the cost models of our own backends."""


Predicate = Callable[[Call], Refusal | None]


class Backend(ABC):
    device = HOST

    def __init__(self, name: str) -> None:
        self.name = name
        self.patterns: dict[str, Pattern] = {}
        self._for_ops: dict[str, Predicate | None] = {}
        self._for_patterns: dict[str, Predicate | None] = {}

    def supports(self, op: str, supported: bool = True) -> Callable[[Predicate], Predicate]:
        """Declares an operator, outright or as the decorator of a predicate:

        backend.supports("Add")
        backend.supports("Mul", False)

        @backend.supports("Conv")
        def conv(call):
            return None if call.options["group"] == 1 else Refusal("attribute", "it has groups")
        """
        return _declare(self._for_ops, op, supported)

    def pattern(self, name: str, pattern: Pattern) -> Callable[[Predicate], Predicate]:
        """Declares several operators that the backend takes as one, outright or as a decorator like `supports`.

        A match is offered as one call. Its `op` is `name`, its `parts` are the calls that were matched, and its
        `options` hold the calls and values that the pattern names."""
        self.patterns[name] = pattern
        return _declare(self._for_patterns, name, True)

    @property
    def label(self) -> str:
        """The backend's name in reports."""
        return self.name if self.device == HOST else f"{self.name} on {self.device!r}"

    @property
    def ops(self) -> list[str]:
        """The operators of which the backend takes at least some calls."""
        return sorted(op for op, predicate in self._for_ops.items() if predicate)

    def refusal(self, call: Call) -> Refusal | None:
        """Why the backend does not take the call, or None if it does."""
        predicates = self._for_patterns if call.matched else self._for_ops
        if not (predicate := predicates.get(call.op, predicates.get(EVERY_OP))):
            return Refusal("op", f"{self.name} does not take {call.op}")
        answer = self.obstacle(call) or predicate(call)
        if not isinstance(answer, Refusal | None):
            raise TypeError(f"its predicate gives {answer!r}, and must give None or a Refusal")
        return answer

    def obstacle(self, call: Call) -> Refusal | None:
        """Returns a reason why no backend of this class can take the call, whatever its predicate would say."""
        return None

    def estimate(self, call: Call, target: Target) -> float:
        """Returns the seconds that one thread takes for an accepted call, at typical sizes."""
        work, rates = work_of(call), Rates.of(target)
        computing = work.flops / (rates.flops_per_second * _SHARE_OF_PEAK)
        return _CALL_SECONDS + max(computing, work.bytes / rates.bytes_per_second)

    def crossing(self, tensor: Buffer, target: Target) -> float:
        """Returns the extra seconds for a tensor that enters or leaves a region, such as for a change of layout."""
        return 0.0

    @abstractmethod
    def compile(self, region: Function, options: Options) -> Program:
        """Returns the steps that fill the region's outputs from its inputs, all of which are row-major."""

    @contextmanager
    def answering(self, about: object, *expected: type[Exception]) -> Iterator[None]:
        """Surrounds a call into the backend's own code, and turns an unexpected exception into `BackendFailed`."""
        passing: tuple[type[Exception], ...] = (KilnError, MemoryError, *expected)
        try:
            yield
        except passing:
            raise
        except Exception as error:
            detail = f"The backend {self.name!r} failed on {about}: {type(error).__name__}: {error}."
            advice = "Report it to its authors, or compile without it."
            raise BackendFailed(f"{detail} {advice}", backend=self.name) from error


def checked_seconds(estimate: float) -> float:
    if not 0 <= estimate < math.inf:
        raise ValueError(f"its estimate is {estimate} seconds, and must be finite and not negative")
    return float(estimate)


def _declare(predicates: dict[str, Predicate | None], name: str, supported: bool) -> Callable[[Predicate], Predicate]:
    def decide_by(predicate: Predicate) -> Predicate:
        predicates[name] = predicate
        return predicate

    predicates[name] = (lambda call: None) if supported else None
    return decide_by
