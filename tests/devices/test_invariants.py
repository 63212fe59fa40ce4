"""A device's kernel as text, and what the verifier refuses in one."""

from textwrap import dedent

import pytest

from compiler.errors import CompilerBug
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Scope, below
from compiler.ir.loops import Allocate, Barrier, For, If, Instruction, Let, LoopFunction, Store, Threads, While
from compiler.ir.printer import show
from compiler.ir.sizes import Axis, Dim
from compiler.ir.verify import verify_device_kernel
from compiler.lower.work import flops

X, Y = (Buffer(name, DType.FLOAT32, (192,)) for name in "xy")
TILE = Buffer("tile", DType.FLOAT32, (64,), scope=Scope.SHARED)
BLOCK, THREAD, LANE = Axis("block", 3), Axis("thread", 64), Axis("lane", 32)


def kernel(*body, before=(Allocate(TILE),), thread=THREAD):  # noqa: B008
    return LoopFunction("test", (Y,), (For(BLOCK, (*before, Threads(thread, body)), parallel=True),))


def test_a_sound_kernel_is_shown_and_its_work_counted():
    at = BLOCK * 64 + THREAD
    sound = kernel(
        Store(TILE[THREAD], X[at] * X[at]),
        If(below(BLOCK, 2), (For(Axis("step", Dim("n", 0, 4, 2)), (Barrier(),)),)),
        Instruction("pair", DType.FLOAT16, (Y[at],), values=(TILE[63 - THREAD],)),
    )
    verify_device_kernel(sound, 64, 256)
    assert flops(sound.body) == 2 * 192
    assert show(sound) == dedent("""\
        test(x: float32[192]) -> y: float32[192]:
            parallel for block < 3:
                allocate tile: float32[64]
                threads thread < 64:
                    tile[thread] = (x[block * 64 + thread] * x[block * 64 + thread])
                    if (1 - block >= 0):
                        for step < n:
                            barrier
                    pair(&y[block * 64 + thread], tile[63 - thread])""")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (kernel(before=(Barrier(),)), "a block is not its indices"),
        (kernel(thread=Axis("thread", 65)), "has 65 threads, and may have 64"),
        (kernel(before=(Allocate(TILE), Allocate(Buffer("flag", DType.BOOL, ())))), "shares 272 bytes"),
        (kernel(Threads(LANE, ())), "a thread has a Threads"),
        (kernel(While(X[0] < 0, ()), Barrier()), "a while loop"),
        (kernel(If(X[0] < 0, (), (Barrier(),))), "may differ between threads"),
        (kernel(Let(LANE, THREAD % 32), For(Axis("k", 2), (For(Axis("j", LANE), (Barrier(),)),))), "may differ"),
    ],
)
def test_a_broken_kernel_is_our_bug(broken, message):
    with pytest.raises(CompilerBug, match=message):
        verify_device_kernel(broken, 64, 256)
