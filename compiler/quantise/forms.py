"""The forms that a layer can take, and which of them are worth taking on a target."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from compiler.frontend.nodes import qualified
from compiler.ir.dtypes import DType
from compiler.ir.expr import HOST
from compiler.ir.sizes import largest
from compiler.quantise.layers import Layer, Use
from compiler.schedule.intrinsics import available
from compiler.spec import Spec, duration
from compiler.target import Rates, Target

BLOCK = 32
"""So many weights of 4 bits share a scale."""

_FEWEST_OUTPUTS = 4  # With fewer, a product gets no dot-product instruction.
_FEWEST_TABLE_ELEMENTS, _NARROWEST_TABLE = 4096, 16
_ROUNDING_OPERATIONS = 12  # Rounding an activation takes as long as so many of a product's operations.
_SCALING_OPERATIONS = 4  # This is the same for turning a sum back into a float.


class Form(Enum):
    """The forms, from the narrowest to the widest."""

    INT4 = "4-bit weights in blocks"
    STATIC = "8-bit weights and calibrated 8-bit activations"
    DYNAMIC = "8-bit weights and 8-bit activations that are scaled at run time"
    WEIGHTS = "8-bit weights and float activations"
    FLOAT = "float weights and activations"


class Ladder(NamedTuple):
    """The forms that a layer may take, in order, and ending in FLOAT. `note` says why better ones are missing."""

    forms: Sequence[Form]
    note: str = ""


def ladder_of(layer: Layer, spec: Spec, has_samples: bool) -> Ladder:
    products = [use for use in layer.uses if use.operator.kind != "table" and use.report.fate == "placed"]
    if refusal := _why_no_faster(layer, products, spec):
        return Ladder([Form.FLOAT], refusal)
    is_int4 = spec.precision == "int4"
    in_blocks = is_int4 and all(_takes_blocks(layer, use) for use in layer.uses)
    note = "Only plain matrix products and tables have a form of 4 bits." if is_int4 and not in_blocks else ""
    forms = [Form.INT4] if in_blocks else []
    if any(use.report.device != HOST for use in products):
        note += " A device has no kernels for integer products."
    elif products:
        is_observed = all(use.activation for use in layer.uses if use.operator.kind != "table")
        if has_samples and not is_int4 and not is_observed:
            note += " Calibration does not see inside a subgraph."
        forms += [Form.STATIC, Form.DYNAMIC] if has_samples and is_observed and not is_int4 else [Form.DYNAMIC]
    return Ladder([*forms, Form.WEIGHTS, Form.FLOAT], note.strip())


def _takes_blocks(layer: Layer, use: Use) -> bool:
    op, width = qualified(use.node.domain, use.node.op_type), layer.weight.shape[1]
    if op == "Gather":
        return not width % BLOCK
    return op in ("MatMul", "Gemm") and all(use.attribute(factor, 1) == 1 for factor in ("alpha", "beta"))


def _why_no_faster(layer: Layer, products: Sequence[Use], spec: Spec) -> str | None:
    if not products:
        is_small = layer.weight.size < _FEWEST_TABLE_ELEMENTS or layer.weight.shape[1] < _NARROWEST_TABLE
        return "Its table is so small or so narrow that looking rows up would be no faster." if is_small else None
    for use in products:
        if use.report.device == HOST and use.report.backend != "native":
            return f"It runs on {use.report.backend}, which is given floats, so it would be no faster."
        if len(layer.weight) < _FEWEST_OUTPUTS * use.groups:
            outputs = f"fewer than {_FEWEST_OUTPUTS} outputs{' in a group' if use.groups > 1 else ''}"
            return f"With {outputs} it fills no integer dot product, so it would be no faster."
    in_float, in_int8 = map(sum, zip(*(_seconds(layer, use, spec) for use in products)))
    if in_int8 >= in_float:
        return f"It would be no faster: an estimated {duration(in_int8)} in int8, and {duration(in_float)} in float."
    return None


def _seconds(layer: Layer, use: Use, spec: Spec) -> tuple[float, float]:
    """Estimates the node's time in float and in int8. Either has to compute, and to load its weights."""
    target = spec.host
    rates, size, (outputs, inputs, *_) = Rates.of(target), layer.weight.size, layer.weight.shape
    rows = 1 if spec.generate else max((use.report.flops or 0) / (2 * size), 1)
    group, gain = _dot_product(target)
    padded = size / inputs * -(-inputs // group) * group
    operations = 2 * padded / gain + inputs * use.groups * _ROUNDING_OPERATIONS + outputs * _SCALING_OPERATIONS
    in_float = rows * 2 * size / rates.flops_per_second + 4 * size / rates.bytes_per_second
    return in_float, rows * operations / rates.flops_per_second + (padded + 8 * outputs) / rates.bytes_per_second


def _dot_product(target: Target) -> tuple[int, float]:
    """Returns how many terms the best tile of bytes sums at once, and its speed over that of the best float32 tile."""

    def fastest(total: DType) -> tuple[float, int]:
        tiles = [x for x in available(target).values() if x.result.dtype == total and not x.unpacks]
        tiles = [x for x in tiles if (x.group > 1) == total.is_integer]
        return max(((largest(x.result.size) * x.group / x.cycles, x.group) for x in tiles), default=(1, 1))

    (of_floats, _), (of_bytes, group) = fastest(DType.FLOAT32), fastest(DType.INT32)
    return group, of_bytes / of_floats
