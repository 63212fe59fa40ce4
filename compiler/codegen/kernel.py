"""A scheduled kernel as a C function of the type `kiln_kernel`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from compiler.codegen.expressions import ExpressionPrinter
from compiler.codegen.helpers import type_name
from compiler.ir import loops
from compiler.ir.expr import Buffer, Expr, index
from compiler.ir.loops import Block, For, LoopFunction, Stmt
from compiler.ir.sizes import Dim, Size, Var

ALIGNMENT = 64
_MOST_STACK_BYTES = 16 << 10

SIGNATURE = "const char *{}(void *const *args, const kiln_size *sizes, char *scratch, kiln_size task)"


@dataclass(frozen=True)
class KernelSource:
    text: str
    scratch_bytes: int


def task_count(kernel: LoopFunction) -> Size:
    loop = _task_loop(kernel)
    return loop.axis.extent if loop else 1


def print_kernel(kernel: LoopFunction, name: str, slots: Mapping[Dim, int]) -> KernelSource:
    """`slots` says where each dimension is in `sizes`. The body is a function of its own, since C compilers heed
    `restrict` only on parameters."""
    printer = _KernelPrinter()
    lines, loop = printer.lines, _task_loop(kernel)
    body = loop.body if loop else kernel.body
    params = [
        f"{'const ' * (x in kernel.inputs)}{type_name(x.dtype)} *restrict {printer.declare(x, x.name)}"
        for x in kernel.params
    ]
    task = printer.declare(loop.axis, "task") if loop else printer.fresh("task")
    lines.add(f"static inline const char *{name}_task(")
    lines.add(f"    {', '.join(params)},")
    with lines.block(f"    const kiln_size *sizes, char *restrict scratch, kiln_size {task})"):
        for dim in sorted(replace(kernel, body=body).dims, key=slots.__getitem__):
            lines.add(f"const kiln_size {printer.declare(dim, f'n_{dim.name}')} = sizes[{slots[dim]}];")
        printer.block(body)
        lines.add("return NULL;")
    lines.add()
    with lines.block(SIGNATURE.format(name)):
        args = [f"args[{position}]" for position in range(len(params))]
        lines.add(f"return {name}_task({', '.join(args)}, sizes, scratch, task);")
    return KernelSource(str(lines), printer.scratch_bytes)


def _task_loop(kernel: LoopFunction) -> For | None:
    match kernel.body:
        case (For(parallel=True) as loop,):
            return loop
    return None


class _KernelPrinter(ExpressionPrinter):
    def __init__(self) -> None:
        super().__init__()
        self.scratch_bytes = 0
        self._scratch_in_use = 0

    def block(self, block: Block) -> None:
        in_use = self._scratch_in_use
        with self.scope():
            for stmt in block:
                self._statement(stmt)
        self._scratch_in_use = in_use

    def _text(self, value: Expr) -> str:
        with self.statement(value):
            return self.bare(value)

    def _size_text(self, size: Size) -> str:
        with self.statement(index(size)):
            return self.size(size)

    def _statement(self, stmt: Stmt) -> None:
        lines = self.lines
        match stmt:
            case For(axis, body):
                extent = self._size_text(axis.extent)
                with self.scope():
                    i = self.declare(axis, axis.name)
                    is_plain = isinstance(axis.extent, int | Var)
                    end = extent if is_plain else self.fresh(f"{i}_end")
                    start = f"kiln_size {i} = 0" + ("" if is_plain else f", {end} = {extent}")
                    with lines.block(f"for ({start}; {i} < {end}; {i}++)"):
                        self.block(body)
            case loops.While(condition, body):
                with lines.block("for (;;)"), self.scope():
                    lines.add(f"if (!({self._text(condition)})) break;")
                    self.block(body)
            case loops.If(condition, then, otherwise):
                with lines.block(f"if ({self._text(condition)})"):
                    self.block(then)
                if otherwise:
                    with lines.block("else"):
                        self.block(otherwise)
            case loops.Let(axis, size):
                text = self._size_text(size)
                lines.add(f"const kiln_size {self.declare(axis, axis.name)} = {text};")
            case loops.Declare(local, value):
                text = self._text(value)
                lines.add(f"{self.type(local)} {self.declare(local, local.name)} = {text};")
            case loops.Assign(local, value):
                lines.add(f"{self.names[local]} = {self._text(value)};")
            case loops.Store(target, value):
                with self.statement(value, target):
                    text, place = self.bare(value), self.element(target)
                lines.add(f"store_{self.type(value)}(&{place}, {text});" if value.lanes > 1 else f"{place} = {text};")
            case loops.Allocate(buffer):
                self._allocate(buffer)
            case loops.Prefetch(target):
                offset = self._size_text(target.offset * target.dtype.bytes)
                address = f"(uintptr_t){self.names[target.buffer]} + ({offset})"
                lines.add(f"__builtin_prefetch((const void *)({address}), 0, 2);")
            case _:
                raise TypeError(f"a {type(stmt).__name__} has not been scheduled")

    def _allocate(self, buffer: Buffer) -> None:
        kind, name, size = type_name(buffer.dtype), self.declare(buffer, buffer.name), buffer.type.max_bytes
        if size <= _MOST_STACK_BYTES:
            self.lines.add(f"{kind} {name}[{max(size // buffer.dtype.bytes, 1)}]{' KILN_ALIGNED' * (size >= 16)};")
        else:
            self.lines.add(f"{kind} *{name} = ({kind} *)(scratch + {self._scratch_in_use});")
            self._scratch_in_use += size + -size % ALIGNMENT
            self.scratch_bytes = max(self.scratch_bytes, self._scratch_in_use)
