"""Chooses the inputs that a bundle is timed on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from compiler.errors import InvalidSamples
from compiler.ir.graph import Module
from compiler.ir.types import Signature
from compiler.verify.cases.case import Case, Inputs, Seeder
from compiler.verify.cases.sizes import TYPICAL, trial_sizes
from compiler.verify.cases.steps import step_cases
from compiler.verify.model_analysis import ModelFacts
from compiler.verify.oracle.answers import Tensors
from compiler.verify.running.subject import Subject

_MOST_SAMPLES = 3
_ENDS_OF_THE_RANGES = ("smallest", "near smallest", "large", "near large", "largest", "near largest")


@dataclass(frozen=True)
class Workload:
    """`case` has all of the model's inputs. `steps` are what the library is given, and the last of them is the case.

    A library with state reaches the case through the earlier steps, and so is timed with its state in place."""

    case: Case
    steps: Sequence[Tensors]


def workloads_for(module: Module, facts: ModelFacts, inputs: Inputs, subject: Subject) -> list[Workload]:
    """Returns the typical case, and then a few others: the first samples, or else the ends of the ranges.

    With state, the typical case begins a sequence, and the only other is the step after it, such as a token.
    """
    signature, seeder = module.signature, Seeder(module.signature, facts)
    samples = [] if isinstance(inputs, Mapping) else list(inputs)
    typical = typical_case(seeder, samples)
    if signature.state and (steps := list(islice(step_cases(seeder, typical, subject), 2))):
        visible = [_visible(case, signature) for case in steps]
        names = "typical", "next step"
        return [Workload(replace(case, name=names[n]), visible[: n + 1]) for n, case in enumerate(steps)]
    if isinstance(inputs, Mapping):
        seeded = seeder.at_sizes({name: sizes for name, sizes in inputs.items() if name in _ENDS_OF_THE_RANGES})
        others = [case for case in seeded if case.dims != typical.dims]
    else:
        others = [case for case in samples if case is not typical][:_MOST_SAMPLES]
    return [Workload(case, [dict(case.feeds)]) for case in (typical, *others)]


def typical_case(seeder: Seeder, samples: Sequence[Case]) -> Case:
    """Returns a sample of the typical sizes, since the time may depend on the data, or else seeded inputs.

    Verification shrinks a case that is costly, and this does not. If the model takes only some sizes, such as multiples
    of 32, the nearest of those stand for the typical ones.
    """
    choices = trial_sizes(seeder.signature, seeder.facts.conditions)
    if not (name := next((name for name in reversed(TYPICAL) if name in choices), None)):
        raise InvalidSamples("The typical sizes give an input no valid shape to be timed on. Give others in `dims`.")
    dims = {dim.name: size for dim, size in choices[name].items()}
    return next((case for case in samples if case.dims == dims), None) or seeder.case(name, choices[name], 0)


def _visible(case: Case, signature: Signature) -> Tensors:
    return {port.name: case.feeds[port.name] for port in signature.visible[0]}
