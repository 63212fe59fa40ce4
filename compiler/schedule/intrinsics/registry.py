"""Tensor intrinsics by name."""

from collections.abc import Callable
from dataclasses import dataclass, field

from compiler.errors import did_you_mean
from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Buffer
from compiler.ir.fields import Field
from compiler.ir.loops import For, Instruction, LoopFunction, Store, expressions, statements
from compiler.ir.sizes import largest, product
from compiler.ir.traverse import walk
from compiler.lower.algorithms.spills import SafePairs
from compiler.target import GpuTarget, Target


@dataclass(frozen=True)
class TensorIntrin:
    """Two loop functions over the same buffers: what is computed, as plain loops, and how.

    The description is a nest of loops around one store, whose indices are the loops' own variables. Its outermost
    reduction loop may have a `Dim` for its extent, and then stands for any nest of them. Nothing is said of strides,
    except that what the implementation reads or writes as a vector must be contiguous, and that the rows of what an
    instruction takes as a matrix must be evenly spaced.
    """

    description: LoopFunction
    implementation: LoopFunction
    key: str
    """The target key that selects it."""
    cycles: float
    """An estimate for one step of the symbolic reduction, by which schedules choose among intrinsics."""
    setup_cycles: float = field(default=0, kw_only=True)
    """An estimate for what it does once, however many steps there are."""

    def __post_init__(self) -> None:
        if {*self.description.params} != {*self.implementation.params}:
            raise ValueError("an intrinsic's description and implementation must use the same buffers")

    @property
    def result(self) -> Buffer:
        return self.description.outputs[0]

    @cached_property
    def operands(self) -> tuple[DType, ...]:
        """The types in which the factors are stored."""
        return tuple(x.dtype for x in self.description.inputs)

    @cached_property
    def unpacks(self) -> bool:
        """Whether one of its factors is a field of a few bits."""
        return any(isinstance(x, Apply) and Field.of(x) for x in walk(*expressions(self.description.body)))

    @cached_property
    def promise(self) -> type[SafePairs] | None:
        """The cast by which `b` must promise that it cannot saturate the instruction, if it must."""
        return next((type(x) for x in walk(*expressions(self.description.body)) if isinstance(x, SafePairs)), None)

    @cached_property
    def terms(self) -> int:
        """How many terms it sums in one step of the symbolic reduction."""
        fixed = [stmt.axis.extent for stmt in statements(self.description.body) if isinstance(stmt, For)]
        return largest(product(extent for extent in fixed if isinstance(extent, int)) // self.result.size)

    @cached_property
    def group(self) -> int:
        """How many of those terms lie together in each column of `b`: those of its innermost reduction loop."""
        stmts = list(statements(self.description.body))
        (kept,) = (stmt.target.variables for stmt in stmts if isinstance(stmt, Store))
        summed = [stmt.axis.extent for stmt in stmts if isinstance(stmt, For) and stmt.axis not in kept]
        return summed[-1] if summed and isinstance(summed[-1], int) else 1

    @cached_property
    def matrices(self) -> dict[Buffer, int]:
        """The buffers that an instruction takes as evenly spaced rows in memory, with the elements in such a row."""
        wide = (x for x in statements(self.implementation.body) if isinstance(x, Instruction) and x.width > 1)
        return {place.buffer: each.width for each in wide for place in each.writes + each.reads}

    @property
    def needs_even_rows(self) -> bool:
        """Whether the rows of `a` must be evenly spaced in memory."""
        return self.description.inputs[0] in self.matrices

    def cycles_per_term(self, terms: int) -> float:
        """The estimate for a reduction of so many terms, divided by that number."""
        return self.cycles / self.terms + self.setup_cycles / max(terms, 1)


@dataclass(frozen=True)
class Deferred:
    """An intrinsic that is built when it is first needed. There are hundreds, and one target takes few of them."""

    key: str
    build: Callable[[], TensorIntrin]

    @cached_property
    def built(self) -> TensorIntrin:
        return self.build()


REGISTRY: dict[str, TensorIntrin | Deferred] = {}


def register(name: str, intrin: TensorIntrin | Deferred, *, override: bool = False) -> None:
    if name in REGISTRY and not override:
        raise ValueError(f"The intrinsic {name!r} is registered already. Pass override=True to replace it.")
    REGISTRY[name] = intrin


def get(name: str) -> TensorIntrin:
    if name not in REGISTRY:
        raise LookupError(f"There is no intrinsic {name!r}. {did_you_mean(name, REGISTRY)}")
    entry = REGISTRY[name]
    return entry.built if isinstance(entry, Deferred) else entry


def available(target: Target | GpuTarget) -> dict[str, TensorIntrin]:
    """The intrinsics that the target can run, in the order of its keys. Among equally fast ones, the first wins."""
    return {name: get(name) for key in target.keys for name, entry in REGISTRY.items() if entry.key == key}
