"""The passes from stages to fused stages, in order. A target says through its preferences which of them it wants."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from compiler.ir.dtypes import DType
from compiler.ir.loops import LoopFunction
from compiler.ir.verify import verify
from compiler.lower.algorithms.depthwise import multiply_in_halves
from compiler.lower.algorithms.dequantised import is_pooled, sum_integers
from compiler.lower.algorithms.dots import DotFormat, store_for_dots
from compiler.lower.algorithms.integer_winograd import integer_winograd
from compiler.lower.algorithms.requantising import fold_scales
from compiler.lower.algorithms.roundings import skip_conversions
from compiler.lower.algorithms.spills import SaturatingDot, spill_weights
from compiler.lower.algorithms.winograd import winograd
from compiler.lower.axes import normalise_axes
from compiler.lower.choices import Choices
from compiler.lower.chunking import chunk_reductions
from compiler.lower.contraction import Contraction
from compiler.lower.fusion import factors, policies
from compiler.lower.fusion.attention import chain_attention
from compiler.lower.fusion.groups import group_contractions, group_reductions
from compiler.lower.fusion.inlining import inline
from compiler.lower.fusion.scales import hoist_scales
from compiler.lower.fusion.siblings import merge_sibling_products
from compiler.lower.in_place.concat_trees import flatten_concat_trees
from compiler.lower.in_place.copies import forward_copies
from compiler.lower.in_place.embedding import embed_operands
from compiler.lower.layout import choose_layouts
from compiler.lower.narrowing import narrow_results
from compiler.lower.op_patterns import annotate_op_patterns
from compiler.lower.segments import Segment
from compiler.lower.sharing import share_stages
from compiler.lower.storage.halves import store_in_halves
from compiler.lower.storage.nibbles import store_nibbles
from compiler.lower.storage.tables import tabulate_epilogues
from compiler.lower.wide import split_wide_stages
from compiler.target import Rates


@dataclass(frozen=True)
class CpuPreferences:
    """What the passes that only a CPU wants need to know of it."""

    cache_bytes: int
    is_tiled: Callable[[Contraction], bool]
    """Whether a contraction will get register tiles."""
    winograd_rates: Rates | None = None
    """The rates by which Winograd's convolution is chosen, or None if it must not be used."""
    dots: Mapping[DType, DotFormat] = field(default_factory=dict)
    """The operands of the best dot-product instruction, by the type of its accumulators."""
    choices: Choices = field(default_factory=Choices)
    saturating: SaturatingDot | None = None
    """A faster instruction for bytes than the best in `dots`, which needs safe weights."""
    words: DotFormat | None = None
    """The dot product of int16 that Winograd's convolution of integers needs, or None if that must not be used."""

    @property
    def byte_cycles(self) -> float | None:
        """The time for one product of bytes with a constant weight, apart from any spills. It is None if an instruction
        sums any bytes exactly, since that is at least twice as fast as one for int16."""
        if (dot := self.dots[DType.INT32]).operands[0].bytes == 1:
            return None
        return self.saturating.cycles[1] if self.saturating else dot.cycles


@dataclass(frozen=True)
class DevicePreferences:
    """What the passes that only a device wants need to know of it."""

    takes_attention: Callable[[LoopFunction], bool]
    """Whether it has a schedule for this group, in which attention's three stages are joined."""
    half: DType | None = None
    """The type of 16 bits in which the operands of products may be stored."""
    wants_halves: bool = False
    """Whether its products gain so much from that type that a copy, or a check at run time, is worth it."""


def fuse(segment: Segment, cpu: CpuPreferences | None = None, device: DevicePreferences | None = None) -> Segment:
    """Without `cpu`, it fuses for a device."""
    checked = set(segment.stages)
    for name, fused in _passes(segment, cpu, device):
        for stage in fused.stages:
            if stage not in checked:
                verify(stage, after=name)
        checked = set(fused.stages)
    # These come last, since every pass before them expects a stage to fill its whole result.
    fused = flatten_concat_trees(fused)
    fused = embed_operands(fused, cpu.choices) if cpu else fused
    # Safe weights and their spills go by the axes of their contraction, which nothing may split or merge afterwards.
    return spill_weights(fused, cpu.saturating, cpu.choices) if cpu and cpu.saturating else fused


def _passes(s: Segment, cpu: CpuPreferences | None, device: DevicePreferences | None) -> Iterator[tuple[str, Segment]]:
    # Patterns come first, while each stage still has the indices that its operator gave it.
    yield "annotate_op_patterns", (s := annotate_op_patterns(s))
    # The passes below take time that is quadratic in the operands of one stage.
    yield "split_wide_stages", (s := split_wide_stages(s))
    # Views go before layouts are chosen, so that a transpose becomes a choice of layout and not a copy.
    yield "inline views", (s := inline(s, policies.is_view))
    yield "inline state", (s := inline(s, factors.views_of_state(s)))
    yield "share_stages", (s := share_stages(s))
    yield "narrow_results", (s := narrow_results(s))
    # These look for factors that are plain loads, so they go before anything is inlined into a factor.
    if cpu:
        yield "sum_integers", (s := sum_integers(s))
    if cpu and cpu.winograd_rates:
        yield "winograd", (s := winograd(s, cpu.winograd_rates, cpu.choices))
    if cpu and cpu.words:
        yield "integer_winograd", (s := integer_winograd(s, cpu.words.cycles, cpu.byte_cycles, cpu.choices))
    # A contraction that reads only constants in one factor gets the layout that suits packed weights.
    yield "inline weights", (s := inline(s, factors.narrow_weights(s)))
    # Only now is it known which axis of a weight of 4 bits is summed over.
    yield "store_nibbles", (s := store_nibbles(s))
    if not cpu:  # Without a padded copy in between, a convolution reads its operand in the order it was written in.
        yield "inline factors", (s := inline(s, factors.is_fetched_factor))
    yield "choose_layouts", (s := choose_layouts(s))
    if cpu:  # These depend on which axis is innermost.
        yield "inline borders", (s := inline(s, factors.is_border))
        yield "inline dequantisations", (s := inline(s, is_pooled))
        yield "store_for_dots", (s := store_for_dots(s, cpu.dots, cpu.saturating, cpu.choices))
        yield "multiply_in_halves", (s := multiply_in_halves(s))
    # From here on buffers are flat, and a reshape no longer hides that two stages are aligned.
    yield "normalise_axes", (s := normalise_axes(s))
    # A quantisation joins its producer before its reader can take it, so that what is stored is bytes.
    yield "inline quantisations", (s := inline(s, policies.is_quantised_producer, is_flat=True))
    # Epilogues are fused next, or an activation would leave its contraction for the next pad.
    yield "inline epilogues", (s := inline(s, policies.is_aligned_producer, is_flat=True))
    yield "inline producers", (s := inline(s, policies.is_cheap_producer, is_flat=True))
    yield "forward_copies", (s := forward_copies(s))
    if cpu:
        # Scales are folded while each quantisation still ends in its cast.
        yield "fold_scales", (s := fold_scales(s))
        yield "skip_conversions", (s := skip_conversions(s))
        yield "tabulate_epilogues", (s := tabulate_epilogues(s))
        yield "chunk_reductions", (s := chunk_reductions(s))
    if device:  # Each of these saves launches. They take the stages that are left once epilogues have been fused.
        yield "hoist_scales", (s := hoist_scales(s))
        yield "merge_sibling_products", (s := merge_sibling_products(s))
    # Groups come last, since the inliner does not look inside them.
    yield "group_reductions", (s := group_reductions(s))
    if cpu:
        yield "group_contractions", group_contractions(s, cpu.is_tiled, cpu.cache_bytes, cpu.choices)
    if device:
        yield "chain_attention", (s := chain_attention(s, device.takes_attention))
    if device and device.half:  # Only within a group can it be seen that a norm or a softmax bounds its result.
        yield "store_in_halves", store_in_halves(s, device.half, is_eager=device.wants_halves)
