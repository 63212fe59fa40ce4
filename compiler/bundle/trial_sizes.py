"""The sizes at which a library is verified."""

from collections.abc import Iterator, Mapping, Sequence

from compiler.ir.expr import TRUE, Expr
from compiler.ir.sizes import Dim, Var
from compiler.ir.traverse import substitute

Sizes = Mapping[Var, int]

_REACH = 256


def trial_sizes(dims: Sequence[Dim], conditions: Sequence[Expr]) -> dict[str, Sizes]:
    """The typical, smallest, largest and an odd size, by name.

    A model may take only some sizes of its range, such as multiples of 32. A choice that breaks the library's
    `conditions` is followed by one nearby that meets them. It is kept too, since the conditions could be wrong.
    """
    choices: dict[str, Sizes] = {
        "typical": {dim: dim.typical for dim in dims},
        "smallest": {dim: dim.low for dim in dims},
        "largest": {dim: dim.high for dim in dims},
        "odd": {dim: _odd_size(dim, position) for position, dim in enumerate(dims)},
    }
    mended = {f"near {name}": _mended(sizes, dims, conditions) for name, sizes in choices.items()}
    return choices | {name: sizes for name, sizes in mended.items() if sizes}


def _odd_size(dim: Dim, position: int) -> int:
    """A size that leaves remainders in the tiles, and that other dimensions of the same range do not get."""
    size = (dim.low + (dim.high - dim.low) // 3 | 1) + 2 * position
    untried = (n for n in (size, size + 2, size - 2, dim.low + 1 | 1) if dim.low < n < dim.high and n != dim.typical)
    return next(untried, min(dim.low | 1, dim.high))


def _mended(sizes: Sizes, dims: Sequence[Dim], conditions: Sequence[Expr]) -> Sizes | None:
    """Meets the conditions one after another, without breaking those before."""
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
    """Nearest first: one dimension by a distance, or all of them to a multiple of it."""
    for step in range(1, _REACH + 1):
        for dim in dims:
            for size in (sizes[dim] - step, sizes[dim] + step):
                if dim.low <= size <= dim.high:
                    yield {dim: size}
        yield {dim: _multiple(dim, sizes[dim], step) for dim in dims}


def _multiple(dim: Dim, size: int, step: int) -> int:
    below = size - size % step
    return next((n for n in (below, below + step) if dim.low <= n <= dim.high), size)
