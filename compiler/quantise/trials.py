"""Runs the float model and its quantised forms in onnxruntime, as verification's oracle does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import onnx
from onnx import helper

from compiler.errors import GateFailed, InvalidSamples
from compiler.frontend.ports.decoder import make_generator
from compiler.ir.graph import Module
from compiler.quantise.cases import SEEDED
from compiler.quantise.model_files import ModelFolder, all_graphs, copy_of
from compiler.quantise.similarity import Similarity
from compiler.spec import Spec
from compiler.verify.cases.case import Case
from compiler.verify.oracle.answers import Refusal, Refused, Tensors, ask, open_onnxruntime, raising
from compiler.verify.spool import Spool

Run = Callable[[Tensors], Tensors | Refusal]

# With these attributes a random operator always gives the middle of its range, so that two runs can be compared.
_FROZEN: dict[str, Callable[[dict[str, float]], dict[str, float]]] = {
    "RandomNormal": lambda given: {"scale": 1e-30},  # onnxruntime aborts on a scale of 0.
    "RandomUniform": lambda given: dict.fromkeys(("low", "high"), (given.get("low", 0) + given.get("high", 1)) / 2),
}


def compared_outputs(module: Module, spec: Spec) -> list[str]:
    """A decoder's cache is left out, since what its errors do shows in the logits of a prompt."""
    ports = module.signature.visible[1] if spec.generate else module.signature.outputs
    return list(dict.fromkeys(port.name for port in ports))


def unmeasurable(spec: Spec, why: str) -> GateFailed:
    detail = f"require.min_similarity is {spec.min_similarity}, but the similarity cannot be measured. {why}"
    return GateFailed(detail, gate="min_similarity", required=spec.min_similarity, found=None)


def required_answer(answer: Tensors | Refusal, case: Case, spec: Spec) -> Tensors:
    """Returns the float model's answer, without which nothing can be measured."""
    if not isinstance(answer, Refusal):
        return answer
    if case.name.startswith(SEEDED):
        raise unmeasurable(spec, f"The model refuses seeded inputs. Supply samples. {answer.reason}")
    raise InvalidSamples(f"The original model cannot run on {case.name}. Correct or remove it. {answer.reason}")


class Trials:
    """Opens models that take the inputs of `module`. `cases` are all that they will be given."""

    def __init__(self, folder: ModelFolder, module: Module, spec: Spec, cases: Sequence[Case]) -> None:
        self._folder, self._module, self._spec, self._cases = folder, module, spec, cases
        self.outputs = compared_outputs(module, spec)

    def open(self, model: onnx.ModelProto, names: Sequence[str] = (), switches: Iterable[str] = ()) -> Run:
        """Returns a function that computes the tensors `names`, or else the outputs. `switches` are further inputs."""
        fixed, names = self._module.fixed_inputs, names or self.outputs
        labels = {port.name: port.labels for port in self._module.signature.outputs}
        path = self._saved(model, switches)
        try:
            with raising(Refused):
                session = open_onnxruntime(path, [{**fixed, **x.feeds} for x in self._cases], names)
        except Refused as refusal:
            raise unmeasurable(self._spec, f"onnxruntime cannot load the model. {refusal}") from None
        return lambda feeds: ask(session, {**fixed, **feeds}, {name: labels.get(name) for name in names})

    def float_results(self, cases: Sequence[Case], names: Sequence[str] = ()) -> Iterator[Tensors]:
        run = self.open(self._folder.model, names)
        return (required_answer(run(case.feeds), case, self._spec) for case in cases)

    def examination(self, cases: Sequence[Case]) -> "Examination":
        return Examination(cases, Spool(self._folder.folder, self.float_results(cases)), self.outputs)

    def _saved(self, model: onnx.ModelProto, switches: Iterable[str]) -> Path:
        model = copy_of(model)
        if self._spec.generate:
            make_generator(model, self._spec)
        model.graph.input.extend(helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, []) for name in switches)
        for node in (node for _, graph in all_graphs(model.graph) for node in graph.node):
            if freeze := _FROZEN.get(node.op_type.removesuffix("Like")):
                frozen = freeze({each.name: each.f for each in node.attribute})
                kept = [each for each in node.attribute if each.name not in frozen]
                del node.attribute[:]
                node.attribute.extend([*kept, *(helper.make_attribute(*each) for each in frozen.items())])
        return self._folder.saved(model)


class Examination:
    """Some cases, with the float model's answers."""

    def __init__(self, cases: Sequence[Case], answers: Spool[Tensors], outputs: Sequence[str]) -> None:
        self.cases, self.answers, self.outputs = cases, answers, outputs

    def similarity(self, run: Run, positions: Sequence[int] | None = None) -> Similarity:
        """Runs the cases at these positions, or else all."""
        chosen = range(len(self.cases)) if positions is None else positions
        results = (run(self.cases[n].feeds) for n in chosen)
        return Similarity.of(results, (self.answers[n] for n in chosen), self.outputs)
