"""What the original model computes, by onnxruntime with its optimisations off.

onnx's ReferenceEvaluator is slower and more often wrong, so it is asked only if onnxruntime cannot load the model.
Some models and inputs crash onnxruntime, so each oracle works in a fork, and a crash is a refusal.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from compiler.ir.dtypes import Array
from compiler.verify.forked import Crashed, forked
from compiler.verify.spool import Spool

Tensors = Mapping[str, Array]
Session = Callable[[list[str], dict[str, Array]], Any]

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
class Testimony:
    """One oracle's answer to each set of feeds. `note` says why it is not onnxruntime's."""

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
) -> Testimony:
    """The tensors `names` of the main graph, outputs or not, for each of `feeds`. The oracle is closed on return.

    `by_nodes` opens a session that drives onnxruntime a node at a time, to be asked in place of the usual one."""
    names, answers = list(dict.fromkeys(names)), [] if into is None else into
    problem = model.absolute(), feeds, names
    oracles = {"onnxruntime": (onnxruntime.__version__, by_nodes or partial(_open_onnxruntime, *problem))}
    if not by_nodes:
        oracles["onnx.reference"] = onnx.__version__, partial(_open_reference, *problem)
    reasons: list[str] = []
    for oracle, (version, start) in oracles.items():
        try:
            _gather(start, feeds, names, answers)
        except NoOracle as error:
            reasons.append(f"{oracle} cannot load the model: {error}")
            continue
        return Testimony(oracle, version, answers, " ".join(reasons) or None)
    raise NoOracle(" ".join(reasons))


def _gather(start: Callable[[], Session], feeds: Sequence[Tensors], names: list[str], answers: Answers) -> None:
    """After a crash, a new fork takes the feeds that are left."""

    def testify() -> Iterator[Tensors | Refusal | None]:
        try:
            session = start()
        except MemoryError:
            raise
        except Exception as error:  # Neither oracle has a base class for its errors.
            raise NoOracle(summary(error)) from None
        yield None
        yield from (_ask(session, tensors, names) for tensors in feeds[len(answers) :])

    while len(answers) < len(feeds):
        is_open = False
        try:
            for answer in forked(testify):
                is_open = True
                if answer is not None:
                    answers.append(answer)
        except Crashed as crash:
            if not is_open:
                raise NoOracle(str(crash)) from None
            answers.append(Refusal(str(crash)))


def _ask(session: Session, feeds: Tensors, names: list[str]) -> Tensors | Refusal:
    try:
        with np.errstate(all="ignore"):
            return {name: np.asarray(value) for name, value in zip(names, session(names, dict(feeds)), strict=True)}
    except MemoryError:
        raise
    except Exception as error:
        return Refusal(summary(error))


def summary(error: Exception) -> str:
    return (" ".join(str(error).split()) or type(error).__name__)[:600].rstrip(".") + "."


def open_node(proto: onnx.ModelProto, folder: Path, *, is_heavy: bool) -> Session:
    """For a model of one node. Only a heavy one gets threads of its own, since a model has hundreds of these."""
    options = _options(folder)
    options.intra_op_num_threads = 0 if is_heavy else 1

    def start(relabel: bool) -> Session:
        if relabel:
            _relabel(proto)
        return _session(proto.SerializeToString(), options)

    try:
        return _relabelled_if_need_be(start)
    except MemoryError:
        raise
    except Exception:
        return _reference(proto)


def _open_onnxruntime(model: Path, feeds: Sequence[Tensors], names: Sequence[str]) -> Session:
    def start(relabel: bool) -> Session:
        proto = onnx.load(model, format="protobuf", load_external_data=False)
        edits = [_adapt(proto.graph, feeds, names), relabel and _relabel(proto)]
        source = proto.SerializeToString() if any(edits) else str(model)
        del proto
        return _session(source, _options(model.parent))

    return _relabelled_if_need_be(start)


def _relabelled_if_need_be(start: Callable[[bool], Session]) -> Session:
    try:
        return start(False)
    except MemoryError:
        raise
    except Exception:
        return start(True)


def _session(source: bytes | str, options: onnxruntime.SessionOptions) -> Session:
    run: Session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False).run
    return run


def _options(folder: Path) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False  # Reuse trusts the names of dimensions, which the spec may have overridden.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return options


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
    """What it is known to get wrong in this node, which a right library would be blamed for."""
    op, attributes = node.op_type, {attribute.name for attribute in node.attribute}
    if op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return "it computes Softmax and its kin wrongly before opset 13"
    if op == "Loop" and not any(node.input[1:2]):
        return "it makes no trip in a Loop without a condition"
    if op == "SequenceInsert" and any(node.input[2:]):
        return "it puts an item for the end of a sequence at its start"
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
    """Every node, those of functions and subgraphs included."""
    bodies = [proto.graph.node, *(function.node for function in proto.functions)]
    while bodies:
        for node in bodies.pop():
            yield node
            bodies.extend(graph.node for attribute in node.attribute for graph in (attribute.g, *attribute.graphs))
