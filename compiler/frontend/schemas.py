"""What ONNX's schemas say about a node: whether it is well formed, and its function body if it has one."""

from collections.abc import Mapping, Sequence
from functools import cache

import onnx
from onnx.defs import OpSchema

from compiler.errors import InvalidModel
from compiler.frontend.files import subgraphs
from compiler.frontend.nodes import qualified
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer
from compiler.ir.tensor import Malformed
from compiler.ops.registry import BACKDATED, FIRST_OPSET, OPERATORS, STRUCTURAL, has_body

_FLAGS = frozenset(
    """align_corners allowzero antialias ceil_mode center_point_box channels_last count_include_pad detect_negative
    detect_positive exclude_outside exclusive fmod input_forget interleaved inverse is_causal keepdims largest layout
    linear_before_reset new_axis noop_with_empty_axes onesided periodic reverse saturate select_last_index sorted
    storage_order training_mode transA transB transBatchA transBatchB unidirectional upper""".split()  # noqa: SIM905
)

# onnxruntime cannot run these operators on a CPU, so no library that had them could be verified.
_FUSED_FOR_GPUS = frozenset(
    "BiasAdd BiasSoftmax BiasSplitGelu GemmFastGelu GroupNorm NhwcConv NhwcFusedConv SkipGroupNorm".split()  # noqa: SIM905
)


def opset_versions(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    versions = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}
    used, newest = versions.get("", 0), onnx.defs.onnx_opset_version()
    if not 0 <= used <= newest:
        raise InvalidModel(f"The model uses opset {used}, and the newest known is {newest}. Export it for that.")
    return versions


@cache
def schema_of(op: str, opset: int) -> OpSchema | None:
    """The operator's schema in the default domain at that opset, or None if ONNX has none."""
    opset = max(opset, BACKDATED.get(op, opset))
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


def why_unknown(node: onnx.NodeProto, opset: int) -> str | None:
    """Why the node's operator is unsupported whatever its inputs, or None. `opset` is that of the default domain."""
    op = qualified(node.domain, node.op_type)
    if op != node.op_type or "." in op:
        is_taken = node.domain and op in OPERATORS
        return None if is_taken else _why_not_in_domain(node)
    if not (schema := schema_of(op, opset)):
        is_taken = op in OPERATORS and OPERATORS[op].is_unofficial
        return None if is_taken else f"ONNX has no such operator in opset {opset}"
    if (first := schema_of(op, FIRST_OPSET)) and schema.since_version < first.since_version:
        return f"opset {opset} is older than {FIRST_OPSET}; upgrade the model with onnx.version_converter"
    taken = op in OPERATORS or op in STRUCTURAL or has_body(schema)
    return None if taken else "the operator is not among those that GET /v1/ops lists"


def _why_not_in_domain(node: onnx.NodeProto) -> str:
    if node.domain == "com.microsoft.nchwc":  # The size of the blocks, 8 or 16 channels, is not recorded in the file.
        return (
            "onnxruntime has laid this node out for the CPU that optimised the model; compile the original file, "
            "or save it with graph_optimization_level = ORT_ENABLE_EXTENDED"
        )
    if node.domain == "com.microsoft" and node.op_type in _FUSED_FOR_GPUS:
        return "onnxruntime's optimiser has fused this node for a GPU; compile the file that the optimiser was given"
    return f"the domain {node.domain!r} has no such operator that is taken"


def formal_input(schema: OpSchema, position: int) -> OpSchema.FormalParameter:
    return schema.inputs[min(position, len(schema.inputs) - 1)]


def check_form(node: onnx.NodeProto, schema: OpSchema) -> None:
    """Checks the node's attributes and its numbers of inputs and outputs. ONNX's checker would open external data."""
    for what, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            limit = f"at least {least}" if len(names) < least else f"at most {most}"
            raise Malformed(f"it must have {limit} {what}, but has {len(names)}")
    for position, name in enumerate(node.input):
        formal = formal_input(schema, position)
        if not name and formal.option != OpSchema.FormalParameterOption.Optional:
            raise Malformed(f"its input {formal.name!r} cannot be left out")
    formals, given = schema.attributes, {attribute.name: attribute.type for attribute in node.attribute}
    for name, kind in given.items():
        if name not in formals:
            raise Malformed(f"it has the attribute {name!r}, but takes {', '.join(sorted(formals)) or 'none'}")
        if kind != (wanted := formals[name].type.value):  # type: ignore[attr-defined]
            spelt = onnx.AttributeProto.AttributeType.Name
            raise Malformed(f"its attribute {name!r} must be of type {spelt(wanted)}, but is {spelt(kind)}")
    if missing := [name for name in sorted(formals) if formals[name].required and name not in given]:
        raise Malformed(f"it needs the attribute {missing[0]!r}")


def check_attributes(node: onnx.NodeProto) -> None:
    """Refuses a repeated attribute, and a flag other than 0 or 1, on whose meaning runtimes differ. GroupedMatMul is
    the exception, since its specification takes any value."""
    seen = set()
    for attribute in node.attribute:
        if attribute.name in seen:
            raise Malformed(f"it has the attribute {attribute.name!r} twice")
        seen.add(attribute.name)
        if attribute.name in _FLAGS and attribute.i not in (0, 1) and node.op_type != "GroupedMatMul":
            raise Malformed(f"its attribute {attribute.name!r} must be 0 or 1, but is {attribute.i}")


def check_types(schema: OpSchema, operands: Sequence[Buffer | None]) -> None:
    bound: dict[str, DType] = {}
    for position, operand in enumerate(operands):
        formal = formal_input(schema, position)
        if not operand and formal.option != OpSchema.FormalParameterOption.Optional:
            raise Malformed(f"its input {formal.name!r} holds no value")  # Its function's caller left it out.
        if operand:
            if _schema_type_name(operand.dtype) not in formal.types:
                allowed = ", ".join(dtype for dtype in DType if _schema_type_name(dtype) in formal.types)
                raise Malformed(f"its input {formal.name} is {operand.dtype}, but must be one of {allowed}")
            if formal.is_homogeneous and bound.setdefault(formal.type_str, operand.dtype) != operand.dtype:
                raise Malformed(f"its inputs must have one type, but are {bound[formal.type_str]} and {operand.dtype}")


def function_body(
    node: onnx.NodeProto, schema: OpSchema, opset: int, operands: Sequence[Buffer | None]
) -> onnx.FunctionProto | None:
    """The operator's newest function body at `opset`, with the schema's defaults for its attributes."""
    fixed: list[int] = schema.function_opset_versions  # type: ignore[attr-defined]
    dependent: list[int] = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not (versions := sorted(fixed + dependent)):
        return None
    version = max((each for each in versions if each <= opset), default=versions[0])
    if version in dependent:
        types = [_type_proto(operand).SerializeToString() for operand in operands]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        serialised = build(version, node.SerializeToString(), types)
    else:
        serialised = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    body = onnx.FunctionProto.FromString(serialised)
    body.attribute_proto.extend(each.default_value for each in schema.attributes.values() if each.default_value.name)
    return body if body.node else None


def with_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """A node of a function's body, with the caller's attributes in place of its references to them."""
    if not (subgraphs(node) or any(attribute.ref_attr_name for attribute in node.attribute)):
        return node
    kept = ("op_type", "domain", "overload", "name", "input", "output")
    bound = onnx.NodeProto(**{field: getattr(node, field) for field in kept})
    for attribute in node.attribute:
        if (source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute) is not None:
            copy = bound.attribute.add()
            copy.CopyFrom(source)
            copy.name = attribute.name
            for inner in copy.g.node:
                inner.CopyFrom(with_attributes(inner, given))
    return bound


def _schema_type_name(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(dtype.code).lower()})"


def _type_proto(operand: Buffer | None) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in operand.shape]
    return onnx.helper.make_tensor_type_proto(operand.dtype.code, shape)
