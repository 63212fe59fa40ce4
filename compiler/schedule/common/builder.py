"""The builder that schedules write with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from compiler.ir import sizes
from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Expr, Load, Scope
from compiler.ir.loops import Compute
from compiler.ir.sizes import Axis, Shape, Size, Var
from compiler.ir.traverse import find, on_loads
from compiler.lower.blocking import BlockedLayout


class KernelBuilder(Builder):
    """Beside its own loops, a schedule may ask for stages to run `before` or `after` them, as to pack an operand.

    Those are ordinary stages, which are scheduled in their turn, or folded if their result is a weight."""

    def __init__(self) -> None:
        super().__init__()
        self.before: list[Compute] = []
        self.after: list[Compute] = []
        self.intrinsics: dict[str, None] = {}
        self.rounds_to: str | None = None
        self.notes: dict[str, None] = {}
        """Sentences for the report, on what the config could not foresee."""

    def workspace(self, name: str, dtype: DType, shape: Shape, scope: Scope = Scope.GLOBAL) -> Buffer:
        """A buffer that lasts through all the kernels of the stage."""
        return Buffer(self.fresh(name), dtype, shape, scope=scope)

    def pack(self, value: Expr, layout: BlockedLayout) -> Load:
        """Stores the value in the layout, and gives its element at the layout's axes."""
        axes, scope = layout.axes_of(value), Scope.WEIGHTS if is_constant(value) else Scope.GLOBAL
        element = self.workspace("packed", value.dtype, sizes.extents(axes), scope)[axes]
        self.before.append(Compute(element, axes, layout.padded(value)))
        return element

    def pack_for_vectors(self, compute: Compute, along_reduction: bool) -> Compute:
        """Packs the weights that a vector would otherwise have to gather, in the order in which they are read."""
        layout = BlockedLayout(compute.all_axes if along_reduction else (*compute.summed, *compute.axes))

        def packed(load: Load) -> Expr:
            is_gathered = bool(layout.order) and sizes.stride(load.offset, layout.order[-1]) not in (0, 1)
            return self.pack(load, layout) if is_gathered and is_packable(load, layout) else load

        return Compute(compute.target, compute.axes, on_loads(packed).expr(compute.value))

    @contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        with nullcontext() if condition is TRUE else self.when(condition):
            yield

    @contextmanager
    def over(self, axes: Sequence[Axis], name: str) -> Iterator[dict[Var, Size]]:
        """A nest of loops, and the variable that stands for each of the axes in it."""
        with self.loops(name, sizes.extents(axes)) as indices:
            yield dict(zip(axes, indices))


def is_constant(value: Expr) -> bool:
    """Whether the value can be tabulated over its axes at compile time."""
    known = all(load.buffer.scope == Scope.WEIGHTS for load in find(value, Load))
    return known and all(isinstance(var, Axis) and isinstance(var.extent, int) for var in value.variables)


def is_packable(load: Load, layout: BlockedLayout) -> bool:
    """Whether the load reads a weight directly, which would take no more room in the layout."""
    return is_constant(load) and not load.children and layout.keeps_size(load)
