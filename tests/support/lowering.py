"""The stages of a model, as the native backend sees them."""

from compiler.ir.loops import LoopFunction
from compiler.lower.constants import Constants, fold_constants
from compiler.lower.passes import fuse
from compiler.lower.segments import map_segments, without_dead_stages
from tests.support.running import imported


def stages(model, change=fuse, **spec):
    """What `change` makes of them, which by default is all the passes before scheduling."""
    definition = imported(model, **spec).main.expand()
    constants = Constants(definition.constants)
    folded = fold_constants(without_dead_stages(definition), constants)
    steps = map_segments(folded, constants, lambda segment: change(segment).stages)
    return [step for step in steps if isinstance(step, LoopFunction)]


def ops_of(stage):
    return sorted(origin.op for origin in stage.origins)
