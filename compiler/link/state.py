"""Describes a library's state to its runtime."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compiler.ir.graph import Module
from compiler.ir.sizes import Size, largest, typical
from compiler.ir.state import BLOCK, Growth
from compiler.ir.types import TensorType


class Kept(NamedTuple):
    """The fields of a `kiln_kept`. A state that does not grow has no `lanes`, and one of open size no `most_bytes`."""

    axis: int
    lanes: int
    most_bytes: int
    is_optional: int
    is_resident: int


@dataclass(frozen=True)
class StatePlan:
    """`numbers` has each state's position by the name of its output. Growing states have room for `least_blocks`.

    `bytes` counts each state and its spare memory, at the largest sizes, or at typical ones if they are open."""

    kept: list[Kept]
    numbers: Mapping[str, int]
    least_blocks: int
    bytes: int


def plan_state(module: Module, growths: Mapping[str, Growth], residents: Sequence[bool]) -> StatePlan:
    """`residents` says of each port whether it may lie on the card, and is empty if there is none."""
    signature, is_open = module.signature, module.signature.is_open
    outputs = module.main.outputs[len(signature.visible[1]) :]
    measure = typical if is_open else largest
    types = {y: (past.type, y.type) for (past, _), y in zip(signature.state, outputs, strict=True)}
    lengths = (x.shape[growths[y.name].axis] for y, pair in types.items() if y.name in growths for x in pair)
    blocks = -(-max(map(measure, lengths), default=0) // BLOCK)

    def size_of(tensor: TensorType, growth: Growth | None) -> int:
        shape: list[Size] = [blocks * BLOCK if growth and n == growth.axis else x for n, x in enumerate(tensor.shape)]
        return math.prod(max(measure(x), 0) for x in shape) * tensor.dtype.bytes

    kept, total = [], 0
    for position, ((y, pair), (_, port)) in enumerate(zip(types.items(), signature.state), -len(types)):
        growth, is_optional = growths.get(y.name), port.name in signature.optional_state
        most = max(size_of(tensor, growth) for tensor in pair)
        axis, lanes = (growth.axis, growth.lanes) if growth else (0, 0)
        kept.append(
            Kept(axis, lanes, 0 if is_open else most, int(is_optional), int(bool(residents) and residents[position]))
        )
        total += most if growth and is_open else 2 * most
    return StatePlan(kept, {y.name: n for n, y in enumerate(outputs)}, 0 if is_open else blocks, total)
