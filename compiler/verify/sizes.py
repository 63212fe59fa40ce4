"""Chooses the sizes at which a library is verified.

A kernel's paths depend on whether a size is tiny, leaves a remainder in the tiles, or takes several tasks. They do not
depend on every size being at its largest at once, which is where the cost is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from compiler.ir.expr import TRUE, Expr
from compiler.ir.sizes import Dim, Var, value_at
from compiler.ir.traverse import substitute
from compiler.ir.types import Port, Signature

Sizes = Mapping[Var, int]

Cost = Callable[[Sizes], float]
"""Gives the cost of a case of these sizes, as a share of what a case may cost."""

TYPICAL = ("typical", "near typical")

_REACH = 256  # The search for sizes that meet a condition goes this far.
_MOST_ALONE = 4  # At most this many dimensions each get a case at their own largest size.


def trial_sizes(signature: Signature, conditions: Sequence[Expr], cost: Cost = lambda _: 0) -> dict[str, Sizes]:
    """Returns the typical, smallest, largest and odd sizes by name, as far as they differ and give valid shapes.

    A choice that costs too much is shrunk. A dimension that is then never at its largest gets a case for itself.

    A model may take only some sizes of its range, such as multiples of 32. A choice that breaks the library's
    `conditions` is followed by one nearby that meets them. It is kept too, since the conditions could be wrong.
    """
    dims = signature.dims
    highest: Sizes = {dim: dim.high for dim in dims}
    largest = _shrunk(highest, dims, cost)
    choices: dict[str, Sizes] = {
        "typical": _shrunk({dim: dim.typical for dim in dims}, dims, cost),
        "smallest": {dim: dim.low for dim in dims},
        "largest" if largest == highest else "large": largest,
        "odd": {dim: _odd_size(dim, largest[dim], position) for position, dim in enumerate(dims)},
    }
    for dim in [dim for dim in dims if largest[dim] < dim.high][:_MOST_ALONE]:
        others = [each for each in dims if each is not dim]
        alone = _shrunk(_shrunk({**largest, dim: dim.high}, others, cost), [dim], cost)
        choices[f"{'largest' if alone[dim] == dim.high else 'large'} {dim.name}"] = alone

    found: dict[str, Sizes] = {}
    for name, choice in choices.items():
        for label, sizes in (name, choice), (f"near {name}", sizes_meeting(choice, dims, conditions)):
            if sizes is not None and is_valid(signature, sizes) and sizes not in found.values():
                found[label] = sizes
    return found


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


def _shrunk(sizes: Sizes, dims: Sequence[Dim], cost: Cost) -> Sizes:
    while cost(sizes) > 1 and (smaller := halved(sizes, dims)):
        sizes = smaller
    return sizes


def _odd_size(dim: Dim, high: int, position: int) -> int:
    """Returns a size that leaves remainders in the tiles, and that other dimensions of the same range do not get."""
    size = (dim.low + (high - dim.low) // 3 | 1) + 2 * position
    untried = (n for n in (size, size + 2, size - 2, dim.low + 1 | 1) if dim.low < n < high and n != dim.typical)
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
    """Yields changes of sizes, nearest first: one dimension moves by a step, or all move to a multiple of the step."""
    for step in range(1, _REACH + 1):
        for dim in dims:
            for size in (sizes[dim] - step, sizes[dim] + step):
                if dim.low <= size <= dim.high:
                    yield {dim: size}
        yield {dim: _multiple(dim, sizes[dim], step) for dim in dims}


def _multiple(dim: Dim, size: int, step: int) -> int:
    below = size - size % step
    return next((n for n in (below, below + step) if dim.low <= n <= dim.high), size)
