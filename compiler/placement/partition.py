"""Merges the connected calls of each backend into the largest regions that can still run one after another.

    a = abs(x)   B           a and b merge. d is B's too, and reads b, but a region that held both would need c
    b = relu(a)  B           before it ends and give c's operand after it starts.
    c = tanh(a)  native
    d = add(b,c) B           {a, b}  >  {c}  >  {d}

A call's depth is the most changes of backend on a path to it. No path leaves a depth and returns, so neighbours of
one depth can always merge, and one pass finds them. What is left to try is then only pairs of whole regions.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from compiler.ir.graph import Call, Function

Graph = dict[int, set[int]]
Owner = tuple[str, str]


def owner_of(item: Call | Function) -> Owner:
    """Returns the device and the backend that the call or region is placed on."""
    return item.attrs["device"], item.attrs["backend"]


def partition(function: Function, loose: Set[Owner]) -> list[Function]:
    """Returns the regions of a function whose calls have owners, in an order in which they can run.

    The `loose` owners take whatever is left for their device, so their calls can share a region while unconnected."""
    calls, sources = function.calls, _sources(function)
    backends = [owner_of(call) for call in calls]
    depths: list[int] = []
    leaders = _Leaders(len(calls))
    first_at_depth: dict[tuple[int, Owner], int] = {}
    for call, backend in enumerate(backends):
        depths.append(max((depths[source] + (backends[source] != backend) for source in sources[call]), default=0))
        for source in sources[call]:
            if (depths[source], backends[source]) == (depths[call], backend):
                leaders.merge(source, call)
        if backend in loose:
            leaders.merge(first_at_depth.setdefault((depths[call], backend), call), call)

    _merge_regions(leaders, sources, backends, loose)
    members = defaultdict(list)
    for position, each in enumerate(calls):
        members[leaders.of(position)].append(each)
    order = _earliest_first(leaders.contracted(sources))
    return [_region(function, f"region{number}", members[leader]) for number, leader in enumerate(order)]


def _sources(function: Function) -> Graph:
    """Maps each call's position to those of the calls whose data or data-dependent sizes it needs."""
    producers: dict[object, int] = {}
    sources: Graph = {}
    for position, call in enumerate(function.calls):
        sources[position] = {producers[each] for each in (*call.reads, *call.definition.dims) if each in producers}
        producers |= dict.fromkeys((*call.results, *call.definition.data_dims), position)
    return sources


class _Leaders:
    """A union-find structure over the positions of calls. The leader of a set is its first call."""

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
        """Returns the graph in which each set of calls is one node."""
        graph: Graph = defaultdict(set)
        for call, needed in sources.items():
            graph[self.of(call)].update({self.of(source) for source in needed} - {self.of(call)})
        return graph


def _earliest_first(graph: Graph) -> Iterator[int]:
    """Yields a topological order that stays close to the model's own, so that tensors live no longer than there."""
    sorter = TopologicalSorter(graph)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for region in sorter.get_ready():
            heappush(ready, region)
        yield ready[0]
        sorter.done(heappop(ready))


def _merge_regions(leaders: _Leaders, sources: Graph, backends: Sequence[Owner], loose: Set[Owner]) -> None:
    """Merges two regions of one backend while any two have no third on a path between them."""
    graph = leaders.contracted(sources)
    paths = _Paths(graph)
    neighbours = [
        (x, region) for region in sorted(graph) for x in sorted(graph[region]) if backends[x] == backends[region]
    ]
    loose_regions = [region for region in sorted(graph) if backends[region] in loose]
    alike = {owner: sum(paths.members[x] for x in loose_regions if backends[x] == owner) for owner in loose}

    def merged(one: int, other: int) -> bool:
        one, other = sorted((leaders.of(one), leaders.of(other)))
        if one == other or paths.has_region_between(one, other):
            return False
        leaders.merge(one, other)
        paths.merge(one, other)
        return True

    def pairs() -> Iterator[tuple[int, int]]:
        yield from neighbours
        for region in loose_regions:
            if (unrelated := paths.first_unrelated(leaders.of(region), alike[backends[region]])) is not None:
                yield region, unrelated

    while sum(merged(*pair) for pair in pairs()):
        pass


class _Paths:
    """Knows the ancestors and descendants of each region. A set is a bit mask, with a bit for each initial region."""

    def __init__(self, graph: Graph) -> None:
        self._order = list(_earliest_first(graph))
        self.members = {region: 1 << number for number, region in enumerate(self._order)}
        self._before, self._after = dict.fromkeys(graph, 0), dict.fromkeys(graph, 0)
        for region in self._order:
            for source in graph[region]:
                self._before[region] |= self._before[source] | self.members[source]
        for region in reversed(self._order):
            for source in graph[region]:
                self._after[source] |= self._after[region] | self.members[region]

    def has_region_between(self, one: int, other: int) -> bool:
        return bool(self._after[one] & self._before[other] or self._after[other] & self._before[one])

    def first_unrelated(self, region: int, among: int) -> int | None:
        """Returns the first region in the set `among` that has no path to or from `region`."""
        found = among & ~(self._before[region] | self.members[region] | self._after[region])
        return self._order[(found & -found).bit_length() - 1] if found else None

    def merge(self, kept: int, gone: int) -> None:
        both = self.members[kept] = self.members[kept] | self.members.pop(gone)
        for reach in (self._before, self._after):
            reach[kept] = (reach[kept] | reach.pop(gone)) & ~both
            further = reach[kept] | both
            reach.update({region: found | further for region, found in reach.items() if found & both})


def _region(function: Function, name: str, calls: Sequence[Call]) -> Function:
    """Returns `calls` as a function of their own, whose outputs are the results that are needed outside them."""
    inside, results = set(calls), dict.fromkeys(result for call in calls for result in call.results)
    given = [buffer for buffer in dict.fromkeys(x for call in calls for x in call.reads) if buffer not in results]
    readers, returned = function.consumers, set(function.outputs)
    outputs = [result for result in results if result in returned or not inside.issuperset(readers.get(result, ()))]
    inputs = [buffer for buffer in given if buffer not in function.constants]
    constants = {buffer: function.constants[buffer] for buffer in given if buffer in function.constants}
    attrs = dict(zip(("device", "backend"), owner_of(calls[0])))
    return Function(name, tuple(inputs), tuple(outputs), tuple(calls), constants, attrs=attrs)
