"""Gives the model's inputs their types, from what it declares and the spec's `dims`, `shapes` and `constants`."""

import ast
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from compiler.errors import InvalidModel, InvalidSpec, UnboundDims, did_you_mean
from compiler.frontend.constant_limits import require_room
from compiler.ir.dtypes import Array, DType
from compiler.ir.sizes import Dim, Size, largest, never_negative, variables
from compiler.ir.tensor import Unsupported
from compiler.ir.types import Port, TensorType
from compiler.limits import RANK, VARYING_SIZE
from compiler.ops.common import dtype_of
from compiler.spec import Range, Spec

# A model declares a size as a number, as a name or formula, or not at all.
Declared = int | str | None

_ARITHMETIC: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Inputs:
    """`refused` holds, for each input whose type no library can take, the reason why."""

    ports: tuple[Port, ...]
    dims: tuple[Dim, ...]
    constants: Mapping[str, Array]
    refused: Mapping[str, str]


def bind_inputs(graph: onnx.GraphProto, spec: Spec) -> Inputs:
    """Types the graph's inputs. An input with an initializer is a weight, unless the spec's `constants` fix it."""
    declared = {value.name: value for value in graph.input}
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    given = {name: value for name, value in declared.items() if name not in weights or name in spec.constants}
    refused = {name: reason for name, value in given.items() if (reason := _why_refused(value))}
    fed = {name: value for name, value in given.items() if name not in refused and name not in spec.constants}
    _require_known("constants", spec.constants, declared, "input")
    _require_known("shapes", spec.shapes, {**fed, **refused}, "input")

    names = _NamedDims({name: _size(name, extent) for name, extent in spec.dims.items()})
    shapes = {name: names.bind_shape(given[name], sizes) for name, sizes in spec.shapes.items()}
    shapes |= {name: names.resolve_shape(given[name]) for name in (*fed, *refused) if name not in shapes}
    _require_known("dims", spec.dims, names.mentioned, "dimension of an input")
    if any((shape := shapes[name]) is None or None in shape for name in fed):
        raise _unbound_error(fed, shapes, names)

    ports = tuple(Port(name, TensorType(_dtype(fed[name]), tuple(shapes[name]))) for name in fed)  # type: ignore[arg-type]
    for port in ports:
        _require_valid_sizes(port)
    extents = [extent for port in ports for extent in port.type.shape]
    dims = tuple(dict.fromkeys(extent for extent in extents if isinstance(extent, Dim)))
    if hidden := sorted({var.name for extent in extents for var in variables(extent) if var not in dims}):
        raise InvalidSpec(
            f"No input has {hidden[0]!r} alone as a size, so a run cannot read it. "
            "Fix it to one number, or give a range to the whole formula that it is part of."
        )
    constants = {name: _constant_array(given[name], x) for name, x in spec.constants.items() if name not in refused}
    return Inputs(ports, dims, constants, refused)


def _require_valid_sizes(port: Port) -> None:
    require_room(port.type, f"The input {port.name!r}")
    for axis, size in enumerate(port.type.shape):
        if not isinstance(size, int):
            VARYING_SIZE.require(largest(size), f"Axis {axis} of the input {port.name!r} varies, and can have")
        if largest(size) < 0:
            raise InvalidSpec(f"With these `dims`, axis {axis} of {port.name!r} has the negative size {size}.")


class _NamedDims:
    """Holds the `sizes` of the named dimensions, and records every name that an input has `mentioned`."""

    def __init__(self, sizes: dict[str, Size]) -> None:
        self.sizes = sizes
        self.mentioned: dict[str, None] = {}

    def resolve(self, extent: Declared) -> Size | None:
        if not isinstance(extent, str):
            return extent
        self.mentioned.update(dict.fromkeys([extent, *_names_in(extent)]))
        return self.sizes[extent] if extent in self.sizes else self._evaluate(_parse_formula(extent))

    def resolve_shape(self, value: onnx.ValueInfoProto) -> list[Size | None] | None:
        shape = _declared_shape(value)
        return None if shape is None else [self.resolve(extent) for extent in shape]

    def bind_shape(self, value: onnx.ValueInfoProto, given: Sequence[int | Range | str]) -> list[Size | None] | None:
        """Resolves an input's entry in `shapes`. A size given for a named dimension holds for the other inputs too."""
        declared = _declared_shape(value)
        if declared is not None and len(declared) != len(given):
            raise InvalidSpec(f"shapes: {value.name!r} has rank {len(declared)}, but {len(given)} sizes are given.")
        shape: list[Size | None] = []
        for axis, (entry, own) in enumerate(zip(given, declared or [None] * len(given))):
            label = own if isinstance(own, str) and own not in self.sizes else f"{value.name}[{axis}]"
            size = self.resolve(entry) if isinstance(entry, str) else _size(label, entry)
            if size is None:
                raise InvalidSpec(f"shapes: {entry!r} is not in `dims`. {did_you_mean(str(entry), self.sizes)}")
            shared = self.sizes.get(own) if isinstance(own, str) else None
            if isinstance(entry, Range) and isinstance(shared, Dim) and shared.bounds == (entry.min, entry.max):
                size = shared
            if isinstance(own, str):
                self.mentioned[own] = None
                self.sizes.setdefault(own, size)
            shape.append(size)
        return shape

    def lacking(self, name: str) -> list[str]:
        """The names in the formula `name` that have no size, or else `name` itself, which then needs a size."""
        return [part for part in _names_in(name) if part not in self.sizes] or [name]

    def _evaluate(self, formula: ast.expr | None) -> Size | None:
        match formula:
            case ast.Name(name):
                return self.sizes.get(name)
            case ast.Constant(int(number)):
                return number
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                a, b = self._evaluate(left), self._evaluate(right)
                if a is not None and b is not None and (not isinstance(op, ast.FloorDiv) or never_negative(b - 1)):
                    return _ARITHMETIC[type(op)](a, b)
        return None


def _parse_formula(name: str) -> ast.expr | None:
    """A name such as `past + sequence` as a formula, if it is made of nothing but arithmetic."""
    try:
        formula = ast.parse(name.strip()[:200], mode="eval").body
    except (SyntaxError, ValueError):
        return None
    allowed = (ast.Name, ast.Load, ast.Constant, ast.BinOp, *_ARITHMETIC)
    return formula if len(name) <= 200 and all(isinstance(node, allowed) for node in ast.walk(formula)) else None


def _names_in(name: str) -> list[str]:
    formula = _parse_formula(name)
    return [node.id for node in ast.walk(formula) if isinstance(node, ast.Name)] if formula else [name]


def _size(name: str, extent: int | Range) -> Size:
    if isinstance(extent, int) or extent.min == extent.max:
        return extent if isinstance(extent, int) else extent.min
    return Dim(name, extent.min, extent.max, extent.max if extent.typical is None else extent.typical)


def _declared_shape(value: onnx.ValueInfoProto) -> list[Declared] | None:
    """The shape that the model declares. Some exporters name every open size `?` or `None`, which is no name."""

    def declared(dim: onnx.TensorShapeProto.Dimension) -> Declared:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return None if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)

    tensor = value.type.tensor_type
    return list(map(declared, tensor.shape.dim)) if tensor.HasField("shape") else None


def _why_refused(value: onnx.ValueInfoProto) -> str | None:
    kind = value.type.WhichOneof("value")
    if kind is None:
        raise InvalidModel(f"The input {value.name!r} has no type. Export the model again.")
    if kind != "tensor_type":
        return f"the input {value.name!r} is a {kind.removesuffix('_type')}, and a library takes only tensors"
    try:
        _dtype(value)
    except Unsupported as error:
        return f"in the input {value.name!r}, {error}"
    return None


def _dtype(value: onnx.ValueInfoProto) -> DType:
    return dtype_of(value.type.tensor_type.elem_type)


def _constant_array(value: onnx.ValueInfoProto, given: Any) -> Array:
    dtype, shape = _dtype(value), _declared_shape(value)
    try:
        exact = np.array(given, object)
        RANK.require(exact.ndim, f"The value of {value.name!r} in `constants` has at least")
        if not all(isinstance(number, int | float) for number in exact.flat):
            raise ValueError("it must be a number, or nested lists of numbers that make a rectangle")
        data = exact.astype(dtype.numpy)
        if not dtype.is_float and (data.astype(object) != exact).any():
            raise ValueError("its values would change")
    except (ValueError, OverflowError) as error:
        raise InvalidSpec(f"constants: {value.name!r} cannot be read as {dtype}: {error}.") from None
    if shape is None:
        return data
    if data.size == 0 and 0 in shape and all(isinstance(extent, int) for extent in shape):
        return data.reshape(shape)  # type: ignore[arg-type]  # JSON cannot say the sizes after a 0.
    if len(shape) != data.ndim or any(isinstance(want, int) and want != have for want, have in zip(shape, data.shape)):
        raise InvalidSpec(f"constants: {value.name!r} has shape {shape}, but the value has {list(data.shape)}.")
    return data


def _require_known(field: str, given: Mapping[str, Any], known: Mapping[str, Any], what: str) -> None:
    faults = [f"{field}: {key!r} is no {what}. {did_you_mean(key, known)}" for key in given if key not in known]
    if faults:
        raise InvalidSpec("\n".join(faults))


def _unbound_error(
    fed: Mapping[str, onnx.ValueInfoProto], shapes: Mapping[str, list[Size | None] | None], names: _NamedDims
) -> UnboundDims:
    """The error that lists the inputs with open sizes, and proposes the `dims` and `shapes` to add to the spec."""
    inputs, whole = [], {}
    dims: dict[str, object] = {}
    for name, value in fed.items():
        shape, declared = shapes[name], _declared_shape(value)
        if shape is None or None in shape:
            unbound = [extent for extent, size in zip(declared or [], shape or []) if size is None]
            named = [part for each in unbound if isinstance(each, str) for part in names.lacking(each)]
            inputs.append({"name": name, "shape": declared, "open": list(dict.fromkeys(named))})
            dims |= dict.fromkeys(named, 1)
            if declared is None or None in unbound:
                whole[name] = [1 if extent is None else extent for extent in declared or [1]]
    fix = {field: entries for field, entries in (("dims", dims), ("shapes", whole)) if entries}
    listing = ", ".join(f"{each['name']!r} {json.dumps(each['shape'] or 'of unknown rank')}" for each in inputs[:8])
    more = ", ..." if len(inputs) > 8 else ""
    flags = f" On the command line: {' '.join(f'--dim {name}=1' for name in dims)}." if dims and not whole else ""
    return UnboundDims(
        f"These inputs have open sizes: {listing}{more}. Give each a number, or a range such as "
        f'{{"min": 1, "max": 256}}, by adding this to the spec with your own sizes: {json.dumps(fix)}.{flags}',
        inputs=inputs,
        dims=list(dims),
        fix=fix,
    )
