"""Offers each call to the backends. The first that takes it gets it, and every other's answer is kept."""

from collections.abc import Sequence
from dataclasses import replace

from compiler.errors import CompilerBug
from compiler.ir.graph import Call, Function
from compiler.placement.backend import Backend
from compiler.spec import Declined


def annotate(function: Function, backends: Sequence[Backend]) -> Function:
    """Gives each call the attributes `backend`, a name, and `declined`."""
    return replace(function, calls=tuple(_annotated(call, backends) for call in function.calls))


def _annotated(call: Call, backends: Sequence[Backend]) -> Call:
    winner, declined = None, []
    for backend in backends:
        if refusal := backend.refusal(call):
            declined.append(Declined(by=backend.name, code=refusal.code, reason=refusal.reason))
        elif winner:
            declined.append(Declined(by=backend.name, code="priority", reason=f"{winner} comes before it"))
        else:
            winner = backend.name
    if winner is None:
        raise CompilerBug(f"No backend takes {call.op}.")
    return call.with_attr("backend", winner).with_attr("declined", tuple(declined))
