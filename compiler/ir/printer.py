"""Prints graphs and loops as text, for people and for golden tests."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from compiler.ir import loops, steps
from compiler.ir.attributes import Attributed
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call, Function, Module
from compiler.ir.loops import Block, LoopFunction
from compiler.ir.steps import Definition, Program, Steps


def show(item: Module | Function | Definition | Program | LoopFunction) -> str:
    if isinstance(item, Module | Function):
        return "\n".join(_function(item.main if isinstance(item, Module) else item))
    return "\n".join(_steps((item,) if isinstance(item, LoopFunction) else item.steps))


def _function(function: Function) -> Iterator[str]:
    yield f"function {function.name}({_typed(function.inputs)}){_attrs(function)}:"
    constants = (f"{buffer.name}: {buffer.type} = {_brief(data)}" for buffer, data in function.constants.items())
    yield from _indented([*constants, *map(_call, function.calls), f"return {_names(function.outputs)}"])


def _call(call: Call) -> str:
    operands = [operand.name if operand else "_" for operand in call.operands]
    options = [f"{key}={_brief(value)}" for key, value in call.options.items() if value is not None]
    return f"{_typed(call.results)} = {call.op}({', '.join(operands + options)}){_attrs(call)}"


def _steps(block: Steps) -> Iterator[str]:
    for step in block:
        match step:
            case LoopFunction():
                yield f"{step.name}({_typed(step.inputs)}) -> {_typed(step.outputs)}{_attrs(step)}:"
                yield from _indented(_block(step.body))
            case steps.Launch(kernel, args):
                yield f"launch {kernel.name}({_names(args)})"
            case steps.Require(value, message):
                yield f"require {value}, {message!r}"
            case steps.ReadSize(value, dim):
                yield f"read {dim} in {dim.low}..{dim.high} = {value}"
            case steps.Branch(value, then, otherwise):
                yield from [f"if {value}:", *_indented(_steps(then)), "else:", *_indented(_steps(otherwise))]
            case steps.Repeat(value, dim, body, update):
                yield from [f"count {dim} while {value}:", *_indented(_steps(body + update))]


def _block(block: Block) -> Iterator[str]:
    for stmt in block:
        match stmt:
            case loops.Compute(target, axes, value):
                over = ", ".join(f"{axis} < {axis.extent}" for axis in axes if axis.extent != 1)
                yield f"{f'for all {over}: ' if over else ''}{target} = {value}"
            case loops.For(axis, body, parallel):
                keyword = "parallel for" if parallel else "for"
                yield from [f"{keyword} {axis} < {axis.extent}:", *_indented(_block(body))]
            case loops.Group(rows, body):
                yield from [f"group of {rows} rows:", *_indented(_block(body))]
            case loops.While(condition, body):
                yield from [f"while {condition}:", *_indented(_block(body))]
            case loops.If(condition, then, otherwise):
                yield from [f"if {condition}:", *_indented(_block(then))]
                yield from ["else:", *_indented(_block(otherwise))] if otherwise else []
            case loops.Outlined(label, body):
                yield from [f"outlined {label}:", *_indented(_block(body))]
            case loops.Let(name, value) | loops.Declare(name, value):
                yield f"let {name} = {value}"
            case loops.Assign(place, value) | loops.Store(place, value):
                yield f"{place} = {value}"
            case loops.Allocate(buffer):
                yield f"allocate {_typed([buffer])}"
            case loops.Prefetch(target):
                yield f"prefetch {target}"
            case loops.Threads(axis, body):
                yield from [f"threads {axis} < {axis.extent}:", *_indented(_block(body))]
            case loops.BlockProgram(warps, stages, body):
                yield from [f"program of {warps} warps and {stages} stages:", *_indented(_block(body))]
            case loops.Barrier():
                yield "barrier"
            case loops.Instruction(name, _, writes, reads, values):
                yield f"{name}({', '.join([*(f'&{place}' for place in writes + reads), *map(str, values)])})"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _names(buffers: Iterable[Buffer]) -> str:
    return ", ".join(buffer.name for buffer in buffers)


def _typed(buffers: Iterable[Buffer]) -> str:
    return ", ".join(f"{buffer.name}: {buffer.type}" for buffer in buffers)


def _attrs(item: Attributed) -> str:
    shown = [f"{key}={value}" for key, value in item.attrs.items() if isinstance(value, str | int)]
    return f" [{', '.join(shown)}]" if shown else ""


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, separator=", ").replace("\n", "") if value.size <= 4 else "..."
    return "..." if isinstance(value, Definition) else repr(value)


def digest(text: str) -> str:
    """A short hash of the text, for naming a buffer after its contents."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]
