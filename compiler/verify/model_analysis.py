"""What verification needs to know of a graph: which inputs are valid, which take each branch, and what rounds."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast, get_args

from compiler.ir import sizes
from compiler.ir.dtypes import Array, DType
from compiler.ir.expr import HOST, Apply, Buffer, Cast, Check, Const, Expr, Guard, Load, Lookup
from compiler.ir.graph import Call, Function, Module
from compiler.ir.loops import LoopFunction, expressions
from compiler.ir.origins import Origin, Place
from compiler.ir.sizes import Dim
from compiler.ir.steps import Branch, Definition, Program, all_steps, launches, stages
from compiler.ir.traverse import find, walk
from compiler.ops import OPERATORS
from compiler.verify.cases.size_conditions import branch_conditions, size_conditions

Precision = Literal["float32", "tf32", "float16", "bfloat16", "quantised"]
"""The precisions, from the finest to the coarsest."""

BRANCHES = ("then_branch", "else_branch")

FEW = 8
"""An input with no more elements than this is likely a flag, a count, a rate or a shape."""

_OPERAND_ROUNDING: Mapping[Precision, float] = {"tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-8}
_MOST_NUMBERS = 4
# A comparison's thresholds lie at these offsets from its constant.
_COMPARISONS = {"Equal": (0,), **dict.fromkeys(("Less", "LessOrEqual", "Greater", "GreaterOrEqual"), (-1, 1))}


class Arm(NamedTuple):
    """One branch of an If. Where the If is in a function, `place` is the call's, and `inside` tells which If it is."""

    place: Place
    branch: str
    inside: str = ""


@dataclass(frozen=True)
class Switch:
    """An If that the library decides in each run. Its condition depends on `inputs` and `dims`. `numbers` are some of
    the constants in it, the nearest first. If the If is inside a function, `node` is that function's call."""

    node: Origin
    inputs: Sequence[str]
    dims: Sequence[Dim]
    numbers: Sequence[float]


@dataclass(frozen=True)
class ModelFacts:
    constants: Mapping[str, Array] = field(default_factory=dict)
    """Inputs that the spec fixed. The library does not take them, but the oracle does."""
    index_limits: Mapping[str, int] = field(default_factory=dict)
    """Integer inputs that index a table, whose valid values are from 0 up to this."""
    conditions: Sequence[Expr] = ()
    """What every run requires of the inputs' sizes, beyond their ranges."""
    branch_conditions: Sequence[Sequence[Expr]] = ()
    """What each branch that data chooses requires of them."""
    switches: Sequence[Switch] = ()
    thresholds: Sequence[tuple[str, float]] = ()
    """Values for small inputs, at which a comparison with a constant changes its answer."""
    size_outputs: frozenset[str] = frozenset()
    """The outputs that depend on no input's data."""
    draws: Mapping[int, Call] = field(default_factory=dict)
    """By index, the random nodes whose numbers the oracle can be given."""
    random_tensors: frozenset[str] = frozenset()
    """The tensors that depend on a random node outside `draws`, which is one in a subgraph or a function."""
    precisions: Mapping[str, Precision] = field(default_factory=dict)
    """For each output, the coarsest rounding that it passes through."""
    roundings: Mapping[Place, float] = field(default_factory=dict)
    """The nodes whose kernels may round their operands to fewer digits, each with the relative error of that."""
    has_bfloat16: bool = False
    """Whether the model computes on bfloat16, for which onnxruntime lacks most kernels."""
    has_sliding_cache: bool = False
    """Whether the model gives a sliding cache, a part of which onnxruntime leaves unwritten."""

    @property
    def needs_oracle_by_nodes(self) -> bool:
        return bool(self.draws) or self.has_bfloat16 or self.has_sliding_cache

    @property
    def precision(self) -> Precision:
        return _coarsest(self.precisions.values())


def facts_of(module: Module, programs: Sequence[Program]) -> ModelFacts:
    main, signature = module.main, module.signature
    limits, rounded = _index_limits(main), _rounded_nodes(programs)
    draws = {call.origins[0].index: call for call in main.calls if _can_share_draws(call)}
    random = _dependents(main, (), lambda call: call.definition.is_random and call not in draws.values())
    precisions = _precisions(main, rounded)
    data = _dependents(main, main.inputs, lambda call: call.definition.is_random)
    outputs = list(zip(signature.outputs, main.outputs))
    inner = (name for y in random for node in main.producers[y].origins for name in node.outputs)
    return ModelFacts(
        constants=module.fixed_inputs,
        index_limits={port.name: limits[x] for port, x in zip(signature.inputs, main.inputs) if x in limits},
        conditions=size_conditions(module),
        branch_conditions=branch_conditions(module),
        switches=_switches(module),
        thresholds=_thresholds(module),
        size_outputs=frozenset(port.name for port, y in outputs if y not in data),
        draws=draws,
        random_tensors=frozenset([*inner, *(port.name for port, y in outputs if y in random)]),
        precisions={port.name: precisions[y] for port, y in outputs},
        roundings={node.place: _OPERAND_ROUNDING[each] for node, each in rounded.items()},
        has_bfloat16=any(x.dtype == DType.BFLOAT16 for call in main.calls for x in call.definition.buffers),
        has_sliding_cache=any(call.options.get("sliding_window_cache") for call in main.calls),
    )


def _dependents(function: Function, sources: Iterable[Buffer], is_source: Callable[[Call], bool]) -> set[Buffer]:
    """Returns `sources`, the results of the calls that satisfy `is_source`, and all that is computed from either."""
    found = set(sources)
    for call in function.calls:
        if is_source(call) or not found.isdisjoint(call.reads):
            found.update(call.results)
    return found


# Random numbers


def _can_share_draws(call: Call) -> bool:
    """Whether the call is one random node of the main graph, with options that do not vary."""
    if not (call.op in OPERATORS and call.definition.is_random and len(call.origins) == 1):
        return False
    return call.origins[0].path is None and not any(isinstance(x, sizes.Term) for x in call.options.values())


# Branches


def _switches(module: Module) -> list[Switch]:
    if not any(isinstance(x, Branch) for call in module.main.calls for x in all_steps(call.definition.steps)):
        return []
    whole, writers = module.main.expand(), defaultdict(list)
    for stage in stages(whole.steps):
        for output in stage.outputs:
            writers[output].append(stage)
    branches = (step for step in all_steps(whole.steps) if isinstance(step, Branch) and step.origins)
    ifs = (each for each in branches if each.origins[0].op not in OPERATORS)  # A Squeeze may give a branch too.
    return [_switch(branch.origins[0], branch.value, module, whole, writers) for branch in ifs]


def _switch(
    node: Origin, condition: Expr, module: Module, whole: Definition, writers: Mapping[Buffer, list[LoopFunction]]
) -> Switch:
    """Describes an If, by walking back from its condition through everything that the condition is computed from."""
    buffers: set[Buffer] = set()
    variables: set[sizes.Var] = set()
    numbers: list[float] = []
    pending = deque([condition])
    while pending:
        variables |= pending[0].variables
        for part in walk(pending.popleft()):
            if isinstance(part, Const):
                numbers.append(part.value)
            elif not isinstance(part, Load):
                numbers += (abs(factor) for size in part.parts[1] for atoms, factor in sizes.terms(size) if not atoms)
            elif part.buffer not in buffers:
                buffers.add(part.buffer)
                pending += (each for stage in writers.get(part.buffer, ()) for each in expressions(stage.body))
                if (data := whole.constants.get(part.buffer)) is not None and data.size <= FEW:
                    numbers += data.ravel().tolist()
    signature = module.signature
    inputs = [port.name for port, x in zip(signature.inputs, module.main.inputs) if x in buffers]
    finite = [number for number in dict.fromkeys(numbers) if abs(number) < 1 << 62]
    return Switch(node, inputs, [dim for dim in signature.dims if dim in variables], finite[:_MOST_NUMBERS])


def _thresholds(module: Module) -> list[tuple[str, float]]:
    """Finds the constants that small inputs are compared with, also after calls that only move data, like Squeeze."""
    main, found = module.main, list[tuple[str, float]]()
    ports = {x: port.name for port, x in zip(module.signature.inputs, main.inputs) if sizes.largest(x.size) <= FEW}
    for call in main.calls:
        varying = [x for x in call.reads if x not in main.constants]
        if len(varying) != 1 or varying[0] not in ports:
            continue
        if call.op in _COMPARISONS:
            numbers = [main.constants[x].item() for x in call.reads if x in main.constants and x.size == 1]
            found += [(ports[varying[0]], number + step) for number in numbers for step in _COMPARISONS[call.op]]
        elif call.op in OPERATORS and OPERATORS[call.op].moves_data:
            ports |= dict.fromkeys(call.results, ports[varying[0]])
    return list(dict.fromkeys(found))[:_MOST_NUMBERS]


# Indices


def _index_limits(function: Function) -> dict[Buffer, int]:
    """Finds the limit of each buffer that is used as an index, and passes it back through stages that only copy."""
    limits: dict[Buffer, int] = {}
    for call in reversed(function.calls):
        if not any(operand.dtype.is_integer for operand in call.reads):
            continue
        for stage in reversed(stages(call.expand().steps)):
            found = [(x, lookup.limit) for lookup in _checked_lookups(stage) for x in find(lookup.value, Load)[:1]]
            if stage.compute and stage.compute.output in limits:
                found += [(load, limits[stage.compute.output]) for load in _copied_loads(stage.compute.value)]
            for load, limit in found:
                limits[load.buffer] = min(limit, limits.get(load.buffer, limit))
    return limits


def _checked_lookups(stage: LoopFunction) -> Iterator[Lookup]:
    terms = (term for node in walk(*expressions(stage.body)) for term in node.parts[1])
    atoms = (atom for term in terms for atom in sizes.atoms(term))
    return (atom for atom in atoms if isinstance(atom, Lookup) and isinstance(atom.value, Check))


def _copied_loads(value: Expr) -> list[Load]:
    """Returns the loads that the value is a copy of."""
    match value:
        case Load():
            return [value]
        case Cast(inner):
            return _copied_loads(inner)
        case Guard(_, then, otherwise):
            return _copied_loads(then) + _copied_loads(otherwise)
    return []


# Precision


def _rounded_nodes(programs: Sequence[Program]) -> dict[Origin, Precision]:
    """Finds the nodes whose kernels round operands, by the spec's `precision` or in a device's float16 products."""
    found: dict[Origin, Precision] = {}
    for launch in (each for program in programs for each in launches(program.steps)):
        rounds_to = launch.kernel.rounds_to if isinstance(launch.kernel, LoopFunction) else None
        reads_float16 = any(x.dtype == DType.FLOAT16 for x in launch.kernel.inputs)
        if rounds_to:
            found.update(dict.fromkeys(launch.origins, cast(Precision, rounds_to)))
        elif launch.device != HOST and launch.facts.intrinsics and reads_float16:
            found.update(dict.fromkeys(launch.origins, "float16"))
    return found


def _precisions(function: Function, rounded: Mapping[Origin, Precision]) -> dict[Buffer, Precision]:
    """Returns the coarsest rounding that each computed tensor has passed through."""
    found: dict[Buffer, Precision] = {}
    of_definition = {each: _own_precision(each) for each in {call.definition for call in function.calls}}
    nested = [node for node in rounded if node.path]
    for call in function.calls:
        nodes = [*call.origins, *(node for node in nested if any(each.encloses(node) for each in call.origins))]
        inside = (rounded[node] for node in nodes if node in rounded)
        before = (found[x] for x in call.reads if x in found)
        found |= dict.fromkeys(call.results, _coarsest([of_definition[call.definition], *inside, *before]))
    return found


def _own_precision(definition: Definition) -> Precision:
    """Returns the coarsest rounding in a definition. Rounding to 8-bit floats or to short integers is quantising."""
    nodes = list(walk(*(each for stage in stages(definition.steps) for each in expressions(stage.body))))
    narrowing = (x for x in nodes if isinstance(x, Cast) and x.dtype.is_integer and x.dtype.bytes <= 2)
    if any(part.op == "rint" for each in narrowing for part in find(each, Apply)):
        return "quantised"
    if any(isinstance(x, Cast) and x.dtype.is_float8 for x in nodes):
        return "quantised"
    return _coarsest(cast(Precision, x.dtype.value) for x in nodes if x.dtype.is_half)


def _coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=get_args(Precision).index, default="float32")
