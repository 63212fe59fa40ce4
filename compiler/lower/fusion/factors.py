"""The inliner's policies for the operands of contractions and windows, each element of which is read many times."""

from collections import ChainMap

from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, Cast, Const, Expr, Guard, Load, guard
from compiler.ir.loops import LoopFunction
from compiler.ir.state import is_growing
from compiler.ir.traverse import cost, find
from compiler.lower.contraction import contraction_of
from compiler.lower.fusion.inlining import Policy, Use
from compiler.lower.op_patterns import OpPattern, pattern_of
from compiler.lower.segments import Segment
from compiler.lower.work import bytes_of


def narrow_weights(segment: Segment) -> Policy:
    """A weight that is widened or dequantised is computed inside its contraction, or where rows are gathered from it,
    so that only the narrow form is ever stored.

        t[k, n] = float32(w[k, n]) * scale[k // 32, n];  y[m, n] = sum(x[m, k] * t[k, n])
        becomes  y[m, n] = sum(x[m, k] * (float32(w[k, n]) * scale[k // 32, n]))
    """
    # A stage that reads only weights is not folded if its result has more elements than they do.
    sources = ChainMap({}, segment.constants.sources)
    for stage in segment.stages:
        if stage.compute and not stage.dims and all(x.name in sources for x in stage.inputs):
            sources[stage.outputs[0].name] = frozenset().union(*(sources[x.name] for x in stage.inputs))

    def policy(use: Use) -> bool:
        contraction, result = contraction_of(use.reader), use.compute.output
        is_weight = result.name in sources and not use.reader.algorithm  # Winograd's weights are larger on purpose.
        is_factor = is_weight and contraction and contraction.reduction.dtype.is_float and _is_plain_operand(use)
        if not (is_factor or (is_weight and _is_gathered(use))):
            return False
        narrow, wide = bytes_of(sources[result.name]), bytes_of([result])
        # A step on narrow values, such as taking the low half of each byte, is no larger, but would be a second copy.
        return narrow < wide or (narrow == wide and result.dtype.bytes < DType.FLOAT32.bytes)

    return policy


def views_of_state(segment: Segment) -> Policy:
    """A stage that only scales or widens a growing state is computed in its reader. Storing it would copy the whole
    cache in every step."""
    views: set[Buffer] = set()
    for stage in segment.stages:
        if (compute := stage.compute) and any(is_growing(x) or x in views for x in stage.inputs):
            is_light = len(find(compute.value, Load)) == 1 and compute.reduction is None and cost(compute.value) <= 1
            if is_light:
                views.add(compute.output)
    return lambda use: use.compute.output in views


def is_border(use: Use) -> bool:
    """On a CPU, a window whose vectors run along the channels tests for the border itself, once for a whole vector.

        t[y, c] = guard(y >= 1, x[y - 1, c], 0);  z[y, c] = sum(t[y + k, c] * w[k, c])
        becomes  z[y, c] = sum(guard(y + k >= 1, x[y + k - 1, c], 0) * w[k, c])

    That saves writing the padded image, which takes as long as a pool or a depthwise convolution itself. A register
    tile keeps its padded operand, since it would have to test for each element."""
    reader = use.reader.compute
    if use.is_folded or not (reader and is_pad(use.producer) and _is_plain_operand(use)):
        return False
    innermost = next((axis for axis in reversed(reader.axes) if axis.extent != 1), None)
    tests = (test.condition for load in use.loads for test in find(use.compute.at(load.indices), Guard))
    return all(innermost in load.indices for load in use.loads) and all(innermost not in x.variables for x in tests)


def is_fetched_factor(use: Use) -> bool:
    """A device fetches each element of a factor once for a whole block, so it can afford to pad or widen it there.

    That saves a launch and a trip through memory, and shows the schedule which factors are only widened float16."""
    is_factor = not use.is_folded and contraction_of(use.reader) is not None and _is_plain_operand(use)
    return is_factor and _only_moves(use.compute.value)


def is_pad(stage: LoopFunction) -> bool:
    match stage.compute and stage.compute.value:
        case Guard(condition, Load() as load, fill):
            return not (find(condition, Load) or load.children or fill.variables)
    return False


def narrowed(value: Expr) -> Expr:
    """The same value as a float16, if it is only a widened one. Otherwise it is the value itself."""
    match value:
        case Cast(half, DType.FLOAT32) if half.dtype == DType.FLOAT16:
            return half
        case Guard(condition, then, Const(0)) if (half := narrowed(then)) is not then:
            return guard(condition, half, 0)
    return value


def _is_plain_operand(use: Use) -> bool:
    """Whether a contraction or a window sums over the producer, which is an index expression with no reduction."""
    is_reused = pattern_of(use.reader) == OpPattern.OUT_FUSABLE and pattern_of(use.producer) != OpPattern.OPAQUE
    return is_reused and use.compute.reduction is None and use.is_summed


def _is_gathered(use: Use) -> bool:
    """Whether the reader takes only the elements of the producer that data selects."""
    is_plain = use.compute.reduction is None and pattern_of(use.producer) != OpPattern.OPAQUE
    return is_plain and all(load.children for load in use.loads)


def _only_moves(value: Expr) -> bool:
    match narrowed(value):
        case Load() as load:
            return not load.children
        case Guard(condition, then, Const()):
            return not find(condition, Load) and _only_moves(then)
    return False
