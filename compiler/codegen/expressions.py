"""Prints expressions and sizes as C. A shared value or a check needs a statement, which is added to `lines` first."""

import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count

from compiler.codegen.helpers import TYPE_NAMES, Helper, Uses, type_name
from compiler.codegen.text import Lines, c_identifier, c_string
from compiler.ir import expr as e
from compiler.ir import sizes, vector
from compiler.ir.dtypes import DType, bits_of
from compiler.ir.expr import Buffer, Const, Expr, Load, Local
from compiler.ir.guards import clamp_bounds
from compiler.ir.primitives import PRIMITIVES
from compiler.ir.sizes import Atom, Size, Var
from compiler.ir.traverse import walk

Named = Atom | Buffer | Expr

_RESERVED = """
    auto break case char const continue default do double else enum extern float for goto if inline int long register
    restrict return short signed sizeof static struct switch typedef union unsigned void volatile while asm typeof
    bool true false linux unix least greatest quotient modulo floor_quotient floor_modulo broadcast or_else
    args sizes scratch frame kiln_size size_t
"""

_SIZE_FUNCTIONS = {
    sizes.Div: "quotient",
    sizes.Mod: "modulo",
    sizes.Min: "least",
    sizes.Max: "greatest",
    sizes.Broadcast: "broadcast",
    sizes.OrElse: "or_else",
}


class ExpressionPrinter:
    """`names` has the C name of each variable, buffer and shared part. `fail` gives the C that reports a fault."""

    size_type = "kiln_size"
    long_suffix = "LL"

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.lines, self.uses = Lines(), Uses()
        self.names: ChainMap[Named, str] = ChainMap()
        self.fail: Callable[[str], str] = lambda message: f"return {c_string(message)};"
        self._taken: ChainMap[str, None] = ChainMap(dict.fromkeys([*_RESERVED.split(), *TYPE_NAMES, *reserved]))
        self._shared: set[Expr] = set()
        self._lane: str | None = None

    def fresh(self, hint: str) -> str:
        """Returns a new name that nothing in scope has."""
        stem = c_identifier(hint)
        name = next(name for n in count(1) if (name := f"{stem}_{n}" if n > 1 else stem) not in self._taken)
        self._taken[name] = None
        return name

    def declare(self, item: Named, hint: str) -> str:
        self.names[item] = self.fresh(hint)
        return self.names[item]

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.names, self._taken = self.names.new_child(), self._taken.new_child()
        yield
        self.names, self._taken = self.names.parents, self._taken.parents

    @contextmanager
    def statement(self, *roots: Expr) -> Iterator[None]:
        """Shares the common subexpressions of `roots` within one statement. A later one may find memory changed."""
        uses = Counter(child for node in walk(*roots) for child in node.children)
        self._shared = {node for node, n in uses.items() if n > 1 and not isinstance(node, Const | vector.Splat)}
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    def expr(self, node: Expr) -> str:
        if node.lanes > 1 and self._lane:
            if isinstance(node, Local):
                return self.call("lane", node.dtype, node.lanes, self.names[node], self._lane)
            return self._spell(node)
        if node in self.names:
            return self.names[node]
        text = self._spell(node)
        return self._bind(node, text) if node in self._shared else text

    def bare(self, node: Expr) -> str:
        """Prints the expression without its outer parentheses."""
        text = self.expr(node)
        depths = accumulate((letter == "(") - (letter == ")") for letter in text[:-1])
        return text[1:-1] if text.startswith("(") and all(depths) else text

    def size(self, size: Size) -> str:
        """A named atom gets a variable, so that the C is no longer than the formula with its parts shared."""
        named: dict[Atom, str] = {}
        return sizes.spell(size, lambda atom: self._atom(atom, named))

    def element(self, load: Load) -> str:
        return f"{self.names[load.buffer]}[{self.size(load.offset)}]"

    def type(self, node: Expr) -> str:
        self.uses.types.add((node.dtype, node.lanes))
        return type_name(node.dtype, node.lanes)

    def call(self, operation: str, dtype: DType, lanes: int, *arguments: str) -> str:
        """Prints a call of a helper, and records the helper for the header."""
        self.uses.helpers[helper := Helper(operation, dtype, lanes)] = None
        return f"{helper}({', '.join(arguments)})"

    def _call_on(self, operation: str, like: Expr, *arguments: Expr) -> str:
        """Calls the helper for the type of `like`. Within a loop over lanes, every value is a scalar."""
        return self.call(operation, like.dtype, 1 if self._lane else like.lanes, *map(self.bare, arguments))

    def _variable_type(self, node: Expr) -> str:
        return type_name(node.dtype) if self._lane else self.type(node)

    def _bind(self, node: Expr, text: str) -> str:
        """Assigns `text` to a new variable, unless it is a name already, and returns the name."""
        name = text if text.isidentifier() else self.fresh("v")
        if name != text:
            self.lines.add(f"{self._variable_type(node)} {name} = {text};")
        if node.lanes == 1 or not self._lane:
            self.names[node] = name
        return name

    def _spell(self, node: Expr) -> str:
        self.uses.types.add((node.dtype, 1))
        match node:
            case Const():
                return self._literal(node)
            case e.Index(size):
                return f"(i64)({self.size(size)})"
            case e.NonNegative(size):
                return f"({self.size(size)} >= 0)"
            case Load():
                return f"({self.element(node)} != 0)" if node.dtype == DType.BOOL else self.element(node)
            case e.Apply():
                return self._apply(node)
            case e.Cast(value, dtype):
                bounds = clamp_bounds(value) if node.lanes > 1 and dtype.is_integer and not self._lane else None
                name = "fitting" if bounds and max(map(abs, bounds)) < 1 << 31 else "to"
                return self._call_on(f"{name}_{type_name(dtype)}", value, value)
            case e.Bfloat(value):
                return self._call_on("bfloat", value, value)
            case e.Select(condition, then, otherwise):
                return self._call_on("select", node, condition, then, otherwise)
            case e.Guard():
                return self._guard(node)
            case e.Check(condition, value, message):
                self.lines.add(f"if (!{self.expr(condition)}) {self.fail(message)}")
                return self.expr(value)
            case vector.Splat(value):
                return self._call_on("splat", node, value)
            case vector.VectorLoad(first):
                return self.call("load", node.dtype, node.lanes, f"&{self.element(first)}")
            case vector.Quantised(registers, zero, dtype):
                return self._call_on(f"quantised{len(registers)}_{type_name(dtype)}", registers[0], *registers, zero)
            case vector.Repeated(group):
                return self.call("repeated", node.dtype, node.lanes, f"&{self.element(group.first)}")
            case vector.Dot(sums, a, b):
                return self._call_on(f"dot{type_name(a.dtype)}", node, sums, a, b)
            case vector.MatrixDot(sums, a, b):
                return self._call_on(f"mmla{type_name(a.dtype)}", node, sums, a, b)
            case vector.Joined(low, high):
                return self._call_on("joined", node, low, high)
            case vector.Half(whole, number):
                return self._call_on(f"half_{number}", whole, whole)
            case vector.PairSums(whole):
                return self._call_on("pairsums", whole, whole)
            case vector.Fold(op, lanes):
                return self.call(f"fold_{op}", lanes.dtype, lanes.lanes, self.bare(lanes))
            case vector.PerLane():
                return self._per_lane(node)
        raise TypeError(f"{node} cannot be printed: it is not declared, or a schedule has left it")

    def _apply(self, node: e.Apply) -> str:
        op, dtype, kind = node.op, node.args[0].dtype, self._variable_type(node.args[0])
        is_scalar, primitive = kind == type_name(dtype), PRIMITIVES[node.op]
        needs_helper = self._needs_helper(op, dtype)
        if op in ("not", "neg") and not needs_helper:
            sign = "-" if op == "neg" else "!" if dtype == DType.BOOL and is_scalar else "~"
            text = f"({sign}{self.expr(node.args[0])})"
        elif not primitive.infix or (primitive.compares and not is_scalar) or needs_helper:
            bound = node.args[-1].value if isinstance(node.args[-1], vector.Splat) else node.args[-1]
            if op in ("max", "min") and dtype.is_float and isinstance(bound, Const) and not math.isnan(bound.value):
                op = "above" if op == "max" else "below"
            return self._call_on(op.replace("_", ""), node.args[0], *node.args)
        else:
            text = f"({self.expr(node.args[0])} {primitive.infix} {self.expr(node.args[1])})"
        is_promoted = is_scalar and node.dtype.is_integer and node.dtype.bytes < 4
        return f"({kind}){text}" if is_promoted else text

    def _guard(self, node: e.Guard) -> str:
        """Prints an `if`, so that only the chosen side is evaluated, and returns the variable that holds its value."""
        condition, outer = self.expr(node.condition), self.lines
        name = self.fresh("v")
        branches: list[tuple[Lines, str]] = []
        for value in (node.then, node.otherwise):
            self.lines = Lines()
            with self.scope():
                branches.append((self.lines, self.bare(value)))
        self.lines = outer
        outer.add(f"{self._variable_type(node)} {name};")
        for head, (lines, text) in zip((f"if ({condition})", "else"), branches):
            with outer.block(head):
                outer.extend(lines)
                outer.add(f"{name} = {text};")
        return name

    def _per_lane(self, node: vector.PerLane) -> str:
        """Prints a loop that computes a vector lane by lane, and returns the vector's name."""
        name = self.fresh("v")
        self.lines.add(f"{self.type(node)} {name} = {{0}};")
        with self.scope():
            self._lane = lane = self.declare(node.lane, "lane")
            with self.lines.block(f"for (kiln_size {lane} = 0; {lane} < {node.lanes}; {lane}++)"):
                value = self.expr(node.value)
                self.lines.add(f"{name}[{lane}] = {'-(i32)' if node.dtype == DType.BOOL else ''}{value};")
            self._lane = None
        return name

    def _atom(self, atom: Atom, named: dict[Atom, str]) -> str:
        if isinstance(atom, Var) or atom in self.names:
            return self.names[atom]
        if isinstance(atom, e.Lookup):
            return self._lookup(atom)
        if atom in named:
            return named[atom]
        assert isinstance(atom, sizes.Binary)
        function, divides = _SIZE_FUNCTIONS[type(atom)], isinstance(atom, sizes.Div | sizes.Mod)
        if divides and not (sizes.never_negative(atom.left) and sizes.bounds(atom.right)[0] > 0):
            function = f"floor_{function}"
        left, right = (sizes.spell(side, lambda inner: self._atom(inner, named)) for side in (atom.left, atom.right))
        text = self._size_call(function, left, right)
        if atom.is_named:
            named[atom] = self.fresh(atom.text)
            self.lines.add(f"const {self.size_type} {named[atom]} = {text};")
        return named.get(atom, text)

    def _lookup(self, atom: e.Lookup) -> str:
        return f"({self.size_type}){self._bind(atom.value, self.expr(atom.value))}"

    def _size_call(self, function: str, left: str, right: str) -> str:
        return f"{function}({left}, {right})"

    def _needs_helper(self, op: str, dtype: DType) -> bool:
        """Returns whether C's own operator could trap, or give a bool that is neither 0 nor 1."""
        return (op == "div" and not dtype.is_float) or (op in ("add", "mul") and dtype == DType.BOOL)

    def _literal(self, node: Const) -> str:
        value, dtype = node.value, node.dtype
        if dtype.is_storage:
            return f"{bits_of(value, dtype):#06x}"
        if dtype.is_float:
            digits = f"{dtype.numpy.type(abs(value))!s}{'f' if dtype == DType.FLOAT32 else ''}"
            magnitude = digits if math.isfinite(value) else self._not_finite(abs(value), dtype)
            return f"(-{magnitude})" if math.copysign(1, value) < 0 else magnitude
        if dtype.bytes >= 4 and dtype.is_signed and value == dtype.lowest:
            return f"{dtype.upper()}_MIN"
        suffix = ("" if dtype.is_signed or dtype.bytes < 4 else "U") + (self.long_suffix if dtype.bytes == 8 else "")
        return f"({int(value)}{suffix})" if value < 0 else f"{int(value)}{suffix}"

    def _not_finite(self, value: float, dtype: DType) -> str:
        suffix = "f" if dtype == DType.FLOAT32 else ""
        return f'__builtin_nan{suffix}("")' if math.isnan(value) else f"__builtin_inf{suffix}()"
