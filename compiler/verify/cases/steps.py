"""Takes a library with state through the first steps of a sequence.

Each step becomes a case, whose state is what the library itself left in the step before. The oracle then checks the
outputs and the new state. The library answers twice: given that state, and in a session that has kept it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from compiler.ir.sizes import Dim, Var, value_at, variables
from compiler.ir.types import Signature
from compiler.verify.cases.case import Case, Seeder, sizes_of
from compiler.verify.cases.sizes import Sizes, as_labelled, least_nonempty, sizes_meeting
from compiler.verify.oracle.answers import Refusal, Tensors
from compiler.verify.running.subject import Subject, load_for_trial, result_of

_STEPS = 3
_SEED = 100


def step_cases(seeder: Seeder, typical: Case, subject: Subject) -> Iterator[Case]:
    """The first step has the typical sizes. Later ones have the smallest that the library takes, as a token does."""
    signature, usual = seeder.signature, sizes_of(typical, seeder.signature)
    initial: dict[Var, int] = {dim: value_at(size, usual) for dim, size in signature.initial}
    of_state = {var for past, _ in signature.state for size in past.type.shape for var in variables(size)}
    free = [dim for dim in signature.dims if dim not in of_state]
    smallest: Sizes = {dim: least_nonempty(dim) for dim in free}
    state: Tensors = {}
    for step in range(_STEPS):
        held = _sizes_in(state, signature) if step else initial
        for wanted in (smallest, usual) if step else (usual,):
            sizes = {**as_labelled(signature, {**usual, **wanted, **held}), **held}
            case = seeder.case(
                f"step {step + 1}", sizes_meeting(sizes, free, seeder.facts.conditions) or sizes, _SEED + step
            )
            zeros = {past.name: np.zeros_like(case.feeds[past.name]) for past, _ in signature.state}
            case = replace(case.changed(case.name, state or zeros), is_step=True)
            (result,) = subject.results([case.feeds], signature, afresh=True)
            if not isinstance(result, Refusal):
                break
        if isinstance(result, Refusal):
            if step == 0:
                yield case  # If the oracle takes it, the library has failed.
            return
        yield case
        left_out = {name for name in signature.optional_state if not result[name].size}
        state = {x.name: case.feeds[x.name] if y.name in left_out else result[y.name] for x, y in signature.state}


def _sizes_in(state: Tensors, signature: Signature) -> Sizes:
    axes = (pair for past, _ in signature.state for pair in zip(past.type.shape, state[past.name].shape))
    return {dim: size for dim, size in axes if isinstance(dim, Dim)}


def in_session(subject: Subject, signature: Signature, steps: Sequence[Case]) -> Mapping[str, Tensors | Refusal]:
    """Returns each step's outputs, by the case's name, from one session that is never given its state.

    There are none for a library that runs in another process, whose proxy has no sessions."""
    assert subject.folder
    inputs, outputs = signature.visible
    with load_for_trial(subject.folder, subject.target) as library:
        if not hasattr(library, "session"):
            return {}
        with library.session() as session:
            return {
                x.name: result_of(session, {port.name: x.feeds[port.name] for port in inputs}, outputs) for x in steps
            }
