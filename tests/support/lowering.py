"""The stages of a model, as the native backend sees them."""

from compiler.ir.loops import LoopFunction
from compiler.lower.choices import Choices
from compiler.lower.constants import Constants, fold_constants
from compiler.lower.passes import fuse
from compiler.lower.segments import map_segments, without_dead_stages
from compiler.schedule.cpu.preferences import preferences
from compiler.target import resolve_target
from tests.support.running import imported


def stages(model, change=fuse, **spec):
    """What `change` makes of them, which by default is all the passes before scheduling."""
    definition = imported(model, **spec).main.expand()
    constants = Constants(definition.constants)
    folded = fold_constants(without_dead_stages(definition), constants)
    steps = map_segments(folded, constants, lambda segment: change(segment).stages)
    return [step for step in steps if isinstance(step, LoopFunction)]


def stages_for(preset, model):
    """The fused stages, after the passes for that CPU too."""
    cpu = preferences(resolve_target(preset), "float32", True, Choices())
    return stages(model, lambda segment: fuse(segment, cpu))


def ops_of(stage):
    return sorted(origin.op for origin in stage.origins)
