"""Computes the original model's answers, with onnxruntime and its optimisations off.

onnx's ReferenceEvaluator is slower and more often wrong, so it is asked only if onnxruntime cannot load the model.
Some models and inputs crash onnxruntime, so each oracle works in a fork, and a crash is a refusal.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from compiler.frontend.ports.labels import ML_DOMAIN
from compiler.ir.dtypes import Array
from compiler.ir.types import Labels
from compiler.verify.oracle.labels import as_tensor
from compiler.verify.oracle.narrow_types import run_method
from compiler.verify.running.forked import Crashed, forked
from compiler.verify.spool import Spool

Tensors = Mapping[str, Array]
Session = Callable[[list[str], dict[str, Array]], Any]
_Wanted = Mapping[str, Labels | None]  # This has the name of each tensor to compute, with its labels.

_OLD_IR_VERSION = 10  # Later versions only add element types and annotations, which show for themselves.
_DEFAULT_DOMAIN = ("", "ai.onnx")
_IGNORED_BY_REFERENCE = {
    "RNN": ("clip", "sequence_lens"),
    "GRU": ("activations", "clip", "sequence_lens"),
    "LSTM": ("activations", "clip", "input_forget", "sequence_lens"),
}


class NoOracle(Exception):
    """Nothing here can load the model. The message gives each oracle's reason."""


class Refused(Exception):
    """A node does not take its operands."""


class Unrunnable(Refused):
    """A node cannot be run alone, whatever its operands."""


@dataclass(frozen=True)
class Refusal:
    reason: str


Answers = list[Tensors | Refusal] | Spool[Tensors | Refusal]


@dataclass(frozen=True)
class OracleRun:
    """One oracle's answer to each set of feeds. If the oracle is not onnxruntime, `note` says why."""

    oracle: str
    version: str
    answers: Answers
    note: str | None = None

    @property
    def is_authoritative(self) -> bool:
        """Whether a refusal shows that the feeds are wrong, rather than that the oracle falls short."""
        return self.oracle == "onnxruntime"


def consult(
    model: Path,
    feeds: Sequence[Tensors],
    names: Sequence[str],
    into: Answers | None = None,
    by_nodes: Callable[[], Session] | None = None,
    labels: Mapping[str, Labels | None] = {},
) -> OracleRun:
    """Computes the main graph's tensors `names`, outputs or not, for each of `feeds`, and appends them to `into`.

    `by_nodes` opens a session that runs onnxruntime a node at a time, to be used in place of the usual session.
    An output that has `labels` is given as a tensor of numbers."""
    names, answers = list(dict.fromkeys(names)), [] if into is None else into
    problem = model.absolute(), feeds, names
    oracles = {"onnxruntime": (onnxruntime.__version__, by_nodes or partial(open_onnxruntime, *problem))}
    if not by_nodes:
        oracles["onnx.reference"] = onnx.__version__, partial(_open_reference, *problem)
    reasons: list[str] = []
    for oracle, (version, start) in oracles.items():
        try:
            _gather(start, feeds, {name: labels.get(name) for name in names}, answers)
        except NoOracle as error:
            reasons.append(f"{oracle} cannot load the model: {error}")
            continue
        return OracleRun(oracle, version, answers, " ".join(reasons) or None)
    raise NoOracle(" ".join(reasons))


def _gather(start: Callable[[], Session], feeds: Sequence[Tensors], names: _Wanted, answers: Answers) -> None:
    """Appends an answer for each of `feeds`, computed in a fork. After a crash, a new fork takes the rest."""

    def answer_remaining() -> Iterator[Tensors | Refusal | None]:
        with raising(NoOracle):
            session = start()
        yield None  # This tells the parent that the model has loaded.
        yield from (ask(session, tensors, names) for tensors in feeds[len(answers) :])

    while len(answers) < len(feeds):
        is_open = False
        try:
            for answer in forked(answer_remaining):
                is_open = True
                if answer is not None:
                    answers.append(answer)
        except Crashed as crash:
            if not is_open:
                raise NoOracle(str(crash)) from None
            answers.append(Refusal(str(crash)))


def ask(session: Session, feeds: Tensors, names: _Wanted) -> Tensors | Refusal:
    try:
        with raising(Refused), np.errstate(all="ignore"):
            values = zip(names, session(list(names), dict(feeds)), strict=True)
            return {name: as_tensor(value, names[name]) for name, value in values}
    except Refused as refusal:
        return Refusal(str(refusal))


@contextmanager
def raising(kind: type[Exception]) -> Iterator[None]:
    """Turns any error but `MemoryError` into `kind`, with a short message. The oracles' errors have no base class."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise kind((" ".join(str(error).split()) or type(error).__name__)[:600].rstrip(".") + ".") from None


def open_node(proto: onnx.ModelProto, folder: Path, *, is_heavy: bool) -> Session:
    """Opens a model of one node. Only a heavy node gets a thread pool, since hundreds of these sessions may be open."""
    for relabel in (False, True):
        with suppress(Refused), raising(Refused):
            if relabel:
                _relabel(proto)
            return _session(proto.SerializeToString(), folder, threads=0 if is_heavy else 1)
    return _reference(proto)


def adapted_model(model: Path, feeds: Sequence[Tensors], names: Sequence[str], *, relabel: bool) -> bytes | str:
    """Returns what onnxruntime must load to take the feeds and give the tensors `names`: a path, or a changed model.

    `relabel` is for a second attempt, in case the model is too new for onnxruntime."""
    proto = onnx.load(model, format="protobuf", load_external_data=False)
    edits = [_adapt(proto.graph, feeds, names), relabel and _relabel(proto)]
    return proto.SerializeToString() if any(edits) else str(model)


def open_onnxruntime(model: Path, feeds: Sequence[Tensors], names: Sequence[str]) -> Session:
    with suppress(Refused), raising(Refused):
        return _session(adapted_model(model, feeds, names, relabel=False), model.parent)
    return _session(adapted_model(model, feeds, names, relabel=True), model.parent)


def _session(source: bytes | str, folder: Path, threads: int = 0) -> Session:
    """Opens a model whose external data is in `folder`. With 0 `threads`, onnxruntime chooses their number."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False  # Reuse trusts the names of dimensions, which the spec may have overridden.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return run_method(onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False))


def _open_reference(model: Path, feeds: Sequence[Tensors], names: Sequence[str]) -> Session:
    proto = onnx.load(model, format="protobuf")
    _adapt(proto.graph, feeds, names)
    return _reference(proto)


def _reference(proto: onnx.ModelProto) -> Session:
    from onnx.reference import ReferenceEvaluator  # It imports hundreds of modules, and is seldom needed.

    opset = next((entry.version for entry in proto.opset_import if entry.domain in _DEFAULT_DOMAIN), 0)
    if fault := next(filter(None, (_reference_fault(node, opset) for node in _nodes(proto))), None):
        raise ValueError(fault)
    return ReferenceEvaluator(proto).run


def _reference_fault(node: onnx.NodeProto, opset: int) -> str | None:
    """Returns what the reference evaluator is known to get wrong in this node. A right library would be blamed."""
    op, attributes = node.op_type, {attribute.name for attribute in node.attribute}
    if op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return "it computes Softmax and its kin wrongly before opset 13"
    if op == "Loop" and not any(node.input[1:2]):
        return "it makes no trip in a Loop without a condition"
    if op == "SequenceInsert" and any(node.input[2:]):
        return "it puts an item for the end of a sequence at its start"
    if node.domain == ML_DOMAIN and (op.endswith("Classifier") or "post_transform" in attributes):
        return "it differs from onnxruntime on two classes and on post_transform"
    given = attributes | ({"sequence_lens"} if any(node.input[4:5]) else set())
    ignored = sorted(given.intersection(_IGNORED_BY_REFERENCE.get(op, ())))
    return f"it ignores {op}'s {ignored[0]}" if ignored else None


def _adapt(graph: onnx.GraphProto, feeds: Sequence[Tensors], names: Sequence[str]) -> bool:
    """Makes the graph take these feeds and give these tensors. Returns whether it had to change."""
    fed = feeds[0]
    defaults = [index for index, tensor in enumerate(graph.initializer) if tensor.name in fed]
    for index in reversed(defaults):
        del graph.initializer[index]

    inputs = [value for value in graph.input if value.name in fed]
    resized = any(not _admits(value, tensors[value.name]) for value in inputs for tensors in feeds)
    if resized:
        del graph.value_info[:]
        for value in (*inputs, *graph.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")

    outputs = {value.name for value in graph.output}
    inner = [name for name in names if name not in outputs]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    return bool(defaults or resized or inner)


def _admits(value: onnx.ValueInfoProto, array: Array) -> bool:
    if not value.type.tensor_type.HasField("shape"):
        return True
    declared = value.type.tensor_type.shape.dim
    return len(declared) == array.ndim and all(
        not dim.HasField("dim_value") or dim.dim_value == size for dim, size in zip(declared, array.shape)
    )


def _relabel(proto: onnx.ModelProto) -> bool:
    """Lowers the IR version and the opset as far as leaves the meaning alone, for an onnxruntime older than onnx."""
    changed: bool = proto.ir_version > _OLD_IR_VERSION
    proto.ir_version = min(proto.ir_version, _OLD_IR_VERSION)
    imports = [*proto.opset_import, *(entry for function in proto.functions for entry in function.opset_import)]
    entries = [entry for entry in imports if entry.domain in _DEFAULT_DOMAIN]
    ops = {node.op_type for node in _nodes(proto) if node.domain in _DEFAULT_DOMAIN}
    if ops and len({entry.version for entry in entries}) == 1:
        needed = max(7, *(onnx.defs.get_schema(op, entries[0].version).since_version for op in ops))
        changed |= needed < entries[0].version
        for entry in entries:
            entry.version = min(entry.version, needed)
    return changed


def _nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yields every node, including those of functions and subgraphs."""
    bodies = [proto.graph.node, *(function.node for function in proto.functions)]
    while bodies:
        for node in bodies.pop():
            yield node
            bodies.extend(graph.node for attribute in node.attribute for graph in (attribute.g, *attribute.graphs))
