"""Gives each call its operands in its own device's memory, through explicit copies.

    a = add(x, y)   cpu          a = add(x, y)
    r = sub(a, a)   gpu     >    a@gpu = device_copy(a)
                                 r@gpu = sub(a@gpu, a@gpu)
                                 r = device_copy(r@gpu)

A tensor goes to each place once, and from one device to another by way of the host. Constants are not copied: each
device that reads one has it among its weights. A copy is placed with the call at its device's end.
"""

from dataclasses import replace

from compiler.ir.devices import DEVICE_COPY
from compiler.ir.dtypes import Array
from compiler.ir.expr import HOST, Buffer
from compiler.ir.graph import Call, Function
from compiler.ops import make_call


def insert_copies(function: Function) -> Function:
    """Every call must have the attributes `device` and `backend`. Existing copies are dropped and derived again."""
    calls: list[Call] = []
    constants: dict[Buffer, Array] = {}
    producers: dict[Buffer, Call] = {}
    present = set(function.inputs)

    def copy(tensor: Buffer, destination: str, beside: Call) -> None:
        attrs = {key: beside.attrs[key] for key in ("device", "backend")}
        identity = make_call("Identity", [tensor], {}, [tensor.name])
        calls.append(replace(identity, op=DEVICE_COPY, results=(tensor.on(destination),), attrs=attrs))
        present.add(tensor.on(destination))

    def to_host(tensor: Buffer) -> None:
        if tensor not in present:
            copy(tensor.on(producers[tensor].attrs["device"]), HOST, producers[tensor])

    for call in (call for call in function.calls if call.op != DEVICE_COPY):
        device = call.attrs["device"]
        for tensor in call.reads:
            if tensor in function.constants:
                constants[tensor.on(device)] = function.constants[tensor]
            elif tensor.on(device) not in present:
                to_host(tensor.on(HOST))
                if device != HOST:
                    copy(tensor.on(HOST), device, call)
        operands = tuple(x and x.on(device) for x in call.operands)
        calls.append(replace(call, operands=operands, results=tuple(y.on(device) for y in call.results)))
        present.update(calls[-1].results)
        producers |= {y.on(HOST): call for y in call.results}
    for output in function.outputs:
        to_host(output)
    return replace(function, calls=tuple(calls), constants=constants)
