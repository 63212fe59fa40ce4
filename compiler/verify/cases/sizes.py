"""Chooses the sizes at which a library is verified.

A kernel's paths depend on whether a size is tiny, leaves a remainder in the tiles, or takes several tasks. They do not
depend on every size being at its largest at once, which is where the cost is.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations

from compiler.ir.expr import TRUE, Expr
from compiler.ir.sizes import Dim, OpenDim, Var, value_at
from compiler.ir.traverse import substitute
from compiler.ir.types import Port, Signature

Sizes = Mapping[Var, int]

Cost = Callable[[Sizes], float]
"""Gives the cost of a case of these sizes, as a share of what a case may cost."""

TYPICAL = ("typical", "near typical")

_REACH = 256  # The search for sizes that meet a condition goes this far.
_OPEN_REACH = 4  # An open size is tried up to this multiple of its typical value.
_LEAST_OPEN_REACH = 9  # Even a batch that is typically 1 is tried up to this size.
_MOST_ALONE = 4  # At most this many dimensions each get a case at their own largest size.


def trial_sizes(signature: Signature, conditions: Sequence[Expr], cost: Cost = lambda _: 0) -> dict[str, Sizes]:
    """Returns the typical, smallest, largest and odd sizes by name, as far as they differ and give valid shapes.

    A choice that costs too much is shrunk. A dimension that is then never at its largest gets a case for itself.

    A model may take only some sizes of its range, such as multiples of 32. A choice that breaks the library's
    `conditions` is followed by one nearby that meets them. It is kept too, since the conditions could be wrong.
    """
    dims = [dim for dim in signature.dims if dim not in dict(signature.presumed)]

    def shrunk(sizes: Sizes, free: Sequence[Dim]) -> Sizes:
        while cost(sizes := as_labelled(signature, sizes)) > 1 and (smaller := halved(sizes, free)):
            sizes = smaller
        return sizes

    highest: Sizes = {dim: highest_tried(dim) for dim in dims}
    largest = shrunk(highest, dims)
    odd: Sizes = {dim: _odd_size(dim, largest[dim], position) for position, dim in enumerate(signature.dims)}
    choices: dict[str, Sizes] = {
        "typical": shrunk({dim: dim.typical for dim in dims}, dims),
        "smallest": as_labelled(signature, {dim: lowest_tried(dim) for dim in dims}),
        "largest" if all(largest[dim] == dim.high for dim in dims) else "large": largest,
        "odd": as_labelled(signature, odd),
        "unrelated sizes": odd,  # This differs from the odd case only where labels suggest more than the graph needs.
    }
    if growing := [dim for dim in dims if dim in dict(signature.initial)]:
        choices["long state"] = shrunk(_late_in_a_sequence(signature, growing, conditions), growing)
    for dim in [dim for dim in dims if largest[dim] < highest[dim]][:_MOST_ALONE]:
        others = [each for each in dims if each is not dim]
        alone = shrunk(shrunk({**largest, dim: highest[dim]}, others), [dim])
        choices[f"{'largest' if alone[dim] == dim.high else 'large'} {dim.name}"] = alone

    found: dict[str, Sizes] = {}
    for name, choice in choices.items():
        for label, sizes in (name, choice), (f"near {name}", sizes_meeting(choice, signature.dims, conditions)):
            if sizes is not None and is_valid(signature, sizes) and sizes not in found.values():
                found[label] = sizes
    return found


def _late_in_a_sequence(signature: Signature, growing: Sequence[Dim], conditions: Sequence[Expr]) -> Sizes:
    """The sizes of one token, after a state that is as long as the conditions allow."""

    def after(length: int) -> Sizes:
        own = {dim: min(max(length, dim.low), highest_tried(dim)) for dim in growing}
        return as_labelled(signature, {dim: own.get(dim, least_nonempty(dim)) for dim in signature.dims})

    relevant = [condition for condition in conditions if _holds(condition, after(1))]
    lengths = range(1, max(map(highest_tried, growing)) + 1)
    return after(bisect_left(lengths, True, key=lambda n: not all(_holds(each, after(n)) for each in relevant)))


def as_labelled(signature: Signature, sizes: Sizes) -> Sizes:
    """Gives each presumed dimension the value that its label suggests, as far as its range allows."""
    presumed = {dim: min(max(value_at(size, sizes), dim.low), dim.high) for dim, size in signature.presumed}
    return {dim: presumed[dim] if dim in presumed else sizes[dim] for dim in signature.dims}


def lowest_tried(dim: Dim) -> int:
    """An open size may be 0 although nobody has asked for that, and onnxruntime's operators are erratic there."""
    return max(dim.low, 1) if isinstance(dim, OpenDim) else dim.low


def least_nonempty(dim: Dim) -> int:
    return min(max(dim.low, 1), dim.high)


def highest_tried(dim: Dim) -> int:
    return min(dim.high, max(_OPEN_REACH * dim.typical, _LEAST_OPEN_REACH)) if isinstance(dim, OpenDim) else dim.high


def shape_at(port: Port, sizes: Sizes) -> tuple[int, ...]:
    return tuple(value_at(extent, sizes) for extent in port.type.shape)


def is_valid(signature: Signature, sizes: Sizes) -> bool:
    return all(extent >= 0 for port in signature.inputs for extent in shape_at(port, sizes))


def halved(sizes: Sizes, dims: Sequence[Dim]) -> Sizes | None:
    """Returns `sizes` with the largest of `dims` halved, or None if all of `dims` are at their least."""
    if not (free := [dim for dim in dims if sizes[dim] > max(dim.low, 1)]):
        return None
    dim = max(free, key=sizes.__getitem__)
    return {**sizes, dim: max(sizes[dim] // 2, dim.low, 1)}


def _odd_size(dim: Dim, high: int, position: int) -> int:
    """Returns a size that leaves remainders in the tiles, and that other dimensions of the same range do not get."""
    # This is an odd size a third of the way up the range, moved by 2 for each earlier dimension.
    low = lowest_tried(dim)
    size = ((low + (high - low) // 3) | 1) + 2 * position
    untried = (n for n in (size, size + 2, size - 2, (low + 1) | 1) if low < n < high and n != dim.typical)
    return next(untried, min(dim.low | 1, dim.high))


def sizes_meeting(sizes: Sizes, dims: Sequence[Dim], conditions: Sequence[Expr]) -> Sizes | None:
    """Returns sizes near `sizes` that meet all the conditions, or None. It meets them one after another."""
    for position, condition in enumerate(conditions):
        if not _holds(condition, sizes):
            tries = ({**sizes, **move} for move in _moves(sizes, [d for d in dims if d in condition.variables]))
            found = next((it for it in tries if all(_holds(each, it) for each in conditions[position::-1])), None)
            if found is None:
                return None
            sizes = found
    return sizes


def _holds(condition: Expr, sizes: Sizes) -> bool:
    return substitute(condition, sizes) is TRUE


def _moves(sizes: Sizes, dims: Sequence[Dim]) -> Iterator[Sizes]:
    """Yields changes of sizes, nearest first: one dimension moves by a step, or all move to a multiple of the step.
    Last come larger changes: one takes the size of another, or all shrink, as to fit a decoder's context."""
    for step in range(1, _REACH + 1):
        for dim in dims:
            for size in (sizes[dim] - step, sizes[dim] + step):
                if lowest_tried(dim) <= size <= dim.high:
                    yield {dim: size}
        yield {dim: _multiple(dim, sizes[dim], step) for dim in dims}
    for dim, other in permutations(dims[::-1], 2):
        if dim.low <= sizes[other] <= dim.high:
            yield {dim: sizes[other]}
    for halvings in range(1, max((sizes[dim] for dim in dims), default=0).bit_length()):
        yield {dim: max(sizes[dim] >> halvings, lowest_tried(dim)) for dim in dims}


def _multiple(dim: Dim, size: int, step: int) -> int:
    below = size - size % step
    return next((n for n in (below, below + step) if lowest_tried(dim) <= n <= dim.high), size)
