"""`kiln explain --node`: all that the report says of some nodes."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from app.cli.figures import percent, place, position, share_of, time
from app.cli.output import print_table
from compiler.errors import did_you_mean
from compiler.spec import NodeReport, Placement
from workers.errors import InvalidRequest


def nodes_matching(glob: str, placement: Placement) -> list[NodeReport]:
    """Returns the nodes whose name or output matches `glob`. An exact name matches even if it has brackets."""
    found = [node for node in placement.nodes if any(it == glob or fnmatchcase(it, glob) for it in _names(node))]
    if not found:
        hint = did_you_mean(glob, (name for node in placement.nodes for name in _names(node)))
        raise InvalidRequest(f"No node has a name or an output that matches {glob!r}. {hint}")
    return found


def print_nodes(nodes: Sequence[NodeReport], placement: Placement) -> None:
    for number, node in enumerate(nodes):
        if number:
            print()
        print_table(_facts(node, placement))


def _names(node: NodeReport) -> list[str]:
    return [name for name in (node.name, *node.outputs) if name]


def _facts(node: NodeReport, placement: Placement) -> Iterator[tuple[str, str]]:
    yield "node", " ".join(filter(None, [node.op, node.name, f"({position(node)})"]))
    yield "outputs", ", ".join(node.outputs)
    if node.fate == "placed":
        yield "placed", f"on {place(node.device, node.backend)}, in region {node.region}"
    else:
        yield "fate", node.fate
    if node.kernels:
        yield "kernels", ", ".join(node.kernels)
    if node.flops is not None:
        share = percent(share_of(node.flops, placement))
        yield "work", f"{share} of the FLOPs, estimated at {time(node.estimate_seconds)}"
    yield "reason", node.reason
    if node.precision:
        yield "precision", f"{node.precision} ({node.precision_code}): {node.precision_reason}"
    for declined in node.declined:
        yield "declined", f"{place(declined.device, declined.by)} ({declined.code}): {declined.reason}"
