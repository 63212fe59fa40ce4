"""Maps a node's inputs and attributes onto an operator's operands and options. `ops.registry` gives the rules."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from pydantic import ConfigDict, TypeAdapter, ValidationError

from compiler.frontend.external import DataFiles
from compiler.frontend.files import read_tensor
from compiler.frontend.schemas import formal_input
from compiler.ir.dtypes import Array
from compiler.ir.expr import Buffer
from compiler.ir.tensor import Malformed, Unsupported
from compiler.ops import Operator


def attribute_value(attribute: onnx.AttributeProto, files: DataFiles) -> Any:
    """The attribute as a Python number, string or array, or as a tuple of those."""

    def plain(value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case [int() | float(), *_]:  # A forest's attributes hold millions of numbers.
                return tuple(value)
            case list():
                return tuple(map(plain, value))
            case onnx.TensorProto() | onnx.SparseTensorProto():
                return read_tensor(value, files)
        return value

    if attribute.ref_attr_name:
        raise Malformed(f"its attribute {attribute.name!r} refers to that of a function, but it is in none")
    return plain(onnx.helper.get_attribute_value(attribute))


def constant_value(attributes: dict[str, Any]) -> Array:
    """The value of a Constant node."""
    if len(attributes) != 1:
        raise Malformed(f"it must have one value, but has {len(attributes)}")
    ((kind, value),) = attributes.items()
    if kind.startswith("value_string"):
        raise Unsupported("its value is text, and a library holds only numbers")
    return np.asarray(value, np.float32 if "float" in kind else np.int64 if "int" in kind else None)


def bind_arguments(
    op: Operator,
    schema: onnx.defs.OpSchema | None,
    inputs: Sequence[Buffer | None],
    attributes: dict[str, Any],
    on_request: dict[str, Any],
    *,
    known: Callable[[Buffer, str], Any],
    constant: Callable[[str, Array], Buffer],
) -> tuple[list[Buffer | None], dict[str, Any]]:
    """Returns the operands and options for `op`. An entry of `on_request` is passed only if `op` has that option.

    `known` returns an input's value at compile time, and `constant` turns an attribute into an operand."""
    operands: list[Buffer | None] = []
    options = {name: value for name, value in on_request.items() if name in op.options}
    for position, value in enumerate(inputs):
        name = formal_input(schema, position).name if schema else dict(enumerate(op.inputs)).get(position)
        if name not in op.options:
            operands.append(value)
        elif value:
            options[name] = known(value, name)
    accepted = [name for name in op.options if name not in ("outputs", "dtypes")]  # QLinearSoftmax may set `opset`.
    for name, value in attributes.items():
        if name in accepted:
            options[name] = value if schema else _type_checked(op, name, value)
        elif name in op.operands and operands[0]:
            position = op.operands.index(name)
            operands += [None] * (position + 1 - len(operands))
            with np.errstate(over="ignore"):
                operands[position] = constant(name, np.asarray(value).astype(operands[0].dtype.numpy))
        else:
            raise Unsupported(f"its attribute {name!r} is none of {', '.join(accepted) or 'the operator'}")
    while operands and operands[-1] is None:
        operands.pop()
    try:
        given = inspect.signature(op.define).bind(*operands, **options)
    except TypeError as error:
        raise Malformed(f"its inputs and attributes do not fit the operator: {error}") from None
    for name, value in given.arguments.items():
        parameter = given.signature.parameters[name]
        values = value if parameter.kind is parameter.VAR_POSITIONAL else [value]
        if parameter.annotation is Buffer and None in values:
            raise Malformed(f"its input {name!r} cannot be left out")
    return operands, options


def _type_checked(op: Operator, name: str, value: Any) -> Any:
    """Checks an attribute against the definition's annotation, since only the default domain's schemas are used."""
    try:
        _adapter(op, name).validate_python(value, strict=True)
    except ValidationError as error:
        raise Malformed(f"its attribute {name!r} has the wrong type: {error.errors()[0]['msg'].lower()}") from None
    return value


@cache
def _adapter(op: Operator, name: str) -> TypeAdapter[Any]:
    annotation = inspect.signature(op.define).parameters[name].annotation
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))  # A tensor is a numpy array.
