"""Gives the model's inputs their types, from what it declares and the spec's `dims`, `shapes` and `constants`.

An axis that the spec does not bind gets an open dimension of its own, which `relations` may later tie to others."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from compiler.errors import InvalidModel, InvalidSpec, UnboundDims, did_you_mean
from compiler.frontend.constant_limits import require_room
from compiler.frontend.ports import dim_names
from compiler.ir.dtypes import Array, DType
from compiler.ir.sizes import Dim, OpenInputDim, Size, Var, bounds, is_open, largest, substitute, typical, variables
from compiler.ir.tensor import Unsupported
from compiler.ir.types import Port, TensorType
from compiler.limits import OPEN, RANK, VARYING_SIZE
from compiler.ops.common import dtype_of
from compiler.spec import Range, Spec

# A model declares a size as a number, as a name or formula, or not at all.
Declared = int | str | None

_TYPICAL_TOKENS = 128
_TYPICAL_ELEMENTS = 1 << 17  # This makes an image about 256 pixels wide.
_TYPICAL_RANGE = 16, 1024


@dataclass(frozen=True)
class Inputs:
    """`refused` holds, for each input whose type no library can take, the reason why. `bound` has the sizes that the
    spec gives to labels. The other fields are about the dimensions, and go by their names.

    `labels` has what the model calls each. The `inferred` ones may be replaced by what the graph requires. The label of
    some of those is a formula, and for the `bound_formulas` the spec binds every part of it."""

    ports: tuple[Port, ...]
    constants: Mapping[str, Array]
    refused: Mapping[str, str]
    bound: Mapping[str, Size]
    labels: Mapping[str, str]
    inferred: Collection[str]
    formulas: Collection[str]
    bound_formulas: Mapping[str, Size]

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(dict.fromkeys(size for port in self.ports for size in port.type.shape if isinstance(size, Dim)))

    def by_labels(self, dims: Sequence[Dim]) -> dict[Dim, Size]:
        """Returns the size that the label of each inferred dimension suggests, in terms of the earliest of `dims`."""
        first = {self.labels[dim.name]: dim for dim in reversed(dims) if dim.name in self.labels}
        suggested: dict[Dim, Size] = {}
        for dim in (dim for dim in dims if dim.name in self.inferred and dim.name in self.labels):
            label = self.labels[dim.name]
            value = dim_names.value_of(label, {**self.bound, **first}) if dim.name in self.formulas else None
            if (size := first[label] if value is None else value) is not dim:
                suggested[dim] = size
        return suggested

    def with_sizes(self, found: Mapping[Var, Size]) -> "Inputs":
        def changed(port: Port) -> Port:
            shape = tuple(substitute(size, found) for size in port.type.shape)
            return _valid(replace(port, type=replace(port.type, shape=shape)))

        def of_each(sizes: Mapping[str, Size]) -> dict[str, Size]:
            return {name: substitute(size, found) for name, size in sizes.items()}

        ports = tuple(map(changed, self.ports))
        return replace(self, ports=ports, bound=of_each(self.bound), bound_formulas=of_each(self.bound_formulas))


def bind_inputs(graph: onnx.GraphProto, spec: Spec) -> Inputs:
    """Types the graph's inputs. An input with an initializer is a weight, unless the spec's `constants` fix it."""
    declared = {value.name: value for value in graph.input}
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    given = {name: value for name, value in declared.items() if name not in weights or name in spec.constants}
    refused = {name: reason for name, value in given.items() if (reason := _why_refused(value))}
    fed = {name: value for name, value in given.items() if name not in refused and name not in spec.constants}
    _require_known("constants", spec.constants, declared, "input")
    _require_known("shapes", spec.shapes, {**fed, **refused}, "input")
    labels = [x for name in (*fed, *refused) for x in _declared_shape(given[name]) or () if isinstance(x, str)]
    used = [*labels, *(entry for shape in spec.shapes.values() for entry in shape if isinstance(entry, str))]
    mentioned = dict.fromkeys(name for label in used for name in (label, *dim_names.parts_of(label)))
    shapes_of = {name: _declared_shape(value) or () for name, value in fed.items() if name not in spec.shapes}
    mentioned |= {
        f"{name}[{n}]": None for name, shape in shapes_of.items() for n, x in enumerate(shape) if not isinstance(x, int)
    }
    _require_known("dims", spec.dims, mentioned, "dimension of an input")
    if rankless := [name for name in fed if name not in spec.shapes and _declared_shape(fed[name]) is None]:
        raise _unknown_rank_error(rankless)

    binder = _Binder(spec, set(labels))
    shapes = {name: binder.given_shape(fed[name], entries) for name, entries in spec.shapes.items() if name in fed}
    shapes |= {name: binder.declared_shape(value) for name, value in fed.items() if name not in shapes}
    ports = tuple(_valid(Port(name, TensorType(_dtype(fed[name]), tuple(shapes[name])))) for name in fed)
    constants = {name: _constant_array(given[name], x) for name, x in spec.constants.items() if name not in refused}
    return binder.inputs(ports, constants, refused)


def _valid(port: Port) -> Port:
    require_room(port.type, f"The input {port.name!r}")
    for axis, size in enumerate(port.type.shape):
        if not isinstance(size, int) and not is_open(size):
            VARYING_SIZE.require(largest(size), f"Axis {axis} of the input {port.name!r} varies, and can have")
        if largest(size) < 0:
            raise InvalidSpec(f"With these `dims`, axis {axis} of {port.name!r} has the negative size {size}.")
    return port


class _Binder:
    """Gives sizes to the axes of one input after another. `declared` has all the labels of the model's inputs."""

    def __init__(self, spec: Spec, declared: Collection[str]) -> None:
        self._ranges, self._declared = spec.dims, declared
        self._bound: dict[str, Size] = {}
        self._labels: dict[str, str] = {}
        self._inferred: set[str] = set()
        self._typical: dict[str, int] = {}
        self._repeats: dict[tuple[str, int], Size] = {}

    def declared_shape(self, value: onnx.ValueInfoProto) -> list[Size]:
        declared, seen = _declared_shape(value) or [], Counter[Declared]()
        shape: list[Size] = []
        for axis, label in enumerate(declared):
            own, usual = f"{value.name}[{axis}]", _typical_size(_dtype(value), declared, axis)
            if isinstance(label, int):
                shape.append(label)
            elif own in self._ranges:
                shape.append(self._labelled(_size(own, self._ranges[own], usual), label))
            elif label is not None and (size := self._bound_size(label, usual)) is not None:
                shape.append(self._repeated(label, seen[label], size, own))
            else:
                name = own if label is None or label in self._labels else label
                usual = self._typical.setdefault(label or own, usual)
                shape.append(self._labelled(OpenInputDim(name, 0, OPEN - 1, usual), label))
                self._inferred.add(name)
            seen[label] += 1
        return shape

    def given_shape(self, value: onnx.ValueInfoProto, given: Sequence[int | Range | str]) -> list[Size]:
        """Resolves an input's entry in `shapes`. A size given for a named dimension holds for the other inputs too."""
        declared = _declared_shape(value)
        if declared is not None and len(declared) != len(given):
            raise InvalidSpec(f"shapes: {value.name!r} has rank {len(declared)}, but {len(given)} sizes are given.")
        shape: list[Size] = []
        for axis, (entry, label) in enumerate(zip(given, declared or [None] * len(given))):
            own = f"{value.name}[{axis}]"
            usual = _typical_size(_dtype(value), [x if isinstance(x, int) else None for x in given], axis)
            shared = self._bound_size(label, usual) if isinstance(label, str) else None
            if isinstance(entry, str):
                size = self._entry_size(entry, usual)
            else:
                size = _size(label if isinstance(label, str) and shared is None else own, entry, usual)
                if isinstance(size, Dim) and isinstance(shared, Dim) and shared.bounds == size.bounds:
                    size = self._repeated(str(label), shape.count(shared), shared, own)
            if isinstance(label, str) and shared is None:
                self._bound[label] = self._labelled(size, label)
            shape.append(size)
        return shape

    def inputs(self, ports: tuple[Port, ...], constants: Mapping[str, Array], refused: Mapping[str, str]) -> Inputs:
        formulas = [n for n in self._inferred if dim_names.is_formula(self._labels.get(n, ""), self._declared)]
        inputs = Inputs(ports, constants, refused, self._bound, self._labels, self._inferred, formulas, {})
        readable = set(inputs.dims)
        if hidden := sorted({v.name for x in ports for size in x.type.shape for v in variables(size) - readable}):
            raise InvalidSpec(
                f"No input has {hidden[0]!r} alone as a size, so a run cannot read it. "
                "Fix it to one number, or give a range to the whole formula that it is part of."
            )
        bound_formulas: dict[str, Size] = {}
        for name in formulas:
            if (size := self._formula_size(self._labels[name], _TYPICAL_TOKENS)) is not None:
                low, high = bounds(size)
                alone = Dim(name, max(low, 0), high, typical(size))  # A run can read this where it cannot read a part.
                bound_formulas[name] = size if variables(size) <= readable else alone
        return replace(inputs, bound_formulas=bound_formulas)

    def _bound_size(self, label: str, usual: int) -> Size | None:
        if label not in self._bound and label in self._ranges:
            self._bound[label] = self._labelled(_size(label, self._ranges[label], usual), label)
        return self._bound.get(label)

    def _formula_size(self, label: str, usual: int) -> Size | None:
        parts = {part: self._bound_size(part, usual) for part in dim_names.parts_of(label)}
        return dim_names.value_of(label, {part: size for part, size in parts.items() if size is not None})

    def _entry_size(self, entry: str, usual: int) -> Size:
        size = self._bound_size(entry, usual)
        if size is None and (size := self._formula_size(entry, usual)) is None:
            raise InvalidSpec(f"shapes: {entry!r} is not in `dims`. {did_you_mean(entry, self._ranges)}")
        return size

    def _repeated(self, label: str, earlier: int, size: Size, name: str) -> Size:
        """An input may have one placeholder on several axes. Each has the label's range, but is a size of its own."""
        if not (earlier and isinstance(size, Dim)):
            return size
        self._inferred.add(name)
        own = type(size)(name, *size.bounds, size.typical)
        return self._repeats.setdefault((label, earlier), self._labelled(own, label))

    def _labelled(self, size: Size, label: str | None) -> Size:
        if isinstance(size, Dim) and label is not None:
            self._labels.setdefault(size.name, label)
        return size


def _size(name: str, extent: int | Range, usual: int) -> Size:
    """`usual` is the typical value of a range that states neither that nor a maximum."""
    if isinstance(extent, int) or extent.min == extent.max:
        return extent if isinstance(extent, int) else extent.min
    if extent.max is not None:
        return Dim(name, extent.min, extent.max, extent.max if extent.typical is None else extent.typical)
    expected = max(usual, extent.min) if extent.typical is None else extent.typical
    VARYING_SIZE.require(expected, f"The dimension {name!r} typically has")
    return OpenInputDim(name, extent.min, OPEN - 1, expected)


def _typical_size(dtype: DType, declared: Sequence[Declared], axis: int) -> int:
    """Guesses an open size, for want of a hint. The guess steers only schedules and the choice of cases to verify."""
    open_axes = [n for n, size in enumerate(declared) if not isinstance(size, int)]
    fixed = math.prod(size for size in declared if isinstance(size, int))
    has_batch = 0 in open_axes and (len(open_axes) > 1 or len(declared) > 2)
    if has_batch and axis == 0:
        return 1
    if not dtype.is_float and dtype.bytes > 1:
        return _TYPICAL_TOKENS
    side = (_TYPICAL_ELEMENTS / max(fixed, 1)) ** (1 / max(len(open_axes) - has_batch, 1))
    return int(np.clip(2 ** round(math.log2(side)), *_TYPICAL_RANGE))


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


def _unknown_rank_error(names: Sequence[str]) -> UnboundDims:
    fix = {"shapes": {name: [{"min": 0}] for name in names}}
    return UnboundDims(
        f"The model does not say how many axes these inputs have: {', '.join(map(repr, names[:8]))}. Add this to the "
        f"spec, with a number or a range for each axis: {json.dumps(fix)}.",
        inputs=[{"name": name, "shape": None, "open": []} for name in names],
        dims=[],
        fix=fix,
    )
