"""Matches the spec's pins against the nodes of the submitted graph, and annotates the calls that come of those."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from fnmatch import fnmatchcase

from compiler.errors import InvalidSpec, did_you_mean
from compiler.ir.devices import on_device
from compiler.ir.expr import Buffer
from compiler.ir.graph import Function
from compiler.ir.origins import Origin
from compiler.ir.pins import Pin
from compiler.ir.steps import all_steps
from compiler.spec import OnDevice


def _enclosing(scope: str) -> list[str]:
    """`a.b` is in `a.b`, in `a`, and in the whole model, whose path is empty."""
    parts = scope.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


_NAMES: Mapping[str, Callable[[Origin], Sequence[str]]] = {
    "nodes": lambda node: [node.name],
    "op": lambda node: [node.op],
    "tensor": lambda node: [name for name in node.outputs if name],
    "scope": lambda node: _enclosing(node.scope),
}
"""What each selector may call a node."""


def resolve_pins(nodes: Sequence[Origin], given: Sequence[OnDevice]) -> dict[Origin, Pin]:
    """A node's pin is also that of the nodes in its subgraphs, which may take its place."""
    pins: dict[Origin, Pin] = {}
    indices = {selector: _index(nodes, selector) for selector in {key for each in given for key in each.selectors}}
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
    """Each node is followed by those of its subgraphs."""
    enclosing: Origin | None = None
    for node in nodes:
        if enclosing and enclosing.encloses(node):
            yield node
        else:
            enclosing = node if node in outer else None


def _index(nodes: Iterable[Origin], selector: str) -> dict[str, list[Origin]]:
    found: dict[str, list[Origin]] = {}
    for node in nodes:
        for name in _NAMES[selector](node):
            found.setdefault(name, []).append(node)
    return found


def _selected(index: Mapping[str, list[Origin]], selector: str, value: str, label: str) -> dict[Origin, None]:
    """A node's name matches itself even if it has brackets, which mean something else in a glob."""
    names = [value, *(name for name in index if fnmatchcase(name, value))] if selector == "nodes" else [value]
    if selected := dict.fromkeys(node for name in names for node in index.get(name, ())):
        return selected
    known = [name for name in index if name]
    longer = [name for name in known if name.endswith((f".{value}", f"/{value}"))]
    note = " An input or a weight cannot be pinned; pin the nodes that read it." * (selector == "tensor")
    hint = did_you_mean(value, longer or known) if known else "The model has no names or scopes for its nodes."
    raise InvalidSpec(f"{label} matches no node. {hint}{note}")


def with_pins(function: Function, pins: Mapping[Origin, Pin]) -> Function:
    """A call answers for the nodes in its subgraphs too."""

    def annotations() -> Iterator[tuple[Buffer, Pin]]:
        for call in function.calls:
            inner = (origin for step in all_steps(call.definition.steps) for origin in step.origins)
            if not call.host_duty:
                yield from ((call.results[0], pins[node]) for node in (*call.origins, *inner) if node in pins)

    return on_device(function, annotations()) if pins else function
