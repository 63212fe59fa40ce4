"""Removes the calls and constants that no output depends on."""

from dataclasses import replace

from compiler.ir.graph import Call, Fate, Function
from compiler.ir.origins import Origin
from compiler.ir.sizes import Var

UNUSED = Fate("removed", "No output depends on its data.")


def remove_dead_code(function: Function, fates: dict[Origin, Fate]) -> Function:
    """Records removals in `fates`. A call that defines a data-dependent size stays as long as the size is used."""
    needed = set(function.outputs)
    dims: set[Var] = set()
    kept: list[Call] = []
    for call in reversed(function.calls):
        if needed.isdisjoint(call.results) and dims.isdisjoint(call.definition.data_dims):
            fates.update({origin: UNUSED for origin in call.origins if origin not in fates})
        else:
            kept.append(call)
            needed.update(call.reads)
            dims.update(call.definition.dims)
    calls = tuple(reversed(kept))
    constants = {x: function.constants[x] for call in calls for x in call.reads if x in function.constants}
    return replace(function, calls=calls, constants=constants)
