"""Writing statements with Python's own nesting.

b = Builder()
total = b.local("total", const(0, x.dtype))
with b.loop("i", x.shape[0]) as i:
    b.assign(total, total + x[i])
    b.store(y[i], total)
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from compiler.ir.dtypes import DType
from compiler.ir.expr import FALSE, TRUE, Buffer, Expr, Load, Local, Operand, Scope, as_expr
from compiler.ir.loops import Allocate, Assign, Block, Declare, For, If, Let, Stmt, Store, While
from compiler.ir.offsets import unflatten
from compiler.ir.sizes import Axis, Shape, Size, Var, product


class Builder:
    def __init__(self) -> None:
        self._open: list[list[Stmt]] = [[]]
        self._names: Counter[str] = Counter()

    @property
    def body(self) -> Block:
        return tuple(self._open[0])

    def add(self, *stmts: Stmt) -> None:
        self._open[-1].extend(stmts)

    def fresh(self, name: str) -> str:
        """The name, numbered if it has been given out before."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"

    @contextmanager
    def capture(self) -> Iterator[list[Stmt]]:
        """Collects statements in a list instead of adding them."""
        self._open.append([])
        yield self._open[-1]
        self._open.pop()

    @contextmanager
    def loop(self, name: str, extent: Size, *, parallel: bool = False) -> Iterator[Size]:
        """A loop from 0 up to `extent`, which is read once. For an extent of 1, only the body is emitted."""
        if extent == 1:
            yield 0
            return
        axis = Axis(self.fresh(name), extent)
        with self.capture() as body:
            yield axis
        if extent != 0:
            self.add(For(axis, tuple(body), parallel))

    @contextmanager
    def loops(self, name: str, shape: Sequence[Size]) -> Iterator[Shape]:
        """A nest of loops, outermost first."""
        with ExitStack() as nest:
            yield tuple(nest.enter_context(self.loop(name, extent)) for extent in shape)

    @contextmanager
    def tasks(self, name: str, shape: Sequence[Size]) -> Iterator[Shape]:
        """One parallel loop over all the indices of a shape, in row-major order."""
        with self.loop("task", product(shape), parallel=True) as task:
            yield tuple(self.let(name, i, extent) for i, extent in zip(unflatten(task, shape), shape))

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self.capture() as body:
            yield
        self.add(While(condition, tuple(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.capture() as body:
            yield
        self.add(If(condition, tuple(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before."""
        with self.capture() as body:
            yield
        last = self._open[-1].pop()
        assert isinstance(last, If)
        self.add(replace(last, otherwise=tuple(body)))

    def choose(self, *cases: tuple[Expr, Callable[[], None]]) -> None:
        """Emits an if-else chain from pairs of a condition and a writer. A constant condition leaves no test."""
        if not cases:
            return
        (condition, write), *rest = cases
        if condition is TRUE:
            write()
        elif condition is FALSE:
            self.choose(*rest)
        else:
            with self.when(condition):
                write()
            with self.otherwise():
                self.choose(*rest)

    def let(self, name: str, value: Size, extent: Size) -> Size:
        """Binds an index that lies below `extent` to a new name, unless it is a number or a variable already."""
        if isinstance(value, int | Var):
            return value
        axis = Axis(self.fresh(name), extent)
        self.add(Let(axis, value))
        return axis

    def local(self, name: str, value: Expr) -> Local:
        local = Local(self.fresh(name), value.dtype, value.lanes)
        self.add(Declare(local, value))
        return local

    def allocate(self, name: str, dtype: DType, shape: Sequence[Size], scope: Scope = Scope.LOCAL) -> Buffer:
        buffer = Buffer(self.fresh(name), dtype, tuple(shape), scope=scope)
        self.add(Allocate(buffer))
        return buffer

    def assign(self, local: Local, value: Operand) -> None:
        self.add(Assign(local, as_expr(value, local.dtype)))

    def store(self, target: Load, value: Operand) -> None:
        self.add(Store(target, as_expr(value, target.dtype)))
