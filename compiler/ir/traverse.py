"""Walking and rewriting expressions. A shared node is visited once."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Apply, Buffer, Const, Expr, Guard, Load, Lookup, trusted_index
from compiler.ir.primitives import PRIMITIVES
from compiler.ir.reductions import Accumulators, Reduce
from compiler.ir.sizes import Atom, Shape, Size, Var

E = TypeVar("E", bound=Expr)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every node, parents before their children and left to right."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(reversed(node.children))


def find(expr: Expr, kind: type[E]) -> list[E]:
    return [node for node in walk(expr) if isinstance(node, kind)]


def cost(expr: Expr) -> int:
    """Roughly how many instructions one value takes, at typical sizes."""
    nodes = list(walk(expr))
    once = sum(PRIMITIVES[node.op].cost for node in nodes if isinstance(node, Apply))
    loops = [node for node in nodes if isinstance(node, Reduce)]
    return once + sum(sizes.typical(sizes.product(r.shape)) * (1 + cost(r.body)) for r in loops)


class Rewriter:
    """Rebuilds expressions from the leaves up, passing each rebuilt node through `change`."""

    def __init__(self, change: Callable[[Expr], Expr] = lambda node: node) -> None:
        self._change = change
        self._done: dict[Expr, Expr] = {}

    def expr(self, node: Expr) -> Expr:
        if node not in self._done:
            self._done[node] = self._change(node.rebuild(self.expr, self.size))
        return self._done[node]

    def stored(self, value: Expr, dtype: DType) -> Expr:
        """Rewrites a value that a statement stores. `dtype` is the type of the rewritten destination."""
        return self.expr(value)

    def size(self, size: Size) -> Size:
        if not any(isinstance(atom, Lookup) for atom in sizes.atoms(size)):
            return size
        return sizes.rewrite(size, self._atom)

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Lookup):
            return trusted_index(self.expr(atom.value), atom.limit)
        return atom.rebuild(self.size)


class Substitution(Rewriter):
    """Replaces variables by sizes, all at once."""

    def __init__(self, values: Mapping[Var, Size]) -> None:
        super().__init__()
        self._values = {var: value for var, value in values.items() if value is not var}

    def expr(self, node: Expr) -> Expr:
        if node.variables.isdisjoint(self._values):
            return node
        # Where the values decide a guard, its other side is never visited, however many guards that holds in turn.
        if isinstance(node, Guard) and isinstance(condition := self.expr(node.condition), Const):
            return self.expr(node.then if condition.value else node.otherwise)
        return super().expr(node)

    def size(self, size: Size) -> Size:
        return sizes.substitute(size, self._values)


def substitute(expr: Expr, values: Mapping[Var, Size]) -> Expr:
    return Substitution(values).expr(expr)


def terms_at(reduction: Reduce, indices: Shape) -> Accumulators:
    """What one point of the reduction's axes contributes to each accumulator."""
    return tuple(map(Substitution(dict(zip(reduction.axes, indices, strict=True))).expr, reduction.terms))


def replace(expr: Expr, old: Expr, new: Expr) -> Expr:
    return Rewriter(lambda node: new if node is old else node).expr(expr)


def replace_all(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Makes all the replacements at once. A replaced node is not searched for further replacements."""
    rewriter = Rewriter()
    rewriter._done.update(replacements)
    return rewriter.expr(expr)


def on_loads(change: Callable[[Load], Expr]) -> Rewriter:
    """A rewriter that replaces each load by `change(load)`."""
    return Rewriter(lambda node: change(node) if isinstance(node, Load) else node)


def renaming(buffers: Mapping[Buffer, Buffer]) -> Rewriter:
    return on_loads(lambda load: Load(buffers.get(load.buffer, load.buffer), load.indices))
