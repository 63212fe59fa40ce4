"""Prints a scheduled kernel in OpenCL C or CUDA C++. Its signature is

    name(char *arena, const char *weights, i64 site, i64 offset of each buffer..., i64 each size...)

The arena's first int32 is the fault word. When check number `k` fails, it sets the word to `site + k` unless it is set
already. The host reads the word only later, so the rest of the run must be harmless on data that was never written:

- An **independent** thread returns when its check fails. If data decides where the thread reads or how long it loops,
  it does not start after a fault.
- **Cooperating** threads must all reach each barrier, so they go on. An index that they read from data is clamped to
  its range, and an address that depends on such an index is clamped to its buffer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from compiler.codegen.dialects import DIALECTS, Dialect
from compiler.codegen.helpers import Uses, type_name
from compiler.codegen.kernel import array_length
from compiler.codegen.statements import StatementPrinter
from compiler.codegen.text import Lines
from compiler.ir import loops, sizes
from compiler.ir.dtypes import DType, bits_of
from compiler.ir.expr import Buffer, Load, Lookup, Scope
from compiler.ir.loops import Allocate, Barrier, Block, For, Instruction, LoopFunction, Stmt, Threads
from compiler.ir.sizes import Dim, Size, Var
from compiler.ir.traverse import walk

_MOST_UNROLLED_STATEMENTS = 1 << 10


@dataclass(frozen=True)
class DeviceKernel:
    """`dims` are the sizes that the kernel takes, in order, and `faults` are the messages of its checks."""

    text: str
    threads: int
    dims: tuple[Dim, ...]
    faults: tuple[str, ...]
    uses: Uses
    starts_early: bool
    """Whether it may be launched before the previous kernel has ended, because it waits for that itself."""


def print_device_kernel(kernel: LoopFunction, name: str, kind: str) -> DeviceKernel:
    """Prints a thread's work as a function of its own, since compilers heed `restrict` only on parameters."""
    dialect, loop = DIALECTS[kind], kernel.task_loop
    *before, threads = body = loop.body if loop else kernel.body
    assert isinstance(threads, Threads) and isinstance(threads.axis.extent, int)
    shared = [x.buffer for x in before if isinstance(x, Allocate) and x.buffer.scope == Scope.SHARED]
    looked_up = (x.buffer for x in walk(*loops.expressions(body)) if isinstance(x, Load) and has_lookup(x.offset))
    limits = {var for x in looked_up for var in sizes.variables(_last_offset(x)) if isinstance(var, Dim)}
    dims = tuple(sorted(replace(kernel, body=body).dims | limits, key=lambda dim: (dim.name, dim.bounds)))
    printer = _DevicePrinter(kernel, dialect)
    size_type, space = printer.size_type, dialect.global_space

    entry_params = [f"{space}char *arena", f"{space}const char *{dialect.restrict} weights", "i64 site"]
    passed: dict[str, str] = {}  # This maps each parameter of the thread's function to its argument.
    for buffer in kernel.params:
        x = printer.declare(buffer, buffer.name)
        pointer = f"{space}{'' if buffer in kernel.outputs else 'const '}{type_name(buffer.dtype)} *"
        base = "weights" if buffer.scope == Scope.WEIGHTS else "arena"
        entry_params.append(f"i64 {x}")
        passed[f"{pointer}{dialect.restrict} {x}"] = f"({pointer})({base} + {x})"
    for buffer in shared:  # Other threads write these buffers too, so they cannot be `restrict`.
        x = printer.declare(buffer, buffer.name)
        passed[f"{dialect.shared_space}{type_name(buffer.dtype)} *{x}"] = x
    for dim in dims:
        n = printer.declare(dim, f"n_{dim.name}")
        entry_params.append(f"i64 {n}")
        passed[f"{size_type} {n}"] = f"({size_type}){n}"
    if loop:
        passed[f"{size_type} {printer.declare(loop.axis, 'task')}"] = dialect.block_index
    passed[f"{size_type} {printer.declare(threads.axis, 'thread')}"] = dialect.thread_index

    if printer.skips_after_fault:
        printer.lines.add("if (*fault) return;")
    printer.block((*(stmt for stmt in before if not isinstance(stmt, Allocate)), *threads.body))
    if printer.skips_after_fault or printer.faults:
        passed |= {f"volatile {space}i32 *fault": f"(volatile {space}i32 *)arena", "i32 site": "(i32)site"}

    lines = Lines()
    lines.add(f"{dialect.inline_qualifiers} void {name}_thread(")
    with lines.block(f"    {', '.join(passed)})"):
        lines.extend(printer.lines)
    lines.add()
    lines.add(f"{dialect.kernel.format(threads.axis.extent)} {name}(")
    with lines.block(f"    {', '.join(entry_params)})"):
        for buffer in shared:
            lines.add(dialect.shared_array.format(_array(buffer, printer.names[buffer]), loops.SHARED_ALIGNMENT))
        lines.add(f"{name}_thread({', '.join(passed.values())});")
    return DeviceKernel(str(lines), threads.axis.extent, dims, tuple(printer.faults), printer.uses, starts_early=False)


def index_type(kernel: LoopFunction) -> str:
    """A GPU has no 64-bit divider, and needs several instructions even for a 64-bit product."""
    return "i32" if max(map(_largest_intermediate, set(_sizes_in(kernel.body))), default=0) < 1 << 31 else "i64"


class _DevicePrinter(StatementPrinter):
    def __init__(self, kernel: LoopFunction, dialect: Dialect) -> None:
        super().__init__([*dialect.reserved, "arena", "weights", "site", "fault"])
        stmts, every_size = list(loops.statements(kernel.body)), set(_sizes_in(kernel.body))
        self._dialect = dialect
        self._cooperates = any(isinstance(stmt, Barrier | Instruction) for stmt in stmts)
        self._private: set[Buffer] = set()
        follows_data = any(map(has_lookup, every_size)) or any(isinstance(stmt, loops.While) for stmt in stmts)
        self.skips_after_fault = follows_data and not self._cooperates
        self.faults: dict[str, int] = {}
        self.uses.types.update((node.dtype, 1) for node in walk(*loops.expressions(kernel.body)))
        self.fail = self._fail
        self.long_suffix = dialect.long_suffix
        self.size_type = index_type(kernel)

    def element(self, load: Load) -> str:
        if self._cooperates and has_lookup(load.offset):
            return f"{self.names[load.buffer]}[{self.size(sizes.clamp(load.offset, 0, _last_offset(load.buffer)))}]"
        return super().element(load)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Barrier():
                self.lines.add(self._dialect.barrier)
            case Allocate(buffer):
                self._private.add(buffer)
                self.lines.add(f"{_array(buffer, self.declare(buffer, buffer.name))};")
            case loops.Outlined(_, body):
                self.block(body)
            case _:
                super()._statement(stmt)

    def _pragma(self, loop: For) -> str | None:
        """Unrolls a loop that indexes a private array, which stays in registers only if its indices are constants."""
        if not isinstance(loop.axis.extent, int) or _unrolled_length((loop,)) > _MOST_UNROLLED_STATEMENTS:
            return None
        moving: set[Var] = {loop.axis}
        for stmt in loops.statements(loop.body):
            if isinstance(stmt, loops.Let) and moving & sizes.variables(stmt.value):
                moving.add(stmt.axis)
        loads = (node for node in walk(*loops.expressions(loop.body)) if isinstance(node, Load))
        indexes_private = any(load.buffer in self._private and moving & load.variables for load in loads)
        return "#pragma unroll" if indexes_private else None

    def _fail(self, message: str) -> str:
        number = self.faults.setdefault(message, len(self.faults))
        record = self.call("fail", DType.INT32, 1, "fault", f"site + {number}")
        return f"{record};" if self._cooperates else f"{{ {record}; return; }}"

    def _lookup(self, atom: Lookup) -> str:
        if not self._cooperates:
            return super()._lookup(atom)
        value = self._bind(atom.value, self.expr(atom.value))
        return f"({self.size_type}){self.call('least', DType.UINT64, 1, value, str(atom.bounds[1]))}"

    def _size_call(self, function: str, left: str, right: str) -> str:
        dtype = DType.INT32 if self.size_type == "i32" else DType.INT64
        return self.call(function.replace("_", ""), dtype, 1, left, right)

    def _needs_helper(self, op: str, dtype: DType) -> bool:
        return super()._needs_helper(op, dtype) or (dtype.is_integer and op in ("add", "sub", "mul", "neg"))

    def _not_finite(self, value: float, dtype: DType) -> str:
        return self.call("frombits", dtype, 1, f"{bits_of(value, dtype):#x}")


def _array(buffer: Buffer, name: str) -> str:
    return f"{type_name(buffer.dtype)} {name}[{array_length(buffer)}]"


def _sizes_in(block: Block) -> Iterator[Size]:
    for node in walk(*loops.expressions(block)):
        yield from (node.offset,) if isinstance(node, Load) else node.parts[1]
    for stmt in loops.statements(block):
        if isinstance(stmt, For | loops.Let):
            yield stmt.axis.extent


def _last_offset(buffer: Buffer) -> Size:
    return sizes.greatest(buffer.size - 1, 0) if buffer.type.is_open else array_length(buffer) - 1


def has_lookup(size: Size) -> bool:
    return any(isinstance(atom, Lookup) for atom in sizes.atoms(size))


def _largest_intermediate(size: Size) -> int:
    """Returns a bound on the magnitude of every value that arises while the size is computed."""

    def bound(polynomial: Size) -> int:
        terms = sizes.terms(polynomial)
        return sum(abs(factor) * math.prod(max(1, *map(abs, x.bounds)) for x in atoms) for atoms, factor in terms)

    binaries = [atom for atom in sizes.atoms(size) if isinstance(atom, sizes.Binary)]
    return max(map(bound, [size, *(side for atom in binaries for side in (atom.left, atom.right))]))


def _unrolled_length(block: Block) -> int:
    """Counts the statements that the block has once every loop of a constant length is unrolled."""

    def length(stmt: Stmt) -> int:
        match stmt:
            case For(axis, body):
                return (axis.extent if isinstance(axis.extent, int) else 1) * _unrolled_length(body)
            case loops.If(_, then, otherwise):
                return _unrolled_length(then + otherwise)
            case loops.While(_, body) | loops.Outlined(_, body):
                return _unrolled_length(body)
        return 0 if isinstance(stmt, loops.Let) else 1

    return sum(map(length, block))
