"""Matches the spec's pins against the nodes of the submitted graph, and annotates the calls of those nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from fnmatch import fnmatchcase

from compiler.errors import InvalidSpec, did_you_mean
from compiler.ir.devices import on_device
from compiler.ir.expr import Buffer
from compiler.ir.graph import Function
from compiler.ir.origins import Origin, Place
from compiler.ir.pins import Pin
from compiler.ir.steps import all_steps
from compiler.spec import OnDevice

PinsByPlace = Mapping[Place, Pin]
"""Pins by the path of a node's graph, and its index there."""


def _enclosing(scope: str) -> list[str]:
    """The scopes that contain `scope`: for `a.b`, the whole model (an empty path), `a` and `a.b`."""
    parts = scope.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


_NAMES: Mapping[str, Callable[[Origin], Sequence[str]]] = {
    "nodes": lambda node: [node.name],
    "op": lambda node: [node.op],
    "tensor": lambda node: [name for name in node.outputs if name],
    "scope": lambda node: _enclosing(node.scope),
}
"""For each selector, the values that match a given node."""


def resolve_pins(nodes: Sequence[Origin], given: Sequence[OnDevice]) -> dict[Origin, Pin]:
    """The pin of each pinned node. The nodes in a node's subgraphs inherit its pin, since they may replace it."""
    pins: dict[Origin, Pin] = {}
    indices = {key: _nodes_by_name(nodes, key) for key in {key for each in given for key in each.selectors}}
    for number, each in enumerate(given):
        label = f"on_device[{number}] ({', '.join(f'{key} {value!r}' for key, value in each.selectors.items())})"
        first, *others = (_selected(indices[key], key, value, label) for key, value in each.selectors.items())
        if not (matched := [node for node in first if all(node in other for other in others)]):
            raise InvalidSpec(f"{label} matches no node: each of its selectors matches some, but none matches all.")
        matched += _inside(nodes, set(matched))
        pin = Pin(each.device, each.is_fixed, each.backend, label)
        pins |= {node: pins[node].joined(pin, node) if node in pins else pin for node in matched}
    return pins


def _inside(nodes: Sequence[Origin], outer: Set[Origin]) -> Iterator[Origin]:
    """The nodes in the subgraphs of the `outer` nodes. In `nodes`, a node is followed by those of its subgraphs."""
    enclosing: Origin | None = None
    for node in nodes:
        if enclosing and enclosing.encloses(node):
            yield node
        else:
            enclosing = node if node in outer else None


def _nodes_by_name(nodes: Iterable[Origin], selector: str) -> dict[str, list[Origin]]:
    found: dict[str, list[Origin]] = {}
    for node in nodes:
        for name in _NAMES[selector](node):
            found.setdefault(name, []).append(node)
    return found


def _selected(index: Mapping[str, list[Origin]], selector: str, value: str, label: str) -> dict[Origin, None]:
    """The nodes that one selector matches. A name matches itself even if it has brackets, which a glob would not."""
    names = [value, *(name for name in index if fnmatchcase(name, value))] if selector == "nodes" else [value]
    if selected := dict.fromkeys(node for name in names for node in index.get(name, ())):
        return selected
    known = [name for name in index if name]
    longer = [name for name in known if name.endswith((f".{value}", f"/{value}"))]
    note = " An input or a weight cannot be pinned; pin the nodes that read it." if selector == "tensor" else ""
    hint = did_you_mean(value, longer or known) if known else "The model has no names or scopes for its nodes."
    raise InvalidSpec(f"{label} matches no node. {hint}{note}")


def with_pins(function: Function, pins: Mapping[Origin, Pin]) -> Function:
    """Annotates each call with the pins of its nodes. A pin on a node inside a loop moves the whole loop."""

    def annotations() -> Iterator[tuple[Buffer, Pin]]:
        for call in function.calls:
            inner = (origin for step in all_steps(call.definition.steps) for origin in step.origins)
            if not call.host_duty:
                yield from ((call.results[0], pins[node]) for node in (*call.origins, *inner) if node in pins)

    return on_device(function, annotations()) if pins else function
