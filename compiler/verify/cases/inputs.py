"""Decides, before any code is generated, what a library will be verified on."""

from collections.abc import Mapping
from pathlib import Path

from compiler.ir.graph import Module
from compiler.spec import Spec
from compiler.verify.cases.case import Inputs
from compiler.verify.cases.cost import modest_sizes, require_verifiable
from compiler.verify.cases.samples import read_samples

_MOST_IF_QUANTISED = 3


def inputs_for(module: Module, spec: Spec, samples: Path | None) -> Inputs:
    """Returns the user's samples, or else the sizes to seed cases at. Inputs that would cost too much are refused."""
    if spec.plan_only:
        return read_samples(samples, module.signature) if samples else {}
    inputs = read_samples(samples, module.signature) if samples else modest_sizes(module)
    if spec.verify:
        require_verifiable(module, to_verify(inputs, spec))
    return inputs


def to_verify(inputs: Inputs, spec: Spec) -> Inputs:
    """Calibration wants many samples, and checking each kernel of a quantised model on all of them would take long.
    So a compile that quantises is verified on a few, from the smallest to the largest."""
    if isinstance(inputs, Mapping) or not spec.quantises or len(inputs) <= _MOST_IF_QUANTISED:
        return inputs
    by_size = sorted(inputs, key=lambda case: case.bytes)
    return [by_size[n * (len(inputs) - 1) // (_MOST_IF_QUANTISED - 1)] for n in range(_MOST_IF_QUANTISED)]
