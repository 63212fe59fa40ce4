"""Prints a kernel whose body is a `BlockProgram` in Triton's language. It has the signature of any kernel of a device:

    name(arena, weights, site, offset of each buffer..., each size...)

A tile is a variable, and an axis of a tile is a `tl.arange` that is broadcast along the others. Triton computes both
sides of a choice, so the conditions of the guards around a load become its **mask**.

A block goes on after a failed check, as cooperating threads do in `device`. A load whose address comes from data is
therefore also masked by the bounds of its buffer.

Starting a kernel takes about as long as running a small one. From sm_90 on the two overlap: a kernel first waits until
the previous one has ended, and then lets the next one start, which waits in its turn.
"""

import keyword
import math
import re
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

from compiler.codegen.device import DeviceKernel, has_lookup, index_type
from compiler.codegen.helpers import Uses
from compiler.codegen.text import c_identifier
from compiler.ir import expr as e
from compiler.ir import loops, sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import TRUE, Buffer, Const, Expr, Load, Scope
from compiler.ir.guards import clamp_bounds
from compiler.ir.loops import Block, BlockProgram, LoopFunction
from compiler.ir.primitives import PRIMITIVES
from compiler.ir.reductions import Reduce, Terms
from compiler.ir.sizes import Atom, Axes, Axis, Dim, Size, Var
from compiler.ir.traverse import find, walk

_WARP = 32
_HEAD = "import triton\nimport triton.language as tl\nfrom triton.language.extra import cuda, libdevice\n"
_RESERVED = ("tl", "triton", "cuda", "libdevice", "range", "float", "arena", "weights", "site")
_NAN = "propagate_nan=tl.PropagateNan.ALL"
_COMBINERS = {"max": f"tl.maximum(a, b, {_NAN})", "min": f"tl.minimum(a, b, {_NAN})", "mul": "a * b"}
_DOT_PRECISIONS = {"dot_f32": ', input_precision="ieee"', "dot_tf32": ', input_precision="tf32"'}

# Triton's own `/` and `sqrt` are approximate. So is its `exp`, which suits only a softmax. Its `-x` never gives -0.
_ON_FLOATS = {
    "div": "tl.div_rn({}, {})",
    "sqrt": "tl.sqrt_rn({})",
    "exp_flushed": "tl.exp({})",
    "neg": "({} * -1.0)",
    "rem": "libdevice.fmod({}, {})",
    "max": f"tl.maximum({{}}, {{}}, {_NAN})",
    "min": f"tl.minimum({{}}, {{}}, {_NAN})",
    "fma": "tl.fma({}, {}, {})",
    "pow": "libdevice.pow({}, {})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "ceil")},
}
_ON_INTEGERS = {"neg": "(-{})", "not": "(~{})", "abs": "tl.abs({})", "max": "tl.maximum({}, {})"}
_ON_INTEGERS |= {"min": "tl.minimum({}, {})"}
_ON_BOOLS = {"and", "or", "xor", "not", "equal"}
_NOT_ON_INTEGERS = {"div", "rem", "pow", "fma"}


@dataclass(frozen=True)
class TritonKernel(DeviceKernel):
    """`text` is a whole Python module, and `stages` is the depth of its loops' pipelines."""

    stages: int

    @property
    def warps(self) -> int:
        return self.threads // _WARP


def why_unprintable(*values: Expr) -> str | None:
    """Names the first thing in the expressions that has no spelling here."""
    for node in walk(*values):
        if node.dtype.is_float8 or node.dtype in (DType.FLOAT64, DType.UINT64):
            return str(node.dtype)
        match node:
            case e.Apply(op, (first, *_)) if first.dtype.is_integer and op in _NOT_ON_INTEGERS:
                return f"{op} of integers"
            case e.Apply(op, (first, *_)) if first.dtype == DType.BOOL and op not in _ON_BOOLS:
                return f"{op} of bools"
            case Const(0) if math.copysign(1, node.value) < 0:
                return "negative zero"
            case Terms():
                return "reductions with several accumulators"
    return None


def print_triton_kernel(kernel: LoopFunction, name: str, remarks: list[str]) -> TritonKernel:
    """The `remarks` become comments."""
    loop, program = kernel.task_loop, kernel.block_program
    assert program
    body = loop.body if loop else kernel.body
    looked_up = (x.buffer for x in walk(*loops.expressions(body)) if isinstance(x, Load) and has_lookup(x.offset))
    limits = {var for x in looked_up for var in sizes.variables(x.size) if isinstance(var, Dim)}
    dims = tuple(sorted(replace(kernel, body=body).dims | limits, key=lambda dim: (dim.name, dim.bounds)))

    printer = _Printer("tl.int32" if index_type(kernel) == "i32" and not limits else "tl.int64")
    params = ["arena", "weights", "site"]
    for buffer in kernel.params:
        x, base = printer.declare(buffer, buffer.name), "weights" if buffer.scope == Scope.WEIGHTS else "arena"
        params.append(printer.fresh(f"{x}_offset"))
        element = "tl.int8" if buffer.dtype == DType.BOOL else _type(buffer.dtype)
        printer.add(f"{x} = ({base} + {params[-1]}).to(tl.pointer_type({element}))")
    for dim in dims:
        params.append(printer.fresh(f"given_{dim.name}"))
        printer.add(f"{printer.declare(dim, f'n_{dim.name}')} = {params[-1]}.to({printer.index_type})")
    if loop:
        printer.add(f"{printer.declare(loop.axis, 'task')} = tl.program_id(0).to({printer.index_type})")
    if program.starts_early:
        printer.add("cuda.gdc_wait()")
        printer.add("cuda.gdc_launch_dependents()")
    printer.block(body)

    combiners = (f"@triton.jit\ndef combine_{op}(a, b):\n    return {_COMBINERS[op]}\n" for op in printer.combiners)
    comments = "".join(f"# {re.sub('[^ -~]', '_', remark)}\n" for remark in remarks)
    own = f"{comments}@triton.jit\ndef {name}({', '.join(params)}):\n{''.join(printer.lines)}"
    text = "\n\n".join([_HEAD, *combiners, own])
    threads, faults = program.warps * _WARP, tuple(printer.faults)
    return TritonKernel(text, threads, dims, faults, Uses(), program.starts_early, program.stages)


class _Printer:
    def __init__(self, index_type: str) -> None:
        self.index_type = index_type
        self.lines: list[str] = []
        self.faults: dict[str, int] = {}
        self.combiners: dict[str, None] = {}
        self._depth = 1
        self._names: dict[Var | Buffer, str] = {}
        self._taken = {*keyword.kwlist, *_RESERVED}
        self._lanes: Axes = ()
        """The axes of the tile that the current statement computes."""
        self._shared: set[Expr] = set()
        self._held: ChainMap[Hashable, str] = ChainMap()
        """The variable of each value that has been computed, and that no later statement can change."""
        self._held_in_statement: dict[Hashable, str] = {}

    def add(self, line: str) -> None:
        self.lines.append(f"{'    ' * self._depth}{line}\n")

    def fresh(self, hint: str) -> str:
        stem = c_identifier(hint)
        name = next(name for n in count(1) if (name := f"{stem}_{n}" if n > 1 else stem) not in self._taken)
        self._taken.add(name)
        return name

    def declare(self, item: Var | Buffer, hint: str) -> str:
        self._names[item] = self.fresh(hint)
        return self._names[item]

    # Statements

    def block(self, block: Block, mask: Expr = TRUE) -> None:
        for stmt in block:
            match stmt:
                case BlockProgram(body=body):
                    self._declare_lanes(body)
                    self.block(body)
                case loops.Let(axis, size):
                    value = self._binary(size, TRUE) if isinstance(size, sizes.Binary) else self._size(size)
                    self.add(f"{self.declare(axis, axis.name)} = {value}")
                case loops.Allocate(buffer):
                    self.declare(buffer, buffer.name)
                case loops.For(axis, body):
                    self._loop(axis, body)
                case loops.Compute(target, axes, value):
                    with self._statement(value), self._over(axes):
                        self.add(f"{self._names[target.buffer]} = {self._whole(value, TRUE)}")
                case loops.Instruction(name, _, (sums,), (a, b)):
                    c, left, right = (self._names[x.buffer] for x in (sums, a, b))
                    self.add(f"{c} = tl.dot({left}, {right}, {c}{_DOT_PRECISIONS.get(name, '')})")
                case loops.Threads(axis, body):
                    with self._over((*self._lanes, axis)):
                        self.block(body, mask)
                case loops.If(condition, then, ()):
                    self.block(then, mask & condition)
                case loops.Store(target, value):
                    with self._statement(value):
                        stored, address = self._tensor(value, TRUE), self._address(target, self._lanes, mask)
                        self.add(f"tl.store({address}, {stored}{self._masking(mask)})")
                case _:
                    raise TypeError(f"{type(stmt).__name__} cannot be printed in Triton")

    def _declare_lanes(self, body: Block) -> None:
        stmts = list(loops.statements(body))
        lanes = [axis for stmt in stmts if isinstance(stmt, loops.Compute) for axis in stmt.all_axes]
        for axis in dict.fromkeys(lanes + [stmt.axis for stmt in stmts if isinstance(stmt, loops.Threads)]):
            widened = "" if self.index_type == "tl.int32" else f".to({self.index_type})"
            self.add(f"{self.declare(axis, axis.name)} = tl.arange(0, {axis.extent}){widened}")

    def _loop(self, axis: Axis, body: Block) -> None:
        """The counter has the type of its bound, and so is cast to that of all other indices."""
        extent, counter = self._size(axis.extent), self.fresh(f"{axis.name}_number")
        self.add(f"for {counter} in range({extent}):")
        self._depth, self._held = self._depth + 1, self._held.new_child()
        self.add(f"{self.declare(axis, axis.name)} = tl.cast({counter}, {self.index_type})")
        self.block(body)
        self._depth, self._held = self._depth - 1, self._held.parents

    @contextmanager
    def _statement(self, value: Expr) -> Iterator[None]:
        uses = Counter(child for node in walk(value) for child in node.children)
        self._shared, self._held_in_statement = {node for node, n in uses.items() if n > 1}, {}
        yield

    @contextmanager
    def _over(self, lanes: Axes) -> Iterator[None]:
        outer, self._lanes = self._lanes, lanes
        yield
        self._lanes = outer

    # Values

    def _whole(self, value: Expr, mask: Expr) -> str:
        """The value in the full shape of the current tile."""
        if isinstance(value, Const):
            return self._full(value, self._lanes)
        text = self._spell(value, mask)
        return text if _spans(value.variables, self._lanes) else f"tl.broadcast_to({text}, {_shape(self._lanes)})"

    def _tensor(self, value: Expr, mask: Expr) -> str:
        """As `_expr`, for where Triton would give a bare number a type of its own."""
        return self._full(value, ()) if isinstance(value, Const) else self._expr(value, mask)

    def _full(self, value: Const, lanes: Axes) -> str:
        if value.dtype.is_half:
            return f"tl.full({_shape(lanes)}, {_number(value)}, tl.float32).to({_type(value.dtype)})"
        return f"tl.full({_shape(lanes)}, {_number(value)}, {_type(value.dtype)})"

    def _expr(self, node: Expr, mask: Expr, *, is_named: bool = False) -> str:
        """`mask` says in which lanes the value is wanted. It loads and checks in no others."""
        if isinstance(node, Const):
            is_normal = node.dtype == DType.FLOAT32 and not 0 < abs(node.value) < node.dtype.finfo.smallest_normal
            return _number(node) if is_normal or node.dtype == DType.INT32 else self._full(node, ())
        loads = find(node, Load)
        is_global = any(load.buffer.scope != Scope.LOCAL for load in loads)
        mask = mask if is_global or find(node, e.Check) else TRUE
        reads_tile = any(load.buffer.scope == Scope.LOCAL for load in loads + find(mask, Load))
        held, key = self._held_in_statement if reads_tile else self._held, (node, mask, self._lanes)
        if key not in held:
            text = self._spell(node, mask)
            if not (is_named or node in self._shared or isinstance(node, e.Check) or text.startswith("tl.load(")):
                return text
            held[key] = self._named("v", text)
        return held[key]

    def _named(self, hint: str, text: str) -> str:
        if text.isidentifier():
            return text
        self.add(f"{(name := self.fresh(hint))} = {text}")
        return name

    def _spell(self, node: Expr, mask: Expr) -> str:
        match node:
            case e.Index(size):
                return f"({self._size(size, mask)}).to(tl.int64)"
            case e.NonNegative(size):
                return self._comparison(size, mask)
            case Load(buffer, indices) if buffer.scope == Scope.LOCAL:
                return self._names[buffer] + self._expansion(indices)
            case Load():
                return self._load(node, mask, e.const(0, node.dtype))
            case e.Guard(condition, then, otherwise):
                return self._guard(condition, then, otherwise, mask)
            case e.Select(condition, then, otherwise):
                return f"tl.where({', '.join(self._expr(x, mask) for x in (condition, then, otherwise))})"
            case e.Cast(value, dtype):
                return self._cast(value, dtype, mask)
            case e.Apply(op, args):
                return self._apply(op, args, mask)
            case e.Check(condition, value, message):
                self._check(e.guard(mask, ~condition, False), message)
                return self._tensor(value, mask)
            case Reduce(str(op), axes, body):
                with self._over((*self._lanes, *axes)):
                    terms, along = self._whole(body, mask), len(self._lanes) - 1
                self.combiners |= {} if op == "add" else {op: None}
                return f"tl.sum({terms}, {along})" if op == "add" else f"tl.reduce({terms}, {along}, combine_{op})"
        raise TypeError(f"{node} cannot be printed in Triton")

    def _guard(self, condition: Expr, then: Expr, otherwise: Expr, mask: Expr) -> str:
        """A padded load stays a single load, since Triton copies only those to shared memory ahead of their step."""
        if isinstance(then, e.Guard) and then.otherwise is otherwise and not find(then.condition, Load):
            return self._guard(condition & then.condition, then.then, otherwise, mask)
        if find(condition, Load) and mask is not TRUE:  # The condition is itself computed only under the mask.
            chosen, other = e.guard(mask, condition, False), e.guard(mask, ~condition, False)
        else:
            chosen, other = mask & condition, mask & ~condition
        if isinstance(then, Load) and then.buffer.scope != Scope.LOCAL and isinstance(otherwise, Const):
            return self._load(then, chosen, otherwise)
        return f"tl.where({self._expr(condition, mask)}, {self._expr(then, chosen)}, {self._expr(otherwise, other)})"

    def _load(self, load: Load, mask: Expr, other: Const) -> str:
        tests = [] if mask is TRUE else [self._expr(mask, TRUE, is_named=True)]
        if has_lookup(load.offset):
            offset = self._named("offset", self._size(load.offset, mask))
            tests += [f"({offset} >= 0)", f"({offset} < {self._size(load.buffer.size)})"]
        lanes = tuple(axis for axis in self._lanes if axis in mask.variables | load.variables)
        masking = f", mask={' & '.join(tests)}, other={_number(other)}" if tests else ""
        text = f"tl.load({self._address(load, lanes, mask)}{masking})"
        return f"({self._named('v', text)} != 0)" if load.dtype == DType.BOOL else text

    def _address(self, place: Load, lanes: Axes, mask: Expr) -> str:
        """A pointer that varies along all the `lanes`. The part that is the same for the whole tile comes first."""
        varying = self._varying(place.offset)
        parts = [self._size(part, mask) for part in (place.offset - varying, varying) if part != 0]
        if not _spans(sizes.variables(varying), lanes):
            shape = [axis.extent if axis in lanes else 1 for axis in self._lanes]
            parts.append(f"tl.zeros({shape}, tl.int32)")
        return " + ".join([self._names[place.buffer], *map(_grouped, parts)])

    def _masking(self, mask: Expr) -> str:
        return "" if mask is TRUE else f", mask={self._expr(mask, TRUE, is_named=True)}"

    def _check(self, fails: Expr, message: str) -> None:
        failed = self._tensor(fails, TRUE)
        is_tile = not fails.variables.isdisjoint(self._lanes)
        self.add(f"if tl.max({failed}.to(tl.int32)) != 0:" if is_tile else f"if {failed}:")
        number = self.faults.setdefault(message, len(self.faults))
        self.add(f"    tl.atomic_cas(arena.to(tl.pointer_type(tl.int32)), 0, site.to(tl.int32) + {number})")

    def _cast(self, value: Expr, dtype: DType, mask: Expr) -> str:
        """It follows `dtypes.convert`."""
        text = self._expr(value, mask, is_named=value.dtype.is_float and dtype.is_integer)
        if (value.dtype.is_half or dtype.is_half) and DType.FLOAT32 not in (value.dtype, dtype):
            text = f"{text}.to(tl.float32)"
        if dtype == DType.BOOL:
            return f"({text} != 0)"
        if value.dtype.is_float and dtype.is_integer:
            if (ends := clamp_bounds(value)) and max(map(abs, ends)) < 1 << 31:
                text = f"{text}.to(tl.int32)"
            else:
                text = f"tl.where(tl.abs({text}) < {2.0**63}, {text}, {-(2.0**63)}).to(tl.int64)"
        return f"{text}.to({_type(dtype)})"

    def _apply(self, op: str, args: tuple[Expr, ...], mask: Expr) -> str:
        dtype, infix = args[0].dtype, PRIMITIVES[op].infix
        if infix and op != "div":
            return f"({self._expr(args[0], mask)} {infix} {self._expr(args[1], mask)})"
        if op in ("shift_left", "shift_right"):
            value, by, bits = (
                self._tensor(args[0], mask),
                self._named("by", self._tensor(args[1], mask)),
                8 * dtype.bytes,
            )
            fits = f"({by} >= 0) & ({by} < {bits})"
            if op == "shift_right" and dtype.is_signed:
                return f"({value} >> tl.where({fits}, {by}, {bits - 1}))"
            return f"tl.where({fits}, {value} {'<<' if op == 'shift_left' else '>>'} {by}, 0)"
        if dtype.is_float and op in _ON_FLOATS and op not in ("rem", "pow"):
            return _ON_FLOATS[op].format(*(self._expr(x, mask) for x in args))
        form = _ON_FLOATS.get(op, f"libdevice.{op}({{}})") if dtype.is_float else _ON_INTEGERS[op]
        return form.format(*(self._tensor(x, mask) for x in args))

    # Indices

    def _size(self, size: Size, mask: Expr = TRUE) -> str:
        """The `mask` is for the indices that it looks up."""
        return sizes.spell(size, lambda atom: self._atom(atom, mask))

    def _atom(self, atom: Atom, mask: Expr) -> str:
        if isinstance(atom, Var):
            return self._names[atom] + (self._expansion((atom,)) if atom in self._lanes else "")
        if isinstance(atom, e.Lookup):
            return f"{self._expr(atom.value, mask, is_named=True)}.to({self.index_type})"
        assert isinstance(atom, sizes.Binary)
        key = atom, self._lanes if not atom.variables.isdisjoint(self._lanes) else ()
        if has_lookup(atom):
            return self._named("index", self._binary(atom, mask))
        if key not in self._held:
            self._held[key] = self._named("index", self._binary(atom, mask))
        return self._held[key]

    def _binary(self, atom: sizes.Binary, mask: Expr) -> str:
        a, b = (_grouped(self._size(side, mask)) for side in (atom.left, atom.right))
        match atom:
            case sizes.Min() | sizes.Max():
                return f"tl.{'minimum' if isinstance(atom, sizes.Min) else 'maximum'}({a}, {b})"
            case sizes.Broadcast() | sizes.OrElse():
                return f"tl.where({a} == {int(isinstance(atom, sizes.Broadcast))}, {b}, {a})"
        b = b if sizes.bounds(atom.right)[0] > 0 else f"tl.maximum({b}, 1)"  # Only an empty tensor has such a divisor.
        if sizes.never_negative(atom.left):
            return f"{a} {'//' if isinstance(atom, sizes.Div) else '%'} {b}"
        remainder = f"({a} % {b} + {b}) % {b}"  # Triton rounds a quotient toward zero, and a size's is rounded down.
        return f"({a} - {remainder}) // {b}" if isinstance(atom, sizes.Div) else remainder

    def _comparison(self, size: Size, mask: Expr) -> str:
        """Puts the lanes on the left of `<` or `>=`. Only then does Triton see that neighbouring lanes agree, which
        it needs to know before it loads them together."""
        left = self._varying(size) or size
        if all(coefficient < 0 for _, coefficient in sizes.terms(left)):
            return f"({self._size(-left, mask)} < {self._size(size - left + 1, mask)})"
        return f"({self._size(left, mask)} >= {self._size(left - size, mask)})"

    def _varying(self, size: Size) -> Size:
        """The terms that differ between the lanes of the current tile."""
        terms = (sizes.product(monomial) * coefficient for monomial, coefficient in sizes.terms(size))
        return sizes.total(term for term in terms if not sizes.variables(term).isdisjoint(self._lanes))

    def _expansion(self, own: tuple[Size, ...]) -> str:
        """The subscript that gives a tile with the axes `own` all the axes of the current one."""
        return (
            "" if len(own) == len(self._lanes) else f"[{', '.join(':' if x in own else 'None' for x in self._lanes)}]"
        )


def _spans(variables: Set[Var], lanes: Axes) -> bool:
    """Whether a value that depends on these variables has the whole shape of a tile with these `lanes`."""
    missing = [axis for axis in lanes if axis not in variables]
    return all(axis.extent == 1 for axis in missing) and len(missing) < max(len(lanes), 1)


def _grouped(text: str) -> str:
    return text if re.fullmatch(r"\w+", text) else f"({text})"


def _type(dtype: DType) -> str:
    return "tl.int1" if dtype == DType.BOOL else f"tl.{dtype}"


def _shape(lanes: Axes) -> str:
    return str(list(sizes.extents(lanes)))


def _number(value: Const) -> str:
    number = float(value.value) if value.dtype.is_float else int(value.value)
    return repr(number) if math.isfinite(number) else f'float("{number}")'
