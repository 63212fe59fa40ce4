"""Works out the constant parts of an integer sum's epilogue at compile time, as one table for each.

    float((sum - 7 * columns[j]) + bias[j]) * (0.5 * scales[j])      becomes      float(sum + first[j]) * second[j]

Such an epilogue is long beside a short sum. With its scales in tables, layers of the same shape also share a kernel.
"""

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import Apply, Buffer, Check, Expr, Load
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten
from compiler.ir.printer import digest
from compiler.ir.reductions import Reduce
from compiler.ir.sizes import Axis
from compiler.ir.traverse import Rewriter, find, replace_all, walk
from compiler.lower.constants import Constants
from compiler.lower.segments import Segment


def tabulate_epilogues(segment: Segment) -> Segment:
    return segment.of([_with_tables(stage, segment.constants) for stage in segment.stages])


def is_tabulable(value: Expr, constants: Constants) -> bool:
    """Whether the value is known at compile time, and has no more elements than the largest constant that it reads."""
    buffers = [load.buffer for load in find(value, Load)]
    if not all(x in constants for x in buffers) or any(isinstance(x, Check | Reduce) for x in walk(value)):
        return False
    if not all(isinstance(var, Axis) and isinstance(var.extent, int) for var in value.variables):
        return False
    return sizes.largest(_table(value).outputs[0].size) <= max((sizes.largest(x.size) for x in buffers), default=1)


def tabulated(value: Expr, constants: Constants) -> Load:
    """A value that `is_tabulable`, as a load from a new constant."""
    constants.derive(table := _table(value))
    assert table.compute
    return table.compute.target


def table_of(value: Expr, constants: Constants) -> Array:
    """All the elements of a value that reads only constants."""
    return constants.computed(_table(value))


def _with_tables(stage: LoopFunction, constants: Constants) -> LoopFunction:
    compute = stage.compute
    if not compute or compute.reduction is None or compute.reduction.dtype != DType.INT32:
        return stage

    def is_constant(x: Expr) -> bool:
        return x.variables <= {*compute.axes} and is_tabulable(x, constants)

    def regrouped(node: Expr) -> Expr:
        """Integers wrap round, and so may be added in any order."""
        match node:
            case Apply("add", (Apply("add" | "sub" as op, (x, first)), second)) if node.dtype == DType.INT32:
                both = second + first if op == "add" else second - first
                return x + both if is_constant(both) else node
        return node

    value = Rewriter(regrouped).expr(compute.value)
    parts = (x for x in find(value, Apply) if x.variables and find(x, Load) and is_constant(x))
    value = replace_all(value, {x: tabulated(x, constants) for x in parts})
    return stage.computing(Compute(compute.target, compute.axes, value))


def _table(value: Expr) -> LoopFunction:
    """The stage that stores the value at every point of its axes. The result is named after its contents."""
    axes = tuple(sorted((var for var in value.variables if isinstance(var, Axis)), key=lambda axis: axis.name))
    shape = sizes.extents(axes)
    table = Buffer(f"table~{digest(f'{shape} {value}')}", value.dtype, (sizes.product(shape),))
    return LoopFunction("table", (table,), (Compute(table[flatten(axes, shape)], axes, value),))
