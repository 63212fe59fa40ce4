"""Finds the inputs, outputs and states that may lie in a card's memory: those that a run only copies to or from it."""

from collections.abc import Sequence

from compiler.ir.expr import HOST
from compiler.ir.graph import Module
from compiler.ir.steps import Launch, Steps, all_steps, is_transfer, reads, writes


def plan_residents(module: Module, steps: Steps, device: str) -> Sequence[bool]:
    """Says it of each input and then of each output. A state's input and output are one memory, and so go together."""
    main, signature = module.main, module.signature
    others = (x for x in all_steps(steps) if not (is_transfer(x) and isinstance(x, Launch) and x.device == device))
    touched = {x.name for step in others for x in reads(step) + writes(step) if x.device == HOST}
    inputs = [x.name not in touched for x in main.inputs]
    outputs = [
        y.name not in touched and not signature.is_lent(port) for y, port in zip(main.outputs, signature.outputs)
    ]
    for n in range(-signature.state_count, 0):
        inputs[n] = outputs[n] = inputs[n] and outputs[n]
    return (*inputs, *outputs)
