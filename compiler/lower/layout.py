"""Chooses the order of each private buffer's axes in memory.

A product with constant weights wants their axes innermost, because its vectors then run along packed weights, while
the other factor is read one element at a time and may lie in any order. For a convolution that is channels-last.
Every other stage follows the operand that it reads most of. So the order spreads from the first convolution through
activations, pads, pools and sums, and is undone only where a result is kept. No operator is named here.
An earlier pass can overrule this by naming a stage's `innermost` axis.
"""

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Expr, Load
from compiler.ir.loops import Compute
from compiler.ir.sizes import Axis, Size
from compiler.ir.traverse import find, on_loads
from compiler.lower.constants import Constants
from compiler.lower.contraction import Contraction, contraction_of
from compiler.lower.op_patterns import OpPattern
from compiler.lower.segments import Segment

Order = tuple[Axis, ...]


def choose_layouts(segment: Segment) -> Segment:
    moved: dict[Buffer, tuple[Buffer, list[int]]] = {}
    written_at: dict[str, int] = {}

    def relocated(load: Load) -> Expr:
        if load.buffer not in moved:
            return load
        buffer, positions = moved[load.buffer]
        return buffer[[load.indices[position] for position in positions]]

    stages = []
    for stage in segment.stages:
        stage = stage.rewritten(on_loads(relocated)) if any(buffer in moved for buffer in stage.inputs) else stage
        compute, is_private = stage.compute, segment.is_private(stage)
        contraction = contraction_of(stage)
        if compute and stage.innermost:
            order = tuple(sorted(compute.axes, key=lambda axis: axis.name == stage.innermost))
        elif compute and contraction:
            order = _weights_innermost(contraction, segment.constants) or _as_read(compute, segment, is_private)
        elif compute and is_private:
            order = _following_operand(compute, segment.constants, written_at)
        if compute and (contraction or is_private) and _varying(order) != _varying(compute.axes):
            old = compute.output
            new = Buffer(old.name if is_private else f"{old.name}~laid", old.dtype, tuple(a.extent for a in order))
            moved[old] = new, [compute.axes.index(axis) for axis in order]
            place = new[[axis.index for axis in order]]
            stages.append(stage.computing(Compute(place, order, compute.value)))
            if not is_private:
                copy = stage.computing(Compute(compute.target, compute.axes, place))
                stages.append(copy.with_attr("op_pattern", OpPattern.INJECTIVE))
        else:
            stages.append(stage)
        written_at |= {output.name: len(stages) for output in stage.outputs}
    return segment.of(stages, {new.name: segment.rearranged(old, order) for old, (new, order) in moved.items()})


def _varying(order: Order) -> Order:
    return tuple(axis for axis in order if axis.extent != 1)


def _weights_innermost(contraction: Contraction, constants: Constants) -> Order | None:
    compute, factors = contraction.compute, (contraction.a, contraction.b)
    weights = [each for each in factors if all(load.buffer in constants for load in find(each, Load))]
    order = tuple(sorted(compute.axes, key=lambda axis: any(axis in each.variables for each in weights)))
    return order if weights else None


def _as_read(compute: Compute, segment: Segment, is_private: bool) -> Order:
    """If the only reader sums over the innermost axis and others, they are put together, as attention's heads are."""
    readers = [segment.stages[n].compute for n in segment.readers[compute.output]]
    if not (is_private and len(readers) == 1 and (reader := readers[0])):
        return compute.axes
    load = next(load for load in find(reader.value, Load) if load.buffer is compute.output)
    summed = [a for a, index in zip(compute.axes, load.indices) if not sizes.variables(index).isdisjoint(reader.summed)]
    return tuple(sorted(compute.axes, key=lambda axis: axis in summed and compute.axes[-1] in summed))


def _following_operand(compute: Compute, constants: Constants, written_at: dict[str, int]) -> Order:
    """The order in which the stage's largest operand lies. Among equally large ones the newest leads, since the stage
    may then become its epilogue. An axis that this operand lacks stays where it is."""
    loads = [load for load in find(compute.value, Load) if load.buffer not in constants]
    if not loads:
        return compute.axes
    leader = max(loads, key=lambda x: (len(x.variables & {*compute.all_axes}), written_at.get(x.buffer.name, 0)))
    present = [axis for axis in compute.axes if axis in leader.variables]
    ordered = iter(sorted(present, key=lambda axis: -finest_step(leader.offset, axis)))
    return tuple(next(ordered) if axis in present else axis for axis in compute.axes)


def finest_step(offset: Size, axis: Axis) -> int:
    """The least distance by which the axis moves the offset."""
    steps = [
        abs(coefficient * sizes.largest(sizes.product(atom for atom in monomial if axis not in atom.variables)))
        for monomial, coefficient in sizes.terms(offset)
        if any(axis in atom.variables for atom in monomial)
    ]
    return min(steps, default=0)
