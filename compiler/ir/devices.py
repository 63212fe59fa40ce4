"""The `on_device` annotation, which attaches a pin to a call, and the name of a copy between devices."""

from collections.abc import Iterable
from dataclasses import replace

from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.pins import Pin

DEVICE_COPY = "device_copy"


def on_device(function: Function, pins: Iterable[tuple[Buffer, Pin]]) -> Function:
    """Annotates the calls that compute the values. Inputs and constants go wherever they are needed, and are skipped.
    A call has one annotation at most: a second is joined with the first."""
    annotations: dict[Call, Pin] = {}
    for value, pin in pins:
        if call := function.producers.get(value):
            before = annotations.get(call, pin_of(call))
            annotations[call] = before.joined(pin, call.label) if before else pin
    calls = (call.with_attr("on_device", annotations[call]) if call in annotations else call for call in function.calls)
    return replace(function, calls=tuple(calls))


def pin_of(call: Call) -> Pin | None:
    return call.get_attr("on_device", None)
