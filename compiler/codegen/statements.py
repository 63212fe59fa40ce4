"""Prints the statements that are the same in C and in the languages of devices."""

from compiler.codegen.expressions import ExpressionPrinter
from compiler.ir import loops
from compiler.ir.expr import Apply, Expr, NonNegative, index
from compiler.ir.loops import Block, For, Stmt
from compiler.ir.sizes import Binary, Size, Var, atoms
from compiler.ir.vector import load_lanes


class StatementPrinter(ExpressionPrinter):
    def block(self, block: Block) -> None:
        with self.scope():
            for stmt in block:
                self._statement(stmt)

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
                    start = f"{self.size_type} {i} = 0" + ("" if is_plain else f", {end} = {extent}")
                    if pragma := self._pragma(stmt):
                        lines.add(pragma)
                    with lines.block(f"for ({start}; {i} < {end}; {i}++)"):
                        self.block(body)
            case loops.While(condition, body):
                with lines.block("for (;;)"), self.scope():
                    lines.add(f"if (!({self._text(condition)})) break;")
                    self.block(body)
            case loops.If():
                self._if(stmt, "if")
            case loops.Let(axis, size):
                text = self._size_text(size)
                lines.add(f"const {self.size_type} {self.declare(axis, axis.name)} = {text};")
            case loops.Declare(local, value):
                text = self._text(value)
                lines.add(f"{self.type(local)} {self.declare(local, local.name)} = {text};")
            case loops.Assign(local, value):
                lines.add(f"{self.names[local]} = {self._text(_with_fma(local, value))};")
            case loops.Store(target, value):
                value = _with_fma(load_lanes(target, value.lanes), value)
                with self.statement(value, target):
                    text, place = self.bare(value), self.element(target)
                if value.lanes > 1:
                    lines.add(f"{self.call('store', value.dtype, value.lanes, f'&{place}', text)};")
                else:
                    lines.add(f"{place} = {text};")
            case loops.Instruction(name, dtype, writes, reads, values):
                with self.statement(*values, *writes, *reads):
                    args = [*(f"&{self.element(place)}" for place in writes + reads), *map(self.bare, values)]
                lines.add(f"{self.call(name, dtype, 1, *args)};")
            case _:
                raise TypeError(f"a {type(stmt).__name__} has not been scheduled")

    def _if(self, stmt: loops.If, keyword: str) -> None:
        with self.lines.block(f"{keyword} ({self._text(stmt.condition)})"):
            self.block(stmt.then)
        match stmt.otherwise:
            case (loops.If(NonNegative() as test) as chained,) if not _needs_setup(test):
                self._if(chained, "else if")
            case (_, *_):
                with self.lines.block("else"):
                    self.block(stmt.otherwise)

    def _pragma(self, loop: For) -> str | None:
        return None


def _needs_setup(test: NonNegative) -> bool:
    """Whether printing the test declares a variable first, for which there is no place before an `else if`."""
    return bool(test.children) or any(isinstance(atom, Binary) and atom.is_named for atom in atoms(test.size))


def _with_fma(accumulator: Expr, value: Expr) -> Expr:
    """Turns `accumulator + a * b` into a fused multiply-add, since we may choose how a sum of products is rounded.

    The C compiler may fuse nothing else. If it fused one product of `a * a - a * a`, the result would not be 0."""
    match value:
        case Apply("add", (total, Apply("mul", factors)) | (Apply("mul", factors), total)):
            if total is accumulator and value.dtype.is_float:
                return Apply("fma", (*factors, total))
    return value
