"""The `on_device` annotation, which attaches a pin to a call, and the name of a copy between devices."""

from collections.abc import Iterable
from dataclasses import replace

from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function
from compiler.ir.pins import Pin

DEVICE_COPY = "device_copy"


def on_device(function: Function, pins: Iterable[tuple[Buffer, Pin]]) -> Function:
    """Annotates the call that computes each value with its pin, joined with any pin that the call has already. Inputs
    and constants are skipped, since they go wherever they are needed."""
    annotations: dict[Call, Pin] = {}
    for value, pin in pins:
        if call := function.producers.get(value):
            before = annotations.get(call, pin_of(call))
            annotations[call] = before.joined(pin, call.label) if before else pin
    calls = (call.with_attr("on_device", annotations[call]) if call in annotations else call for call in function.calls)
    return replace(function, calls=tuple(calls))


def pin_of(call: Call) -> Pin | None:
    return call.attrs.get("on_device")
