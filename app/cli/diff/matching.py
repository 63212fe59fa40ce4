"""Decides which nodes of two reports are the same node.

An edit shifts indices, an export may rename everything, and a name may be empty or repeated. So nodes of one operator
are paired by the best evidence that they have: their name, then their outputs, then their order among the others.
A subgraph's `path` holds its node's index, so subgraphs are compared only once their nodes are paired.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from compiler.spec import NodeReport

Nodes = Sequence[NodeReport]
Pair = tuple[NodeReport, NodeReport]
Key = Callable[[NodeReport], Hashable]


def pair_nodes(old: Nodes, new: Nodes) -> list[Pair]:
    old_graphs, new_graphs = _graphs(old), _graphs(new)

    def inside(old_owner: str, new_owner: str) -> Iterator[Pair]:
        for attribute, nodes in old_graphs[old_owner].items():
            for before, after in _in_graph(nodes, new_graphs[new_owner].get(attribute, [])):
                yield before, after
                yield from inside(_address(before), _address(after))

    return list(inside("", ""))


def _graphs(nodes: Nodes) -> dict[str, dict[str, list[NodeReport]]]:
    """Groups the nodes by the address of the node that holds their graph, and then by that node's attribute.

    For the main graph, both keys are empty.
    """
    graphs: dict[str, dict[str, list[NodeReport]]] = defaultdict(dict)
    for node in nodes:
        owner, _, attribute = (node.path or "").rpartition("/")
        graphs[owner].setdefault(attribute, []).append(node)
    return graphs


def _address(node: NodeReport) -> str:
    return f"{node.path}/{node.index}" if node.path else str(node.index)


def _in_graph(old: Nodes, new: Nodes) -> list[Pair]:
    """Pairs the nodes of one graph. `partners` maps positions in `old` to positions in `new`."""
    partners: dict[int, int] = {}
    for name in (lambda node: node.name, lambda node: ",".join(node.outputs)):
        before, after = _named_once(old, name), _named_once(new, name)
        taken = set(partners.values())
        partners = {at: after[it] for it, at in before.items() if it in after and after[it] not in taken} | partners
    for likeness in (lambda node: (node.op, node.scope), lambda node: node.op):
        partners |= _in_order(old, new, partners, likeness)
    return [(old[before], new[after]) for before, after in sorted(partners.items())]


def _named_once(nodes: Nodes, name: Key) -> dict[Hashable, int]:
    """Maps each operator and name that only one node has to the position of that node."""
    keys = [(node.op, name(node)) for node in nodes]
    counts = Counter(keys)
    return {key: at for at, key in enumerate(keys) if key[1] and counts[key] == 1}


def _in_order(old: Nodes, new: Nodes, partners: dict[int, int], likeness: Key) -> dict[int, int]:
    """Pairs the nodes of equal `likeness` as a diff pairs lines of text.

    A node that has a partner already equals only that partner, and so holds its neighbours in place.
    """
    taken = set(partners.values())
    before = [partners.get(at, likeness(node)) for at, node in enumerate(old)]
    after = [at if at in taken else likeness(node) for at, node in enumerate(new)]
    return dict(_common_subsequence(before, after))


def _common_subsequence(before: Sequence[Hashable], after: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Yields the pairs of positions of a longest common subsequence.

    difflib is greedy, and in a model of equal layers it slips by a whole layer.

    Each row of the usual table is one integer, so that thousands of nodes take a moment: bit j of `rows[i]` is set
    when `after[j]` adds nothing to what `after[:j]` has in common with `before[:i]`.
    """
    places: dict[Hashable, int] = defaultdict(int)
    for j, item in enumerate(after):
        places[item] |= 1 << j
    rows = [(1 << len(after)) - 1]
    for item in before:
        hits = rows[-1] & places[item]
        rows.append(((rows[-1] + hits) | (rows[-1] - hits)) & rows[0])
    i, j = len(before), len(after)
    while i and j:
        if before[i - 1] == after[j - 1]:
            i, j = i - 1, j - 1
            yield i, j
        elif rows[i] >> (j - 1) & 1:
            j -= 1
        else:
            i -= 1
