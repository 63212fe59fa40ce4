"""Sequences and optional values. A sequence of fixed length is a tuple of tensors, and leaves no trace in a run."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from compiler.frontend.control.packing import extended
from compiler.frontend.control.pieces import Chunks, Pieces, Stack, Tail
from compiler.frontend.importer import Importer, structured
from compiler.frontend.known import shape_value
from compiler.frontend.site import Site, Value, tensor
from compiler.ir import sizes
from compiler.ir.expr import Buffer, below, index, non_negative
from compiler.ir.graph import Fate
from compiler.ir.guards import checked_index
from compiler.ir.sizes import Size
from compiler.ir.tensor import Malformed, Unsupported, compute, require
from compiler.ops.common import fixed, piecewise, replaced, scalar, single_size
from compiler.ops.shaping import concat, reshaped, split_up, squeeze, unsqueeze

_MOST_ITEMS = 4096


def concat_sequence(scope: Importer, site: Site, items: Sequence[Buffer], name: str, axis: int, stack: bool) -> Buffer:
    if len({x.dtype for x in items}) != 1:
        raise Malformed("it must join at least one tensor, and all must have one type")

    def define(*xs: Buffer) -> Buffer:
        return concat(*(unsqueeze(x, axes=[axis]) if stack else x for x in xs), axis=axis)

    return scope.graph.define("ConcatFromSequence", define, items, name, site.origins)[0]


def _items(site: Site) -> tuple[Buffer, ...]:
    if isinstance(items := site.argument(0), Pieces):
        raise Unsupported("its sequence has an open length, so it can only be measured, indexed, joined or appended to")
    if isinstance(items, Tail):
        raise Unsupported("its sequence is carried by a loop that cannot be unrolled, which can only append to it")
    if not isinstance(items, tuple):
        raise Malformed("its first input must be a sequence")
    return items


def _from_pieces(scope: Importer, site: Site, pieces: Pieces, define: Callable[[Pieces], Buffer]) -> Sequence[Value]:
    """Adds the call that `define` computes from a sequence of open length."""
    return scope.define(site, lambda *tensors: define(pieces.with_tensors(iter(tensors))), pieces.tensors)


def _position(value: Value) -> Buffer:
    if (given := tensor(value, "the position")).size != 1 or not given.dtype.is_integer:
        raise Malformed(f"the position must be one integer, but is {given.type}")
    return given


def _known_position(scope: Importer, value: Value, length: int, default: int, last: int) -> int | None:
    """The position in `value`, or else `default`, as an index from 0 to `last`. It is None if it depends on data."""
    if value is None:
        place = default
    elif (given := _position(value)) in scope.graph.constants:
        place = scope.graph.constants[given].item()
    else:
        return None
    if not -length <= place <= last:
        raise Malformed(f"a sequence of {length} tensors has no position {place}")
    return place + length if place < 0 else place


def _require_constant(place: int | None) -> int:
    if place is None:
        raise Unsupported("its position must be a constant; fix the input that decides it through `constants`")
    return place


def _folded(scope: Importer, site: Site, value: Value) -> list[Value]:
    fate = Fate("folded", "It only arranges tensors, which is done at compile time.")
    scope.graph.fates.update(dict.fromkeys(site.origins, fate))
    return [value]


@structured("SequenceEmpty")
def _empty(scope: Importer, site: Site) -> Sequence[Value]:
    return _folded(scope, site, ())


@structured("SequenceConstruct")
def _construct(scope: Importer, site: Site) -> Sequence[Value]:
    return _folded(scope, site, tuple(tensor(value, "an input") for value in site.arguments))


@structured("SequenceInsert")
def _insert(scope: Importer, site: Site) -> Sequence[Value]:
    if isinstance(given := site.argument(0), Pieces | Tail) and site.argument(2) is None:
        item = tensor(site.argument(1), "the new item")
        return _folded(scope, site, extended(scope, given, (item,), site.names[0], site.origins))
    items = _items(site)
    at = _require_constant(_known_position(scope, site.argument(2), len(items), len(items), len(items)))
    return _folded(scope, site, (*items[:at], tensor(site.argument(1), "the new item"), *items[at:]))


@structured("SequenceErase")
def _erase(scope: Importer, site: Site) -> Sequence[Value]:
    items = _items(site)
    at = _require_constant(_known_position(scope, site.argument(1), len(items), -1, len(items) - 1))
    return _folded(scope, site, (*items[:at], *items[at + 1 :]))


@structured("SequenceLength")
def _length(scope: Importer, site: Site) -> Sequence[Value]:
    given = site.argument(0)
    length = given.length if isinstance(given, Pieces) else len(_items(site))
    return scope.define(site, lambda: compute([], lambda _: index(length)), [])


@structured("SequenceAt")
def _at(scope: Importer, site: Site) -> Sequence[Value]:
    given, position = site.argument(0), _position(site.argument(1))
    if isinstance(given, Pieces):
        place = single_size(shape_value(scope.graph, position, site, None))
        return _from_pieces(scope, site, given, partial(_checked_item, place))
    items = _items(site)
    if (at := _known_position(scope, position, len(items), 0, len(items) - 1)) is not None:
        return _folded(scope, site, items[at])
    if len({x.type for x in items}) != 1:
        raise Unsupported("its position is not a constant, so the sequence must hold tensors of one type and shape")

    def define(which: Buffer, *xs: Buffer) -> Buffer:
        chosen = checked_index(scalar(which), len(xs))
        return compute(xs[0].shape, lambda i: piecewise(chosen, [1] * len(xs), lambda n, _: xs[n][i]))

    return scope.define(site, define, [position, *items])


def _checked_item(place: Size, pieces: Pieces) -> Buffer:
    length = pieces.length
    require(non_negative(place + length) & below(place, length), "the position is outside the sequence")
    from_start = place + length * sizes.clamp(-place, 0, 1)
    return pieces.item(sizes.clamp(from_start, 0, sizes.greatest(length, 1) - 1))


@structured("SplitToSequence")
def _split(scope: Importer, site: Site) -> Sequence[Value]:
    x, options, given = tensor(site.argument(0), "the input"), scope.attributes(site), site.argument(1)
    axis = options.get("axis", 0)
    if not -x.rank <= axis < x.rank:
        raise Malformed(f"axis {axis} does not exist in rank {x.rank}")
    axis, keep = axis % x.rank, bool(given or options.get("keepdims", 1))
    split = 1 if given is None else _split_sizes(scope, site, tensor(given, "split"), x.shape[axis])
    if not isinstance(split, tuple):
        if (each := fixed(split, "the size of a part")) < 1:
            raise Malformed(f"the size of a part must be positive, but is {each}")
        count = sizes.ceil_divide(x.shape[axis], each)
        if not (isinstance(count, int) and count <= _MOST_ITEMS):
            return _split_open_length(scope, site, x, axis, each, keep)
        split = (*[each] * (count - 1), x.shape[axis] - each * (count - 1))[:count]
    if not split:
        return _folded(scope, site, ())

    def define(whole: Buffer) -> list[Buffer]:
        parts = split_up(whole, outputs=len(split), axis=axis, split=split)
        return parts if keep else [squeeze(part, axes=[axis]) for part in parts]

    return [scope.define(site, define, [x])]


def _split_sizes(scope: Importer, site: Site, split: Buffer, extent: Size) -> Size | tuple[Size, ...]:
    """The size of every part, or a size for each. PyTorch asks for single slices with a vector of ones."""
    if not split.dtype.is_integer:
        raise Malformed(f"split must hold integers, but is {split.type}")
    each = scope.graph.fill(split)
    if isinstance(each, int) and split.rank == 1 and split.size * each == extent:
        return each
    given: Size | tuple[Size, ...] = scope.value_of(site, split, "split")
    return given


def _split_open_length(scope: Importer, site: Site, x: Buffer, axis: int, each: int, keep: bool) -> Sequence[Value]:
    if not keep:
        return _folded(scope, site, Stack(x, axis))
    if x.shape[axis] % each != 0:
        return _folded(scope, site, Chunks(x, axis, each))
    shape = replaced(x.shape, axis, x.shape[axis] // each, each)
    (parts,) = scope.define(site, lambda whole: reshaped(whole, shape), [x])
    return [Stack(parts, axis)]


@structured("ConcatFromSequence")
def _concat(scope: Importer, site: Site) -> Sequence[Value]:
    options = scope.attributes(site)
    axis, new_axis = options["axis"], bool(options.get("new_axis"))
    if isinstance(given := site.argument(0), Pieces):
        return _from_pieces(scope, site, given, lambda pieces: pieces.concatenated(axis, new_axis))
    return [concat_sequence(scope, site, _items(site), site.names[0], axis, new_axis)]


@structured("SequenceMap")
def _map(scope: Importer, site: Site) -> Sequence[Value]:
    """Imports the body once for each item. An input that is a plain tensor is passed to every item's body."""
    length = len(_items(site))
    columns = [x if isinstance(x, tuple) else (tensor(x, "an input"),) * length for x in site.arguments]
    if any(len(column) != length for column in columns):
        raise Malformed(f"its sequences must be equally long, but have {[len(each) for each in columns]} tensors")
    rows = []
    for n, row in enumerate(zip(*columns)):
        with scope.model.expansion.trip(to_come=length - n - 1):
            rows.append(scope.run_subgraph(site, "body", row, str(n)))
    _folded(scope, site, None)
    outputs = range(len(site.subgraph("body").output))
    return [tuple(tensor(row[n], "an output of its body") for row in rows) for n in outputs]


@structured("Optional")
def _optional(scope: Importer, site: Site) -> Sequence[Value]:
    return _folded(scope, site, site.argument(0))


@structured("OptionalHasElement")
def _has_element(scope: Importer, site: Site) -> Sequence[Value]:
    return _folded(scope, site, scope.graph.constant(site.names[0], np.array(site.argument(0) is not None)))


@structured("OptionalGetElement")
def _get_element(scope: Importer, site: Site) -> Sequence[Value]:
    if site.argument(0) is None:
        raise Malformed("its input holds no value")
    return _folded(scope, site, site.argument(0))
