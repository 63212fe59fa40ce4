"""Prints a scheduled kernel as a C function of the type `kiln_kernel`."""

from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from compiler.codegen.helpers import Uses, type_name
from compiler.codegen.statements import StatementPrinter
from compiler.codegen.text import Lines, c_identifier
from compiler.errors import CompilerBug
from compiler.ir import loops
from compiler.ir.expr import Buffer, Check, Load, Lookup
from compiler.ir.loops import Block, LoopFunction, Stmt
from compiler.ir.sizes import Dim, Div, Mod, Size, atoms, ceil_divide, is_open, variables
from compiler.ir.traverse import walk

ALIGNMENT = 64
_MOST_STACK_BYTES = 16 << 10

SIGNATURE = "const char *{}(void *const *args, const kiln_size *sizes, char *scratch, kiln_size task)"


@dataclass(frozen=True)
class KernelSource:
    text: str
    scratch_ends: tuple[Size, ...]
    """A thread's scratch memory must reach as far as each of these."""
    uses: Uses


def task_count(kernel: LoopFunction) -> Size:
    loop = kernel.task_loop
    return loop.axis.extent if loop else 1


def print_kernel(kernel: LoopFunction, name: str, slots: Mapping[Dim, int]) -> KernelSource:
    """`slots` gives each dimension's index in the array `sizes`. The kernel's body is printed as a function of its own,
    since C compilers heed `restrict` only on parameters."""
    printer = _KernelPrinter(name, has_dims=bool(kernel.dims))
    lines, loop = printer.lines, kernel.task_loop
    body = loop.body if loop else kernel.body
    params = [_pointer(x, printer.declare(x, x.name), x in kernel.outputs) for x in kernel.params]
    task = printer.declare(loop.axis, "task") if loop else printer.fresh("task")
    lines.add(f"static inline const char *{name}_task(")
    lines.add(f"    {', '.join(params)},")
    with lines.block(f"    const kiln_size *sizes, char *restrict scratch, kiln_size {task})"):
        allocated = (stmt.buffer.size for stmt in loops.statements(body) if isinstance(stmt, loops.Allocate))
        open_dims = {var for size in allocated if is_open(size) for var in variables(size) if isinstance(var, Dim)}
        for dim in sorted(replace(kernel, body=body).dims | open_dims, key=slots.__getitem__):
            lines.add(f"const kiln_size {printer.declare(dim, f'n_{dim.name}')} = sizes[{slots[dim]}];")
        printer.block(body)
        lines.add("return NULL;")
    lines.add()
    with lines.block(SIGNATURE.format(name)):
        args = [f"args[{position}]" for position in range(len(params))]
        lines.add(f"return {name}_task({', '.join(args)}, sizes, scratch, task);")
    return KernelSource(f"{printer.functions}{lines}", tuple(printer.scratch_ends), printer.uses)


def array_length(buffer: Buffer) -> int:
    """Returns the number of elements to declare for the buffer. C has no empty arrays."""
    return max(buffer.type.max_bytes // buffer.dtype.bytes, 1)


def _pointer(buffer: Buffer, name: str, is_written: bool) -> str:
    return f"{'' if is_written else 'const '}{type_name(buffer.dtype)} *restrict {name}"


class _KernelPrinter(StatementPrinter):
    def __init__(self, name: str, has_dims: bool) -> None:
        super().__init__()
        self.has_dims = has_dims
        self.functions = Lines()
        self._prefix = name.split("_")[0]
        self._function_count: Counter[str] = Counter()
        self.scratch_ends: dict[Size, None] = {}
        self._scratch_in_use: Size = 0

    def block(self, block: Block) -> None:
        in_use = self._scratch_in_use
        super().block(block)
        self._scratch_in_use = in_use

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case loops.Outlined(label, body) if _is_own_function(stmt):
                self._outlined(label, body)
            case loops.Outlined(_, body):
                self.block(body)
            case loops.Allocate(buffer):
                self._allocate(buffer)
            case loops.Prefetch(target):
                offset = self._size_text(target.offset * target.dtype.bytes)
                address = f"(uintptr_t){self.names[target.buffer]} + ({offset})"
                self.lines.add(f"__builtin_prefetch((const void *)({address}), 0, 2);")
            case loops.For(_, body):
                self._hoist_divisions(body)
                super()._statement(stmt)
            case _:
                super()._statement(stmt)

    def _hoist_divisions(self, body: Block) -> None:
        """Names each division by a run-time size that stays the same throughout a loop, before that loop.

        The C compiler will not move a division that might trap out of a loop. Ours never do. A function that
        the loop calls cannot see these names, and makes its own."""
        for atom in _divisions_by_sizes(loops.without(body, _is_own_function)) if self.has_dims else ():
            if atom not in self.names and all(var in self.names for var in atom.variables):
                text = self._size_text(atom)
                name = self.declare(atom, "quot" if isinstance(atom, Div) else "rem")
                self.lines.add(f"const kiln_size {name} = {text};")

    def _pragma(self, loop: loops.For) -> str | None:
        """Forbids unrolling a tile's reduction, which would keep shared loads live and spill the accumulators."""
        accumulates = any(isinstance(stmt, loops.Assign) for stmt in loops.statements(loop.body))
        return "#pragma GCC unroll 1" if accumulates and self.lines is self.functions else None

    def _outlined(self, label: str, body: Block) -> None:
        """Prints the body as a separate function, and a call of it. The parameters keep the names of the arguments."""
        nodes, stmts = list(walk(*loops.expressions(body))), list(loops.statements(body))
        own = {stmt.buffer for stmt in stmts if isinstance(stmt, loops.Allocate)}
        written = {stmt.target.buffer for stmt in stmts if isinstance(stmt, loops.Store)}
        written |= {x.buffer for stmt in stmts if isinstance(stmt, loops.Instruction) for x in stmt.writes}
        buffers = dict.fromkeys(node.buffer for node in nodes if isinstance(node, Load) and node.buffer not in own)
        numbers = sorted(self.names[var] for var in loops.variables_in(body) if var in self.names)
        params = [_pointer(x, self.names[x], x in written) for x in buffers] + [f"kiln_size {n}" for n in numbers]
        name, outer = f"{self._prefix}_{c_identifier(label)}", self.lines
        self._function_count[name] += 1
        name += f"_{self._function_count[name]}" if self._function_count[name] > 1 else ""
        outer.add(f"{name}({', '.join([*(self.names[x] for x in buffers), *numbers])});")
        self.lines, names = self.functions, self.names
        self.names = ChainMap({item: name for item, name in names.items() if not isinstance(item, Div | Mod)})
        with self.lines.block(f"__attribute__((noinline)) static void {name}({', '.join(params)})"):
            self.block(body)
        self.lines.add()
        self.lines, self.names = outer, names

    def _allocate(self, buffer: Buffer) -> None:
        kind, name, size = type_name(buffer.dtype), self.declare(buffer, buffer.name), buffer.type.max_bytes
        if size <= _MOST_STACK_BYTES:
            self.lines.add(f"{kind} {name}[{array_length(buffer)}]{' KILN_ALIGNED' if size >= 16 else ''};")
        else:
            self.lines.add(f"{kind} *{name} = ({kind} *)(scratch + {self.size(self._scratch_in_use)});")
            needed = _for_any_task(buffer.size) * buffer.dtype.bytes if buffer.type.is_open else size
            self._scratch_in_use += ceil_divide(needed, ALIGNMENT) * ALIGNMENT
            self.scratch_ends[self._scratch_in_use] = None


def _is_own_function(stmt: Stmt) -> bool:
    """Whether the statement is printed as a call. Only the task's function can return a fault or reach the scratch."""
    if not isinstance(stmt, loops.Outlined):
        return False
    own = (each.buffer for each in loops.statements(stmt.body) if isinstance(each, loops.Allocate))
    needs_scratch = any(buffer.type.max_bytes > _MOST_STACK_BYTES for buffer in own)
    return not needs_scratch and not any(isinstance(node, Check) for node in walk(*loops.expressions(stmt.body)))


def _divisions_by_sizes(body: Block) -> list[Div | Mod]:
    """The divisions in the body whose divisor is not a constant and that read no data, each after those inside it."""
    nodes = walk(*loops.expressions(body))
    used = (size for node in nodes for size in ([node.offset] if isinstance(node, Load) else node.parts[1]))
    found = dict.fromkeys(atom for size in used for atom in reversed(atoms(size)) if isinstance(atom, Div | Mod))
    return [x for x in found if not isinstance(x.right, int) and not any(isinstance(y, Lookup) for y in atoms(x))]


def _for_any_task(size: Size) -> Size:
    if not all(isinstance(var, Dim) for var in variables(size)):
        raise CompilerBug(f"A kernel allocates the open size {size}, which depends on its loops.")
    return size
