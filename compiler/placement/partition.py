"""Merges the connected calls of each backend into the largest regions that can still run one after another.

    a = abs(x)   B           a and b merge. d is B's too, and reads b, but a region that held both would need c
    b = relu(a)  B           before it ends and give c's operand after it starts.
    c = tanh(a)  native
    d = add(b,c) B           {a, b}  >  {c}  >  {d}

A call's depth is the most changes of backend on a path to it. No path leaves a depth and returns, so neighbours of
one depth can always merge, and one pass finds them. What is left to try is then only pairs of whole regions.
"""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter
from itertools import combinations

from compiler.ir.graph import Call, Function

Graph = dict[int, set[int]]


def partition(function: Function, fallback: str) -> list[Function]:
    """The regions of an annotated function, in an order in which they can run. Each has the attribute `backend`.

    The `fallback` backend takes whatever is left, so its calls need not be connected to share a region."""
    calls, sources = function.calls, _sources(function)
    backends = [call.get_attr("backend", "") for call in calls]
    depths: list[int] = []
    leaders = _Leaders(len(calls))
    first_at_depth: dict[int, int] = {}
    for call, backend in enumerate(backends):
        depths.append(max((depths[source] + (backends[source] != backend) for source in sources[call]), default=0))
        for source in sources[call]:
            if (depths[source], backends[source]) == (depths[call], backend):
                leaders.merge(source, call)
        if backend == fallback:
            leaders.merge(first_at_depth.setdefault(depths[call], call), call)

    while pair := _mergeable(graph := leaders.contracted(sources), backends, fallback):
        leaders.merge(*pair)
    members = defaultdict(list)
    for position, each in enumerate(calls):
        members[leaders.of(position)].append(each)
    order = TopologicalSorter({region: sorted(graph[region]) for region in sorted(graph)}).static_order()
    return [_region(function, f"region{number}", members[leader]) for number, leader in enumerate(order)]


def _sources(function: Function) -> Graph:
    """For each call, by position, those whose data or learnt sizes it needs."""
    givers: dict[object, int] = {}
    sources: Graph = {}
    for position, call in enumerate(function.calls):
        sources[position] = {givers[each] for each in (*call.reads, *call.definition.dims) if each in givers}
        givers |= dict.fromkeys((*call.results, *call.definition.learns), position)
    return sources


class _Leaders:
    """Disjoint sets of calls, each known by its first."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def of(self, call: int) -> int:
        parents = self._parents
        while parents[call] != call:
            parents[call] = parents[parents[call]]
            call = parents[call]
        return call

    def merge(self, one: int, other: int) -> None:
        first, second = sorted((self.of(one), self.of(other)))
        self._parents[second] = first

    def contracted(self, sources: Graph) -> Graph:
        graph: Graph = defaultdict(set)
        for call, needed in sources.items():
            graph[self.of(call)].update({self.of(source) for source in needed} - {self.of(call)})
        return graph


def _mergeable(graph: Graph, backends: Sequence[str], fallback: str) -> tuple[int, int] | None:
    """Two regions of one backend with no third on a path between them."""
    ancestors: dict[int, set[int]] = {}
    indirect: dict[int, set[int]] = {}
    for region in TopologicalSorter(graph).static_order():
        indirect[region] = set().union(*(ancestors[source] for source in graph[region]))
        ancestors[region] = indirect[region] | graph[region]
    pairs = [(source, region) for region in sorted(graph) for source in sorted(graph[region])]
    pairs += combinations((region for region in sorted(graph) if backends[region] == fallback), 2)
    alike = ((one, other) for one, other in pairs if backends[one] == backends[other])
    return next(
        ((one, other) for one, other in alike if one not in indirect[other] and other not in indirect[one]), None
    )


def _region(function: Function, name: str, calls: Sequence[Call]) -> Function:
    inside, results = set(calls), dict.fromkeys(result for call in calls for result in call.results)
    given = [buffer for buffer in dict.fromkeys(x for call in calls for x in call.reads) if buffer not in results]
    readers, returned = function.consumers, set(function.outputs)
    outputs = [result for result in results if result in returned or not inside.issuperset(readers.get(result, ()))]
    inputs = [buffer for buffer in given if buffer not in function.constants]
    constants = {buffer: function.constants[buffer] for buffer in given if buffer in function.constants}
    attrs = {"backend": calls[0].get_attr("backend", "")}
    return Function(name, tuple(inputs), tuple(outputs), tuple(calls), constants, attrs=attrs)
