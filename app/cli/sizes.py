"""Describes a library's varying sizes in words, and the flags that would set the open ones."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from rich.filesize import decimal

from app.specs import spell_range
from compiler.spec import OpenSizes, Placement, Range

_MOST_NAMED = 3


def _describe_range(dim: Range) -> str:
    span = f"{dim.min} or more" if dim.max is None else f"{dim.min}..{dim.max}"
    return f"{span}, typically {dim.typical}"


def size_rows(dims: Mapping[str, Range], open_sizes: OpenSizes | None) -> Iterator[tuple[str, str]]:
    """Yields a heading and a description for each dimension, and one more for the open sizes that data decides."""
    for name, dim in dims.items():
        is_open = dim.max is None or (open_sizes and name in open_sizes.dims)
        yield "open size" if is_open else "size", f"{name} is {_describe_range(dim)}"
    if open_sizes and open_sizes.tensors:
        named, rest = open_sizes.tensors[:_MOST_NAMED], open_sizes.tensors[_MOST_NAMED:]
        more = f" and {len(rest)} more" if rest else ""
        yield "open size", f"data decides the size of {', '.join(named)}{more}"


def size_sentences(dims: Mapping[str, Range], open_sizes: OpenSizes | None) -> Iterator[str]:
    """Yields what `size_rows` does, as one sentence for each heading, and then says whether memory follows the run."""
    rows = list(size_rows(dims, open_sizes))
    for heading in dict.fromkeys(heading for heading, _ in rows):
        yield f"{heading.capitalize()}s: {'; '.join(text for own, text in rows if own == heading)}."
    if open_sizes:
        yield "Memory follows the run, and the figures here are for the typical sizes."


def memory_row(memory: Mapping[str, Any]) -> tuple[str, str]:
    """Sums up the `memory` of a manifest."""
    total = f"{decimal(memory['total_bytes'])} with one thread"
    return "memory", f"follows the run; {total} at the typical sizes" if memory.get("follows_the_run") else total


def hints(placement: Placement) -> Iterator[str]:
    """Yields sentences on what the user would gain by saying more about the open sizes, each with an example."""
    if placement.open_sizes is None:
        return
    if placement.open_sizes.dims:
        name = max(placement.open_sizes.dims, key=lambda name: placement.dims[name].typical or 0)
        dim = placement.dims[name]
        usual, limited = Range(typical=dim.typical), dim.model_copy(update={"max": dim.max or 8 * (dim.typical or 1)})
        yield f"Schedules are chosen for the typical sizes. Give your own, as in {dim_flag(name, usual)}"
        yield f"With a maximum for every size, a run allocates nothing. Give one as in {dim_flag(name, limited)}"
    if placement.open_sizes.tensors:
        example = json.dumps({placement.open_sizes.tensors[0]: 1000}, ensure_ascii=False)
        yield f'A size that data decides gets its maximum from a spec, as in "bounds": {example}'


def dim_flag(name: str, dim: Range) -> str:
    """Returns the flag that gives a dimension this range, quoted for a shell."""
    return f"--dim {shlex.quote(f'{name}={spell_range(dim)}')}"
