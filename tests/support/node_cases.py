"""ONNX's own node cases, run through the compiler. Cases of one opset are joined in one model, to share a C build.

`python -m tests.support.node_cases [PATTERN]` prints the count, and why each other case does not pass.
"""

import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property
from multiprocessing import get_context

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from compiler.errors import UnboundDims, UnsupportedOps
from compiler.frontend.files import subgraphs
from compiler.frontend.schemas import formal_input, schema_of
from compiler.ir.dtypes import DTYPE_OF_CODE
from compiler.ops import OPERATORS
from compiler.verify.compare import Limits
from tests.support import object_cache, running
from tests.support.garbage import collect_less

BATCH = 120
DRAWS = 400

# ONNX's own rtol. The absolute part is a share of the largest value; in float16, it allows that value's last bit.
LIMITS = Limits(rtol=1e-3, atol=1e-6)
FLOAT16_LIMITS = Limits(rtol=1e-3, atol=1e-3)


@dataclass(frozen=True)
class Outcome:
    """`kind` is passed, refused, wrong or crashed. `nodes` are the report's, for a case that ran."""

    kind: str
    detail: str = ""
    nodes: tuple = ()


@dataclass(frozen=True, eq=False)
class Case:
    """Every name in `model` begins with the case's own, so that cases can be joined."""

    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: dict

    @property
    def opset(self):
        return self.model.opset_import[0].version

    @property
    def ops(self):
        return {node.op_type for node in _nodes(self.model.graph)}

    @cached_property
    def constants(self):
        """The inputs that decide shapes. All others stay data, so that the generated code does the work."""
        deciding = set()
        for node in reversed(list(_nodes(self.model.graph))):
            deciding.update(_shaping_inputs(node, self.opset))
            if node.op_type not in ("Shape", "Size") and deciding.intersection(node.output):
                deciding.update(node.input[:1] if node.op_type == "CastLike" else node.input)
                deciding.update(value.name for _, inner in subgraphs(node) for value in inner.output)
        return {name: data.tolist() for name, data in self.feeds.items() if name in deciding}

    @cached_property
    def chances(self):
        """For a random case: the value other than 0 that each output can have, and how likely that is."""
        ops, given = {node.op_type for node in self.model.graph.node}, list(self.feeds.values())
        if "Bernoulli" in ops:
            return [(1, given[0])]
        if ops == {"RandomUniformLike", "Greater", "Cast"}:
            return [(1, 1 - given[0])]
        if "Dropout" in ops and len(given) == 3 and given[2]:
            return [(given[0] / (1 - given[1]), 1 - given[1]), (1, 1 - given[1])]
        return None


@cache
def plain_cases():
    """Those that use only the default domain, and whose inputs and outputs are tensors of the compiler's types."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    return [_case(each) for each in cases if _is_plain(each.model.graph)]


def outcomes(cases):
    """Each case's outcome, by name."""
    with ProcessPoolExecutor(2, get_context("spawn"), _prepare_process) as pool:
        return {name: outcome for found in pool.map(_outcomes, _batches(cases)) for name, outcome in found.items()}


def _prepare_process():
    object_cache.install()
    collect_less()


def outcomes_here(cases, **spec):
    """The same in this process, where the fixtures of a device hold."""
    return {name: outcome for batch in _batches(cases) for name, outcome in _outcomes(batch, **spec).items()}


def _batches(cases):
    """Random cases keep to themselves, since their batch runs many times."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.opset, bool(case.chances)].append(case)
    return [group[start : start + BATCH] for group in groups.values() for start in range(0, len(group), BATCH)]


def _outcomes(batch, **spec):
    """A refusal names its nodes, and so its cases. Any other failure is narrowed down by halving the batch."""
    try:
        return _run(batch, spec) if batch else {}
    except (UnsupportedOps, UnboundDims) as error:
        if len(batch) == 1:
            return {batch[0].name: Outcome("refused", error.detail)}
        named = [[case] for case in batch if f"'{case.name}/" in error.detail]
        parts = [*named, [case for case in batch if [case] not in named]] if named else _halves(batch)
    except Exception:
        if len(batch) == 1:
            return {batch[0].name: Outcome("crashed", traceback.format_exc(limit=-3))}
        parts = _halves(batch)
    return {name: outcome for part in parts for name, outcome in _outcomes(part, **spec).items()}


def _halves(batch):
    return batch[: len(batch) // 2], batch[len(batch) // 2 :]


def _run(batch, spec):
    model = onnx.ModelProto()
    for case in batch:
        model.graph.MergeFrom(case.model.graph)
    model.ir_version = max(case.model.ir_version for case in batch)
    model.opset_import.extend(batch[0].model.opset_import)
    constants = {name: value for case in batch for name, value in case.constants.items()}
    feeds = {name: data for case in batch for name, data in case.feeds.items() if name not in constants}
    names = [output.name for output in model.graph.output]
    nodes = defaultdict(list)
    with running.bundle(model, constants=constants, **spec) as out, running.loaded(out) as library:
        for node in running.placement_in(out).nodes:
            nodes[node.name.partition("/")[0]].append(node)
        count = DRAWS if any(case.chances for case in batch) else 1
        runs = (dict(zip(names, library.run(None, feeds), strict=True)) for _ in range(count))
        random = {name for case in batch if case.chances for name in case.expected}
        first, later = next(runs), [{name: run[name] for name in random} for run in runs]
    return {case.name: replace(_judge(case, first, later), nodes=tuple(nodes[case.name])) for case in batch}


def _judge(case, first, later):
    for position, (name, want) in enumerate(case.expected.items()):
        if case.chances:
            fault = _misdrawn(np.stack([run[name] for run in (first, *later)]), want, *case.chances[position])
        else:
            fault = running.fault_of(first[name], want, FLOAT16_LIMITS if want.dtype == np.float16 else LIMITS)
        if fault:
            return Outcome("wrong", f"{name!r} {fault}")
    return Outcome("passed")


def _misdrawn(draws, like, value, chance):
    """The draws are seeded, and each element's frequency may be five standard deviations off."""
    if (draws.dtype, draws.shape[1:]) != (like.dtype, like.shape):
        return f"is {draws.dtype}{list(draws.shape[1:])}, and should be {like.dtype}{list(like.shape)}"
    hits = draws != 0
    if not np.allclose(draws, hits * value, rtol=LIMITS.rtol, atol=0):
        return "has a value that cannot be drawn"
    deviation = np.sqrt(chance * (1 - chance) / len(draws))
    if np.any(np.abs(hits.mean(axis=0) - chance) > 5 * deviation):
        return f"is drawn with frequency {hits.mean(axis=0)}, and should be with {chance}"
    return None


def _is_plain(graph):
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    return all(code in DTYPE_OF_CODE for code in types) and all(node.domain in ("", "ai.onnx") for node in graph.node)


def _case(original):
    def by_name(values, arrays):
        plain = (onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in arrays)
        return {value.name: array for value, array in zip(values, plain, strict=True)}

    model = onnx.compose.add_prefix(original.model, f"{original.name}/")
    for position, node in enumerate(_nodes(model.graph)):
        node.name = f"{original.name}/{position}"
    ((inputs, outputs),) = original.data_sets
    return Case(original.name, model, by_name(model.graph.input, inputs), by_name(model.graph.output, outputs))


def _nodes(graph):
    for node in graph.node:
        for _, inner in subgraphs(node):
            yield from _nodes(inner)
        yield node


def _shaping_inputs(node, opset):
    """A defined operator takes these as options. Elsewhere they are a loop's trip count, a size or a shape."""
    options = OPERATORS[node.op_type].options if node.op_type in OPERATORS else ("M", "size", "shape")
    schema = schema_of(node.op_type, opset)
    return [
        name for position, name in enumerate(node.input) if schema and formal_input(schema, position).name in options
    ]


if __name__ == "__main__":
    results = outcomes([case for case in plain_cases() if re.search("|".join(sys.argv[1:]), case.name)])
    for case_name, result in results.items():
        if result.kind != "passed":
            print(f"{case_name}: {result.kind}: {result.detail}")
    print(dict(Counter(result.kind for result in results.values())))
