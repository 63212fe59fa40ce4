"""Decides, before any code is generated, what a library will be verified on."""

from pathlib import Path

from compiler.ir.graph import Module
from compiler.spec import Spec
from compiler.verify.cases import Inputs
from compiler.verify.cost import modest_sizes, require_verifiable
from compiler.verify.samples import read_samples


def inputs_for(module: Module, spec: Spec, samples: Path | None) -> Inputs:
    """Returns the user's samples, or else the sizes to seed cases at. Inputs that would cost too much are refused."""
    if spec.plan_only:
        return read_samples(samples, module.signature) if samples else {}
    inputs = read_samples(samples, module.signature) if samples else modest_sizes(module)
    if spec.verify:
        require_verifiable(module, inputs)
    return inputs
