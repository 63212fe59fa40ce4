"""Sequences and optional values. Their length is known at compile time, so they leave no trace in a run."""

from collections.abc import Sequence

import numpy as np

from compiler.frontend.importer import Importer, structured
from compiler.frontend.site import Site, Value, tensor
from compiler.ir.expr import Buffer
from compiler.ir.graph import Fate
from compiler.ir.guards import checked_index
from compiler.ir.sizes import Size
from compiler.ir.tensor import Malformed, Unsupported, compute
from compiler.ops.common import fixed, piecewise, scalar
from compiler.ops.shaping import concat, split_up, squeeze, unsqueeze

_MOST_ITEMS = 4096


def joined(scope: Importer, site: Site, parts: Sequence[Buffer], name: str, axis: int, new_axis: bool) -> Buffer:
    if len({x.dtype for x in parts}) != 1:
        raise Malformed("it must join at least one tensor, and all must have one type")

    def define(*xs: Buffer) -> Buffer:
        return concat(*(unsqueeze(x, axes=[axis]) if new_axis else x for x in xs), axis=axis)

    return scope.graph.define("ConcatFromSequence", define, parts, name, site.origins)[0]


def _items(site: Site, position: int = 0) -> tuple[Buffer, ...]:
    if not isinstance(items := site.argument(position), tuple):
        raise Malformed(f"its input {position} must be a sequence")
    return items


def _place(scope: Importer, value: Value, length: int, default: int, last: int) -> int | None:
    """A position from 0 to `last`, or None if only a run knows it."""
    if value is None:
        place = default
    elif (given := tensor(value, "the position")).size != 1 or not given.dtype.is_integer:
        raise Malformed(f"the position must be one integer, but is {given.type}")
    elif given in scope.graph.constants:
        place = scope.graph.constants[given].item()
    else:
        return None
    if not -length <= place <= last:
        raise Malformed(f"a sequence of {length} tensors has no position {place}")
    return place + length if place < 0 else place


def _fixed_place(place: int | None) -> int:
    if place is None:
        raise Unsupported("its position must be a constant; fix the input that decides it through `constants`")
    return place


def _resolved(scope: Importer, site: Site, value: Value) -> list[Value]:
    fate = Fate("folded", "It only arranges tensors, which is done at compile time.")
    scope.graph.fates.update(dict.fromkeys(site.origins, fate))
    return [value]


@structured("SequenceEmpty")
def _empty(scope: Importer, site: Site) -> Sequence[Value]:
    return _resolved(scope, site, ())


@structured("SequenceConstruct")
def _construct(scope: Importer, site: Site) -> Sequence[Value]:
    return _resolved(scope, site, tuple(tensor(value, "an input") for value in site.arguments))


@structured("SequenceInsert")
def _insert(scope: Importer, site: Site) -> Sequence[Value]:
    items = _items(site)
    at = _fixed_place(_place(scope, site.argument(2), len(items), len(items), len(items)))
    return _resolved(scope, site, (*items[:at], tensor(site.argument(1), "the new item"), *items[at:]))


@structured("SequenceErase")
def _erase(scope: Importer, site: Site) -> Sequence[Value]:
    items = _items(site)
    at = _fixed_place(_place(scope, site.argument(1), len(items), -1, len(items) - 1))
    return _resolved(scope, site, (*items[:at], *items[at + 1 :]))


@structured("SequenceLength")
def _length(scope: Importer, site: Site) -> Sequence[Value]:
    return _resolved(scope, site, scope.graph.constant(site.names[0], np.array(len(_items(site)), np.int64)))


@structured("SequenceAt")
def _at(scope: Importer, site: Site) -> Sequence[Value]:
    items, position = _items(site), tensor(site.argument(1), "the position")
    if (at := _place(scope, position, len(items), 0, len(items) - 1)) is not None:
        return _resolved(scope, site, items[at])
    if len({x.type for x in items}) != 1:
        raise Unsupported("its position is not a constant, so the sequence must hold tensors of one type and shape")

    def define(which: Buffer, *xs: Buffer) -> Buffer:
        chosen = checked_index(scalar(which), len(xs))
        return compute(xs[0].shape, lambda i: piecewise(chosen, [1] * len(xs), lambda n, _: xs[n][i]))

    return scope.graph.define("SequenceAt", define, [position, *items], site.names[0], site.origins)


@structured("SplitToSequence")
def _split(scope: Importer, site: Site) -> Sequence[Value]:
    x, options, given = tensor(site.argument(0), "the input"), scope.attributes(site), site.argument(1)
    axis = options.get("axis", 0)
    if not -x.rank <= axis < x.rank:
        raise Malformed(f"axis {axis} does not exist in rank {x.rank}")
    split = 1 if given is None else scope.value_of(site, tensor(given, "split"))
    lengths = split if isinstance(split, tuple) else _chunks(x.shape[axis], fixed(split, "the size of a part"))
    if not lengths:
        return _resolved(scope, site, ())

    def define(whole: Buffer) -> list[Buffer]:
        parts = split_up(whole, outputs=len(lengths), axis=axis, split=lengths)
        return parts if given or options.get("keepdims", 1) else [squeeze(part, axes=[axis]) for part in parts]

    return [scope.graph.define("SplitToSequence", define, [x], site.names[0], site.origins)]


def _chunks(extent: Size, each: int) -> tuple[Size, ...]:
    if each < 1:
        raise Malformed(f"the size of a part must be positive, but is {each}")
    count = fixed((extent + each - 1) // each, "the length of a sequence")
    if count > _MOST_ITEMS:
        raise Unsupported(f"a sequence can hold at most {_MOST_ITEMS} tensors, but this one has {count}")
    return (*[each] * (count - 1), extent - each * (count - 1))[:count]


@structured("ConcatFromSequence")
def _concat(scope: Importer, site: Site) -> Sequence[Value]:
    options = scope.attributes(site)
    if "axis" not in options:
        raise Malformed("it needs the attribute 'axis'")
    return [joined(scope, site, _items(site), site.names[0], options["axis"], bool(options.get("new_axis")))]


@structured("SequenceMap")
def _map(scope: Importer, site: Site) -> Sequence[Value]:
    """A tensor among the inputs is the same for every item."""
    length = len(_items(site))
    columns = [value if isinstance(value, tuple) else (value,) * length for value in site.arguments]
    if any(len(column) != length for column in columns):
        raise Malformed(f"its sequences must be equally long, but have {[len(each) for each in columns]} tensors")
    rows = [scope.run_subgraph(site, "body", row, str(n)) for n, row in enumerate(zip(*columns))]
    _resolved(scope, site, None)
    outputs = range(len(site.subgraph("body").output))
    return [tuple(tensor(row[n], "an output of its body") for row in rows) for n in outputs]


@structured("Optional")
def _optional(scope: Importer, site: Site) -> Sequence[Value]:
    return _resolved(scope, site, site.argument(0))


@structured("OptionalHasElement")
def _has_element(scope: Importer, site: Site) -> Sequence[Value]:
    return _resolved(scope, site, scope.graph.constant(site.names[0], np.array(site.argument(0) is not None)))


@structured("OptionalGetElement")
def _get_element(scope: Importer, site: Site) -> Sequence[Value]:
    if site.argument(0) is None:
        raise Malformed("its input holds no value")
    return _resolved(scope, site, site.argument(0))
