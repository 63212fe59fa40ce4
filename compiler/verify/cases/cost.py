"""Estimates what a case costs to verify, to keep seeded cases modest and to refuse a model that is always too large."""

import math
from collections.abc import Mapping
from functools import cache

from compiler import limits
from compiler.ir.expr import Buffer
from compiler.ir.graph import Function, Module
from compiler.ir.loops import least_steps
from compiler.ir.sizes import OpenDim, Size, Var, least_at
from compiler.ir.steps import Definition, stages
from compiler.verify.cases.case import Inputs, input_bytes, sizes_of
from compiler.verify.cases.size_conditions import size_conditions
from compiler.verify.cases.sizes import Cost, Sizes, trial_sizes

_MODEST_BYTES = 1 << 27
_MODEST_STEPS = 1 << 35
# A model that is costly even at its least sizes may take these multiples of that cost.
_BYTES_OVER_LEAST, _STEPS_OVER_LEAST = 2, 3
_STEPS_PER_WEIGHT = 128  # A large model may take this many rows, which is enough for several tiles and tasks.


def modest_sizes(module: Module) -> dict[str, Sizes]:
    """Returns the sizes of the seeded cases, by name."""
    return trial_sizes(module.signature, size_conditions(module), cost_of_sizes(module))


def cost_of_sizes(module: Module) -> Cost:
    """Returns the function that gives the cost of a case from its sizes, as a share of the modest cost."""
    main, signature = module.main, module.signature
    weights = sum(math.prod(x.type.max_shape) for x in main.constants)

    @cache
    def trial(items: tuple[tuple[Var, int], ...]) -> _RunCost:
        """A size that depends on data is taken to fill as much of its range as the inputs do of theirs."""
        share = math.prod(max(size, 1) / max(_usual_top(dim), 1) for dim, size in items)
        data_sizes: Sizes = {
            dim: min(max(dim.low, 0) + round(share * (_usual_top(dim) - max(dim.low, 0))), dim.high)
            for dim in signature.data_dims
        }
        return _RunCost(main, {**data_sizes, **dict(items)})

    def cost(at: Sizes) -> float:
        if not at:
            return 0
        found, least = trial(tuple(at.items())), trial(tuple((dim, max(dim.low, 1)) for dim in signature.dims))
        most_bytes = max(_MODEST_BYTES, _BYTES_OVER_LEAST * least.bytes)
        most_steps = max(_MODEST_STEPS, _STEPS_OVER_LEAST * least.steps, _STEPS_PER_WEIGHT * weights)
        return max(found.bytes / most_bytes, found.steps / most_steps)

    return cost


def _usual_top(dim: Var) -> int:
    """Returns the top of a dimension's range, or its typical value if the range is open."""
    return dim.typical if isinstance(dim, OpenDim) else dim.bounds[1]


def require_verifiable(module: Module, inputs: Inputs) -> None:
    """Raises if verification would pass a limit. It keeps all inputs and outputs, and one case's intermediates."""
    main, signature = module.main, module.signature
    trials = list(inputs.values()) if isinstance(inputs, Mapping) else [sizes_of(case, signature) for case in inputs]
    limits.TRIAL_INPUT_BYTES.require(sum(input_bytes(signature, at) for at in trials), "The inputs to verify on take")

    cost_at = cache(lambda items: _RunCost(main, dict(items)))
    costs = [cost_at(tuple(at.items())) for at in trials]
    held = sum(each.port_bytes for each in costs) + max((each.inner_bytes for each in costs), default=0)
    weights = sum(buffer.type.max_bytes for buffer in main.constants)
    limits.TRIAL_BYTES.given(weights).require(held, "The tensors that verification holds at once take")
    limits.TRIAL_STEPS.given(weights).require(sum(each.steps for each in costs), "Verification would take")


class _RunCost:
    """The bytes and steps of one run of the oracle, node by node. A size that `at` leaves open counts at its least."""

    def __init__(self, main: Function, at: Mapping[Var, int]) -> None:
        @cache
        def extent(size: Size) -> int:
            return least_at(size, at)

        def size_of(buffer: Buffer) -> int:
            return math.prod(map(extent, buffer.shape)) * buffer.dtype.bytes

        @cache
        def work(definition: Definition) -> tuple[int, int]:
            """Returns the bytes of the definition's largest temporary, and its steps."""
            own = set(definition.buffers).difference(definition.params, definition.results, definition.constants)
            return max(map(size_of, own), default=0), sum(least_steps(x.body, at) for x in stages(definition.steps))

        self.port_bytes = sum(map(size_of, (*main.inputs, *main.outputs)))
        self.inner_bytes = self.steps = 0
        outputs, live = set(main.outputs), dict[Buffer, int]()
        held = 0
        for call in main.calls:
            made = {y: size_of(y) for y in call.results if y in main.consumers and y not in outputs}
            live |= made
            held += sum(made.values())
            temporary, steps = work(call.definition)
            self.inner_bytes, self.steps = max(self.inner_bytes, held + temporary), self.steps + steps
            held -= sum(live.pop(x, 0) for x in call.reads if main.consumers[x][-1] is call)
        self.bytes = self.port_bytes + self.inner_bytes
