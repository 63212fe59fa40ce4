"""An operator is defined once, by a function that `ir.tensor` can trace. Its signature says how a node maps onto it.

    @operator("Clip")
    def clip(x, min=None, max=None): ...

    @operator("Squeeze", moves_data=True)
    def squeeze(data, *, axes=None): ...

- Positional parameters are operands, in ONNX's order. An attribute that has such a parameter's name, as Clip's `min`
  once was, arrives as a constant operand.
- Keyword parameters are options: attributes, and the inputs of the same name, which must be known at compile time.
  So one definition serves the opsets before and after an attribute became an input. An input arrives as a number
  or a tuple, whose integers may be symbolic sizes.
- The option `opset` is the model's version of the domain, `outputs` is the number of outputs that the node names, and
  `dtypes` holds the element type of each of the node's inputs.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx.defs

from compiler.ir.cached import cached_property
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer
from compiler.ir.graph import Call
from compiler.ir.origins import Origin
from compiler.ir.steps import Definition
from compiler.ir.tensor import converted, trace
from compiler.spec import OperatorReport

FIRST_OPSET = 7

BACKDATED = {"LayerNormalization": 17}
"""Operators that onnxruntime's optimiser puts into models of any opset, each with the opset that describes it."""

STRUCTURAL = (
    *("Constant", "If", "Loop", "Scan", "Optional", "OptionalGetElement", "OptionalHasElement"),
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength"),
    *("ConcatFromSequence", "SequenceMap", "SplitToSequence"),
)
"""Operators that work on graphs or lists of tensors, and which the frontend therefore defines."""

Define = Callable[..., Buffer | Sequence[Buffer]]
D = TypeVar("D", bound=Define)


@dataclass(frozen=True)
class Operator:
    """One that only `moves_data` sees float16 as it is. Any other computes it in float32, and narrows its results.
    `ir.widening` drops that narrowing wherever the next operator would only undo it.

    A `random` one may draw numbers. Whether a given call does, which for Dropout depends on its mode, is told by
    `call.definition.is_random`.
    """

    name: str
    define: Define
    moves_data: bool
    random: bool = False

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.define).parameters.values())

    @cached_property
    def operands(self) -> list[str]:
        return [p.name for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def options(self) -> dict[str, Any]:
        """Each with its default, or with `inspect.Parameter.empty`."""
        return {p.name: p.default for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    def apply(self, operands: Sequence[Buffer | None], options: Mapping[str, Any]) -> Sequence[Buffer]:
        narrow = [] if self.moves_data else [x for x in operands if x and x.dtype == DType.FLOAT16]
        returned = self.define(*(converted(x, DType.FLOAT32) if x and x in narrow else x for x in operands), **options)
        results = [returned] if isinstance(returned, Buffer) else returned
        return [converted(y, DType.FLOAT16) if narrow and y.dtype == DType.FLOAT32 else y for y in results]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, *, moves_data: bool = False, random: bool = False) -> Callable[[D], D]:
    """Registers a definition. Outside the default domain, the name begins with the domain and a dot."""

    def register(define: D) -> D:
        assert name not in OPERATORS, f"{name} is defined twice"
        OPERATORS[name] = Operator(name, define, moves_data, random)
        return define

    return register


def make_call(
    name: str,
    operands: Sequence[Buffer | None],
    options: Mapping[str, Any],
    results: Sequence[str],
    origins: tuple[Origin, ...] = (),
    *,
    bound: int | None = None,
    traced: dict[Any, Definition] | None = None,
) -> Call:
    """Traces the operator on these operands. `traced` lets the equal calls of a model share one definition."""
    op = OPERATORS[name]
    options = {**{key: value for key, value in op.options.items() if value is not inspect.Parameter.empty}, **options}
    types = tuple(operand.type if operand else None for operand in operands)
    key = (name, types, options_key(options))
    definition = traced.get(key) if traced else None
    if definition is None:
        definition = trace(lambda *xs: op.apply(xs, options), types, label=results[0], bound=bound)
        if traced is not None and not definition.data_dims:
            traced[key] = definition
    return call_of(name, definition, operands, options, results, origins)


def call_of(
    name: str,
    definition: Definition,
    operands: Sequence[Buffer | None],
    options: Mapping[str, Any],
    results: Sequence[str],
    origins: tuple[Origin, ...],
) -> Call:
    """Results beyond those that are named get names of their own."""
    names = [*results, *(f"{results[0]}~result{n}" for n in range(len(results), len(definition.results)))]
    buffers = tuple(Buffer(label, result.dtype, result.shape) for label, result in zip(names, definition.results))
    return Call(name, tuple(operands), options, buffers, definition, origins)


def options_key(options: Mapping[str, Any]) -> Hashable:
    """Equal only for options that mean the same. Python takes 0.0 for -0.0, and 1 for 1.0."""

    def key(value: Any) -> Hashable:
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else (value, repr(value))

    return tuple((name, key(value)) for name, value in options.items())


def catalogue() -> list[OperatorReport]:
    """Every operator that the compiler takes."""
    since: dict[str, int] = {}
    defined = {*OPERATORS, *STRUCTURAL}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and (schema.name in defined or has_body(schema)):
            first = FIRST_OPSET if schema.name in BACKDATED else max(schema.since_version, FIRST_OPSET)
            since[schema.name] = min(since.get(schema.name, first), first)
    return [
        OperatorReport(
            domain=name.rpartition(".")[0],
            name=name.rpartition(".")[2],
            since=since.get(name, 1),
            how="definition" if name in defined else "function",
        )
        for name in sorted({*since, *OPERATORS}, key=lambda name: name.rpartition("."))
    ]


def has_body(schema: onnx.defs.OpSchema) -> bool:
    """Whether ONNX spells the operator out in others, and it works on plain tensors."""
    tensors = all(any(kind.startswith("tensor(f") or "(int" in kind for kind in x.types) for x in schema.outputs)
    plain = not any(kind.startswith("seq") for x in schema.outputs for kind in x.types)
    return (schema.has_function or schema.has_context_dependent_function) and tensors and plain  # type: ignore[attr-defined]
