"""From a region to launches. All targets share most passes, and each kind has its own schedule."""

from collections.abc import Callable, Sequence
from functools import partial

from compiler.ir.graph import Function
from compiler.ir.steps import Layout, Program, Steps, all_steps, reads
from compiler.ir.verify import verify
from compiler.lower.axes import normalise_axes
from compiler.lower.constants import Constants, fold_constants
from compiler.lower.cpu.borders import inline_borders
from compiler.lower.cpu.chains import fuse_chains
from compiler.lower.cpu.dequantised import sum_integers
from compiler.lower.cpu.dots import rounds_floats, store_for_dots
from compiler.lower.cpu.roundings import skip_conversions
from compiler.lower.cpu.winograd import winograd
from compiler.lower.fusion import fuse_epilogues, inline_producers
from compiler.lower.gpu.contraction.inlining import inline_factors
from compiler.lower.kernels import KernelMaker, Schedule
from compiler.lower.layout import choose_layouts
from compiler.lower.narrowing import narrow_results
from compiler.lower.op_patterns import annotate_op_patterns
from compiler.lower.rows import fuse_rows
from compiler.lower.segments import Segment, map_segments, without_dead_stages
from compiler.lower.views import inline_views
from compiler.spec import Precision
from compiler.target import Target

Pass = Callable[[Segment], Segment]


def _passes(
    *, on_stages: Sequence[Pass] = (), on_layouts: Sequence[Pass] = (), on_kernels: Sequence[Pass] = ()
) -> tuple[Pass, ...]:
    return (
        annotate_op_patterns,  # First, while each stage still has the indices that its operator gave it.
        inline_views,  # Before layouts are chosen, so that a transpose becomes a choice of layout and not a copy.
        narrow_results,
        *on_stages,
        choose_layouts,
        *on_layouts,
        normalise_axes,  # From here on buffers are flat, and a reshape no longer hides that two stages are aligned.
        fuse_epilogues,
        inline_producers,
        fuse_rows,  # Late, since a kernel of several stages takes no part in the fusion above.
        *on_kernels,
    )


PASSES = _passes()
DEVICE_PASSES = _passes(
    on_stages=[inline_factors]
)  # So a convolution reads its operand in the order that it was written.


def cpu_passes(target: Target, precision: Precision, *, is_direct: bool) -> tuple[Pass, ...]:
    is_direct |= rounds_floats(target, precision)  # Winograd's transforms would magnify that rounding.
    return _passes(
        on_stages=[sum_integers, *[partial(winograd, target=target)] * (not is_direct)],
        on_layouts=[inline_borders, partial(store_for_dots, target=target, precision=precision)],
        on_kernels=[skip_conversions, partial(fuse_chains, target=target)],
    )


def fuse(segment: Segment, passes: Sequence[Pass] = PASSES) -> Segment:
    for step in passes:
        before, segment = set(segment.stages), step(segment)
        for stage in segment.stages:
            if stage not in before:
                verify(stage, after=getattr(step, "func", step).__name__)
    return segment


def lower_region(region: Function, schedule: Schedule, passes: Sequence[Pass] = PASSES) -> Program:
    definition = region.expand()
    verify(definition, after="expand")
    constants, kernels = Constants(definition.constants), KernelMaker(schedule)
    layouts: dict[str, Layout | None] = {}

    def lower(segment: Segment) -> Steps:
        fused = fuse(segment, passes)
        layouts.update(fused.layouts)
        return kernels.launches(fused)

    steps = map_segments(fold_constants(without_dead_stages(definition), constants), constants, lower)
    weights = (buffer for step in all_steps(steps) for buffer in reads(step) if buffer in constants)
    return Program(steps, {buffer: partial(constants.value, buffer) for buffer in weights}, layouts=layouts)
