"""Applies the rules to a finished graph."""

from dataclasses import replace

from compiler.ir.devices import pin_of
from compiler.ir.graph import Call, Fate, Function
from compiler.ir.origins import Origin
from compiler.ir.pattern import match
from compiler.transform.builder import GraphBuilder
from compiler.transform.dead_code import remove_dead_code
from compiler.transform.rules import RULES


def simplify(function: Function, fates: dict[Origin, Fate]) -> Function:
    """Applies `RULES` from the outputs backwards, so that the longest form of a pattern is met first.

    Calls that are pinned differently are never merged."""
    graph = GraphBuilder(weights_bytes=sum(constant.type.max_bytes for constant in function.constants))
    graph.constants.update(function.constants)
    absorbed: set[Call] = set()

    def rewritten(call: Call) -> Call:
        for rule in RULES:
            found = match(rule.pattern, call, function)
            if not found or any(pin_of(inner) != pin_of(call) for inner in found.calls):
                continue
            # An operand that broadcasts can make the spelled-out form larger than the operator.
            if (new := rule.rewrite(found, graph)) and new.results[0] is call.results[0]:
                origins = tuple(origin for inner in found.calls for origin in inner.origins)
                fates.update(dict.fromkeys(origins, Fate("placed", rule.reason)))
                absorbed.update(found.calls)
                return replace(new, origins=origins, host_duty=call.host_duty, attrs=call.attrs)
        return call

    calls = [rewritten(call) for call in reversed(function.calls) if call not in absorbed]
    return remove_dead_code(replace(function, calls=tuple(reversed(calls)), constants=dict(graph.constants)), fates)
