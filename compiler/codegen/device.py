"""A scheduled kernel in OpenCL C or CUDA C++.

    name(char *arena, const char *weights, i64 site, i64 offset of each buffer..., i64 each size...)

The arena's first int32 is the fault word. Check number `k` sets it to `site + k` on failing, unless it is set already.
The host hears of that only later, so the rest of the run must be harmless on data that was never written:

- A thread that works **alone** returns when its check fails. If data decides where it reads or how long it loops, it
  does not start after a fault.
- Threads that work **together** must all reach each barrier, so they go on. Whatever they look up is clamped to its
  range, and an address that depends on it to its buffer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from compiler.codegen.dialects import DIALECTS, Dialect
from compiler.codegen.helpers import Uses, device_header, type_name
from compiler.codegen.statements import StatementPrinter
from compiler.codegen.text import Lines
from compiler.ir import loops, sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Load, Lookup, Scope
from compiler.ir.loops import Allocate, Barrier, Block, For, Instruction, LoopFunction, Stmt, Threads
from compiler.ir.sizes import Dim, Size, Var
from compiler.ir.traverse import walk

_MOST_UNROLLED = 1 << 10  # Statements.


@dataclass(frozen=True)
class DeviceKernel:
    """`dims` are the sizes that it takes, in order, and `faults` the messages of its checks."""

    text: str
    threads: int
    dims: tuple[Dim, ...]
    faults: tuple[str, ...]
    uses: Uses


def device_source(texts: Sequence[str], uses: Sequence[Uses], kind: str) -> str:
    """One file of the kernels and all that they need."""
    return "\n".join([device_header(uses, DIALECTS[kind]), *texts])


def print_device_kernel(kernel: LoopFunction, name: str, kind: str) -> DeviceKernel:
    """A thread's work is a function of its own, since compilers heed `restrict` only on parameters."""
    dialect, loop = DIALECTS[kind], kernel.task_loop
    *before, threads = body = loop.body if loop else kernel.body
    assert isinstance(threads, Threads) and isinstance(threads.axis.extent, int)
    shared = [x.buffer for x in before if isinstance(x, Allocate) and x.buffer.scope == Scope.SHARED]
    dims = tuple(sorted(replace(kernel, body=body).dims, key=lambda dim: (dim.name, dim.bounds)))
    printer = _DevicePrinter(kernel, dialect)
    size_type, space = printer.size_type, dialect.global_space

    given = [f"{space}char *arena", f"{space}const char *{dialect.restrict} weights", "i64 site"]
    passed: dict[str, str] = {}  # Each parameter of the thread's function, and its argument.
    for buffer in kernel.params:
        x = printer.declare(buffer, buffer.name)
        pointer = f"{space}{'const ' * (buffer not in kernel.outputs)}{type_name(buffer.dtype)} *"
        base = "weights" if buffer.scope == Scope.WEIGHTS else "arena"
        given.append(f"i64 {x}")
        passed[f"{pointer}{dialect.restrict} {x}"] = f"({pointer})({base} + {x})"
    for buffer in shared:  # Other threads write them, so `restrict` would be false.
        x = printer.declare(buffer, buffer.name)
        passed[f"{dialect.shared_space}{type_name(buffer.dtype)} *{x}"] = x
    for dim in dims:
        n = printer.declare(dim, f"n_{dim.name}")
        given.append(f"i64 {n}")
        passed[f"{size_type} {n}"] = f"({size_type}){n}"
    if loop:
        passed[f"{size_type} {printer.declare(loop.axis, 'task')}"] = dialect.block
    passed[f"{size_type} {printer.declare(threads.axis, 'thread')}"] = dialect.thread

    if printer.heeds_faults:
        printer.lines.add("if (*fault) return;")
    printer.block((*(stmt for stmt in before if not isinstance(stmt, Allocate)), *threads.body))
    if printer.heeds_faults or printer.faults:
        passed |= {f"volatile {space}i32 *fault": f"(volatile {space}i32 *)arena", "i32 site": "(i32)site"}

    lines = Lines()
    lines.add(f"{dialect.function} void {name}_thread(")
    with lines.block(f"    {', '.join(passed)})"):
        lines.extend(printer.lines)
    lines.add()
    lines.add(f"{dialect.kernel.format(threads.axis.extent)} {name}(")
    with lines.block(f"    {', '.join(given)})"):
        for buffer in shared:
            lines.add(dialect.shared_array.format(_array(buffer, printer.names[buffer]), loops.SHARED_ALIGNMENT))
        lines.add(f"{name}_thread({', '.join(passed.values())});")
    return DeviceKernel(str(lines), threads.axis.extent, dims, tuple(printer.faults), printer.uses)


class _DevicePrinter(StatementPrinter):
    def __init__(self, kernel: LoopFunction, dialect: Dialect) -> None:
        super().__init__([*dialect.reserved, "arena", "weights", "site", "fault"])
        stmts, every_size = list(loops.statements(kernel.body)), set(_sizes_in(kernel.body))
        self._dialect = dialect
        self._is_together = any(isinstance(stmt, Barrier | Instruction) for stmt in stmts)
        self._private: set[Buffer] = set()
        follows_data = any(map(_has_lookup, every_size)) or any(isinstance(stmt, loops.While) for stmt in stmts)
        self.heeds_faults = follows_data and not self._is_together
        self.faults: dict[str, int] = {}
        self.uses.types.update((node.dtype, 1) for node in walk(*loops.expressions(kernel.body)))
        self.fail = self._fail
        self.long_suffix = dialect.long_suffix
        # A GPU has no 64-bit divider, and needs several instructions even for a 64-bit product.
        self.size_type = "i32" if max(map(_reach, every_size), default=0) < 1 << 31 else "i64"

    def element(self, load: Load) -> str:
        if self._is_together and _has_lookup(load.offset):
            return f"{self.names[load.buffer]}[{self.size(sizes.clamp(load.offset, 0, _length(load.buffer) - 1))}]"
        return super().element(load)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Barrier():
                self.lines.add(self._dialect.barrier)
            case Allocate(buffer):
                self._private.add(buffer)
                self.lines.add(f"{_array(buffer, self.declare(buffer, buffer.name))};")
            case Instruction(name, dtype, writes, reads, values):
                with self.statement(*values, *writes, *reads):
                    args = [*(f"&{self.element(place)}" for place in writes + reads), *map(self.bare, values)]
                self.lines.add(f"{self.call(name, dtype, 1, *args)};")
            case loops.Outlined(_, body):
                self.block(body)
            case _:
                super()._statement(stmt)

    def _pragma(self, loop: For) -> str | None:
        return "#pragma unroll" if self._is_unrolled(loop) else None

    def _is_unrolled(self, loop: For) -> bool:
        """A private array stays in registers only if all its indices become constants."""
        if not isinstance(loop.axis.extent, int) or _unrolled_length((loop,)) > _MOST_UNROLLED:
            return False
        moving: set[Var] = {loop.axis}
        for stmt in loops.statements(loop.body):
            if isinstance(stmt, loops.Let) and moving & sizes.variables(stmt.value):
                moving.add(stmt.axis)
        loads = (node for node in walk(*loops.expressions(loop.body)) if isinstance(node, Load))
        return any(load.buffer in self._private and moving & load.variables for load in loads)

    def _fail(self, message: str) -> str:
        record = (
            self.call("fail", DType.INT32, 1, "fault", f"site + {self.faults.setdefault(message, len(self.faults))}")
            + ";"
        )
        return record if self._is_together else f"{{ {record} return; }}"

    def _lookup(self, atom: Lookup) -> str:
        if not self._is_together:
            return super()._lookup(atom)
        clamped = self.call(
            "least", DType.UINT64, 1, self._bind(atom.value, self.expr(atom.value)), str(atom.bounds[1])
        )
        return f"({self.size_type}){clamped}"

    def _on_sizes(self, function: str, left: str, right: str) -> str:
        return self.call(
            function.replace("_", ""), DType.INT32 if self.size_type == "i32" else DType.INT64, 1, left, right
        )

    def _needs_care(self, op: str, dtype: DType) -> bool:
        return super()._needs_care(op, dtype) or (dtype.is_integer and op in ("add", "sub", "mul", "neg"))

    def _not_finite(self, value: float, dtype: DType) -> str:
        bits = int(np.array(value, dtype.numpy).view(f"u{dtype.bytes}"))
        return self.call("frombits", dtype, 1, f"{bits:#x}")


def _length(buffer: Buffer) -> int:
    return max(buffer.type.max_bytes // buffer.dtype.bytes, 1)


def _array(buffer: Buffer, name: str) -> str:
    return f"{type_name(buffer.dtype)} {name}[{_length(buffer)}]"


def _sizes_in(block: Block) -> Iterator[Size]:
    for node in walk(*loops.expressions(block)):
        yield from (node.offset,) if isinstance(node, Load) else node.parts[1]
    for stmt in loops.statements(block):
        if isinstance(stmt, For | loops.Let):
            yield stmt.axis.extent


def _has_lookup(size: Size) -> bool:
    return any(isinstance(atom, Lookup) for atom in sizes.atoms(size))


def _reach(size: Size) -> int:
    """A bound on the magnitude of every value that arises while the size is computed."""
    operands = (
        side for atom in sizes.atoms(size) if isinstance(atom, sizes.Binary) for side in (atom.left, atom.right)
    )
    return max(
        sum(
            abs(coefficient) * math.prod(max(1, *map(abs, atom.bounds)) for atom in monomial)
            for monomial, coefficient in sizes.terms(polynomial)
        )
        for polynomial in (size, *operands)
    )


def _unrolled_length(block: Block) -> int:
    """How many statements there are once every loop of a constant length is unrolled."""

    def one(stmt: Stmt) -> int:
        match stmt:
            case For(axis, body):
                return (axis.extent if isinstance(axis.extent, int) else 1) * _unrolled_length(body)
            case loops.If(_, then, otherwise):
                return _unrolled_length(then + otherwise)
            case loops.While(_, body) | loops.Outlined(_, body):
                return _unrolled_length(body)
        return not isinstance(stmt, loops.Let)

    return sum(map(one, block))
