"""Stores the operands of a Concat or a pad inside its result, so that nothing has to copy them there.

    t[p, c] = relu(sum(...))                                   y[p, c] = relu(sum(...))
    y[p, c] = guard(c < 64, t[p, c], u[p, c - 64])   becomes   y[p, 64 + c] = u[p, c]
    z[p, c] = t[p, c] + 1                                      z[p, c] = y[p, c] + 1

The result is cut into boxes within which no guard changes. Where a box copies the whole of an operand, that operand is
**embedded**: its producer writes the box, and its other readers read the box. The other boxes, such as the sides of a
border, become small stages of their own.

The buffers must be flat. Afterwards a stage may write only a part of its result, so this follows all fusion.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from compiler.ir import sizes
from compiler.ir.expr import Buffer, Load
from compiler.ir.loops import Compute, LoopFunction
from compiler.ir.offsets import flatten, point
from compiler.ir.state import is_growing
from compiler.ir.steps import Embedding
from compiler.ir.traverse import on_loads, substitute
from compiler.lower.axes import divisions_of, normalised
from compiler.lower.choices import Choices
from compiler.lower.in_place.pieces import chooses_pieces, cuts_along, pieces_between, whole_copy, with_unit_stride
from compiler.lower.segments import Segment, with_provenance

_LEAST_BYTES = 32 << 10  # A smaller operand is copied within the cache, in less time than a border's launches take.
_LEAST_LINE_BYTES = 64  # A box with shorter lines would share each cache line with its neighbours.
_OPTIONS = ("embedded", "copied")


def embed_operands(segment: Segment, choices: Choices) -> Segment:
    stages = [[stage] for stage in segment.stages]
    writers = Counter(y for stage in segment.stages for y in stage.outputs)
    producers = {x.outputs[0]: n for n, x in enumerate(segment.stages) if segment.is_private(x) and _is_whole(x)}
    embeddings: dict[str, Embedding] = {}

    def embed(box: Compute, host: LoopFunction) -> bool:
        """Moves the operand that the box copies, if all the stages that touch it are none the worse for that."""
        operand = _copied(box)
        if operand is None or operand not in producers or writers[operand] > 1:
            return False
        users = [producers[operand], *segment.readers[operand]]
        moved = {n: [_moved(stage, operand, box) for stage in stages[n] if stage.compute is not box] for n in users}
        if any(None in each for each in moved.values()):
            return False
        producer = stages[users[0]][0]
        if choices.pick("algorithm", with_provenance(producer, host), _OPTIONS[0], lambda: _OPTIONS) != _OPTIONS[0]:
            return False
        for n, each in moved.items():
            stages[n] = [stage for stage in each if stage]
        stages[users[0]] = [replace(x, origins=with_provenance(host, x).origins) for x in stages[users[0]]]
        embeddings[operand.name] = Embedding(box.output.name, box.target.offset, box.axes)
        del producers[operand]
        producers.pop(box.output, None)
        return True

    for position in range(len(stages)):
        whole = stages[position]
        if len(whole) != 1 or not _can_host(host := whole[0]) or not host.compute:
            continue
        stages[position] = [host.computing(with_unit_stride(box)) for box in _boxes(host.compute)]
        boxes = [stage.compute for stage in stages[position] if stage.compute]
        # Embedding one operand rewrites the other boxes that read it, and those then stay copies.
        embedded = [embed(box, host) for box in boxes if any(x.compute is box for x in stages[position])]
        if not any(embedded):
            stages[position] = whole
    return replace(segment.of([stage for each in stages for stage in each]), embeddings=embeddings)


def _is_whole(stage: LoopFunction) -> bool:
    """Whether the stage fills all of its result, in order."""
    compute = stage.compute
    if compute is None or sizes.product(compute.shape) != compute.output.size:
        return False
    return compute.target.offset == flatten([axis.index for axis in compute.axes], compute.shape)


def _can_host(stage: LoopFunction) -> bool:
    """Whether operands may be stored inside the stage's result."""
    is_choice = stage.compute is not None and chooses_pieces(stage.compute)
    return is_choice and _is_whole(stage) and not is_growing(stage.outputs[0])


def _boxes(compute: Compute) -> Iterator[Compute]:
    """Neighbouring pieces that come to the same formula stay together, as the two halves of a Split do."""
    axis, cuts = next(((x, cuts) for x in compute.axes if len(cuts := cuts_along(compute, x)) > 2), (None, []))
    if axis is None:
        yield compute
        return
    place = compute.axes.index(axis)
    pieces = zip(pairwise(cuts), pieces_between(compute, axis, cuts))
    formulas = [(substitute(piece.value, {piece.axes[place]: axis - ends[0]}), ends) for ends, piece in pieces]
    for value, alike in groupby(formulas, key=lambda each: each[0]):
        ends = [end for _, both in alike for end in both]
        (piece,) = pieces_between(replace(compute, value=value), axis, [ends[0], ends[-1]])
        yield from _boxes(normalised(piece))


def _copied(box: Compute) -> Buffer | None:
    """The operand that the box copies whole and in order, if that is worth avoiding."""
    if (load := whole_copy(box)) is None or not box.axes:
        return None
    is_large = sizes.is_open(load.buffer.size) or sizes.typical(load.buffer.size) * load.dtype.bytes >= _LEAST_BYTES
    has_lines = sizes.typical(box.shape[-1]) * load.dtype.bytes >= _LEAST_LINE_BYTES
    return load.buffer if is_large and has_lines and load.offset == flatten(box.axes, box.shape) else None


def _moved(stage: LoopFunction, operand: Buffer, box: Compute) -> LoopFunction | None:
    """The stage with the operand in its box, or None if it would then have to divide to find an element."""
    if operand not in stage.params:
        return stage
    if not (old := stage.compute):
        return None

    def in_box(load: Load) -> Load:
        if load.buffer is not operand:
            return load
        return box.output[sizes.recombine(sizes.substitute(box.target.offset, point(box.axes, load.offset)))]

    new = normalised(old.rewritten(on_loads(in_box)))
    is_in_order = not new.axes or sizes.stride(new.target.offset, new.axes[-1]) == 1
    return stage.computing(new) if is_in_order and len(divisions_of(new)) <= len(divisions_of(old)) else None
