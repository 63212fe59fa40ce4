"""An operator is defined once, by a function that `ir.tensor` can trace. Its signature says how a node maps onto it.

    @operator("Clip")
    def clip(x, min=None, max=None): ...

    @operator("Squeeze", moves_data=True)
    def squeeze(data, *, axes=None): ...

- Positional parameters are operands, in ONNX's order. An attribute with such a parameter's name, like Clip's `min`
  in early opsets, arrives as a constant operand.
- Keyword parameters are options: attributes, and the inputs of the same name, which must be known at compile time.
  So one definition serves the opsets before and after an attribute became an input. An input arrives as a number
  or a tuple, whose integers may be symbolic sizes. Where ONNX has no schema to name the inputs, `inputs` does.
- The option `opset` is the model's version of the domain, `outputs` is the number of outputs that the node names, and
  `dtypes` holds the element type of each of the node's inputs.
- A parameter whose type is a dataclass stands for all of its fields, so that related operators list them only once.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from itertools import chain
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

BACKDATED = {"LayerNormalization": 17, "ThresholdedRelu": 10}
"""onnxruntime runs these operators in models of any opset. Each maps to the opset that describes it."""

STRUCTURAL = (
    *("Constant", "If", "Loop", "Scan", "Optional", "OptionalGetElement", "OptionalHasElement"),
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength"),
    *("ConcatFromSequence", "SequenceMap", "SplitToSequence"),
)
"""The frontend defines these operators, because they work on graphs or on lists of tensors."""

Define = Callable[..., Buffer | Sequence[Buffer]]
D = TypeVar("D", bound=Define)


@dataclass(frozen=True)
class Operator:
    """An operator that only `moves_data` receives floats of 8 and 16 bits unchanged. Any other computes in float32, and
    its results are narrowed again. `ir.widening` drops that narrowing wherever the next operator would only undo it.

    An operator of the default domain that `is_unofficial` is also taken in the opsets in which ONNX does not have it.
    """

    name: str
    define: Define
    moves_data: bool
    inputs: tuple[str, ...] = ()
    is_unofficial: bool = False

    @cached_property
    def operands(self) -> list[str]:
        return [p.name for p in _parameters(self.define) if p.kind is p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def options(self) -> dict[str, Any]:
        """Maps each option to its default, or to `inspect.Parameter.empty` if it is required."""
        return {p.name: p.default for p in _parameters(self.define) if p.kind is p.KEYWORD_ONLY}

    def apply(self, operands: Sequence[Buffer | None], options: Mapping[str, Any]) -> Sequence[Buffer]:
        narrow = [] if self.moves_data else [x for x in operands if x and x.dtype.is_storage]
        returned = self.define(*(converted(x, DType.FLOAT32) if x and x in narrow else x for x in operands), **options)
        results = [returned] if isinstance(returned, Buffer) else returned
        return [converted(y, narrow[0].dtype) if narrow and y.dtype == DType.FLOAT32 else y for y in results]


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, *, moves_data: bool = False, inputs: tuple[str, ...] = (), is_unofficial: bool = False
) -> Callable[[D], D]:
    """Registers a definition. Outside the default domain, the name begins with the domain and a dot."""

    def register(define: D) -> D:
        assert name not in OPERATORS, f"{name} is defined twice"
        OPERATORS[name] = Operator(name, _with_flat_signature(define), moves_data, inputs, is_unofficial)
        return define

    return register


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _with_flat_signature(define: Define) -> Define:
    """Wraps a definition so that it takes the fields of each dataclass parameter in that parameter's place."""
    declared = _parameters(define)
    groups = [p for p in declared if is_dataclass(p.annotation) and p.annotation is not Buffer]
    if not groups:
        return define
    expanded = [_parameters(p.annotation) if p in groups else [p] for p in declared]
    signature = inspect.Signature(list(chain.from_iterable(expanded)))

    def flat(*operands: Buffer | None, **options: Any) -> Buffer | Sequence[Buffer]:
        given = signature.bind(*operands, **options).arguments
        for group in groups:
            fields = {p.name: given.pop(p.name) for p in _parameters(group.annotation) if p.name in given}
            given[group.name] = group.annotation(**fields)
        return define(**given)

    flat.__signature__ = signature  # type: ignore[attr-defined]
    return flat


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
    """Makes the call of a traced definition. Results beyond those that `results` names get generated names."""
    names = [*results, *(f"{results[0]}~result{n}" for n in range(len(results), len(definition.results)))]
    buffers = tuple(Buffer(label, result.dtype, result.shape) for label, result in zip(names, definition.results))
    return Call(name, tuple(operands), options, buffers, definition, origins)


def options_key(options: Mapping[str, Any]) -> Hashable:
    """Returns a key that tells options apart even where Python finds them equal, as with 0.0 and -0.0, or 1 and 1.0."""

    def key(value: Any) -> Hashable:
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else (value, repr(value))

    return tuple((name, key(value)) for name, value in options.items())


def catalogue() -> list[OperatorReport]:
    """Lists every operator that the compiler accepts."""
    since = {name: FIRST_OPSET for name, op in OPERATORS.items() if op.is_unofficial}
    defined = {*OPERATORS, *STRUCTURAL}
    for schema in onnx.defs.get_all_schemas_with_history():
        if (name := f"{schema.domain}.{schema.name}") in defined:
            since[name] = min(since.get(name, schema.since_version), schema.since_version)
        elif not schema.domain and (schema.name in defined or has_body(schema)):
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
    """Whether ONNX defines the operator as a function of other operators, and its results are plain tensors."""
    tensors = all(any(kind.startswith("tensor(f") or "(int" in kind for kind in x.types) for x in schema.outputs)
    plain = not any(kind.startswith("seq") for x in schema.outputs for kind in x.types)
    return (schema.has_function or schema.has_context_dependent_function) and tensors and plain  # type: ignore[attr-defined]
