"""A loaded bundle, which answers inference requests."""

import runpy
from collections.abc import Collection, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from app.host.limits import Limits, Refusal, TooLarge
from app.host.messages import Answer, Output, Parameters, read_request, write_response
from app.host.sequences import Sequences
from app.host.tensors import Array, Port
from compiler.quotas import usable_memory

VERSION = "1"
"""A server has one bundle, and that is this version of its model."""

_NO_RESOURCES = 6  # The C API's status for a run that is refused the memory it needs.


class _Pair(BaseModel):
    input: Port
    output: Port


class Manifest(BaseModel):
    name: str
    requires: dict[str, Any]
    inputs: list[Port]
    outputs: list[Port]
    state: list[_Pair] = []
    memory: dict[str, Any]
    run_limit_bytes: int | None = None


class Endpoint:
    """Loads the bundle in `folder`, and raises `OSError` or `RuntimeError` as its `Model` does."""

    def __init__(self, name: str, folder: Path, manifest: Manifest, limits: Limits) -> None:
        self.name = name
        self._limits = limits
        self._inputs, self._outputs = _by_name(manifest.inputs), _by_name(manifest.outputs)
        self._state_inputs = _by_name([pair.input for pair in manifest.state])
        self._state_outputs = _by_name([pair.output for pair in manifest.state])
        load = runpy.run_path(str(folder.resolve() / "model.py"))["Model"]
        self._model = load(threads=limits.threads, **_limits_of_a_run(manifest, limits))
        self._sequences = Sequences(self._model.session, limits) if manifest.state else None

    def metadata(self) -> dict[str, Any]:
        inputs, outputs = ([port.describe() for port in side.values()] for side in (self._inputs, self._outputs))
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "tensorkiln",
            "inputs": inputs,
            "outputs": outputs,
        }

    def infer(self, headers: Mapping[str, str], body: bytes) -> Answer:
        """Answers a request, or raises `Refusal`. Calls may overlap."""
        request = read_request(headers, body, self._limits.request_bytes)
        given = [each.name for each in request.inputs]
        gives_state = not self._state_inputs.keys().isdisjoint(given)
        inputs = self._inputs | self._state_inputs if gives_state else self._inputs
        outputs = self._outputs | self._state_outputs if gives_state else self._outputs
        wanted = request.outputs or [Output(name=name) for name in outputs]
        names = [each.name for each in wanted]
        _check_names("input", given, inputs)
        _check_names("output", names, outputs)

        feeds = {each.name: inputs[each.name].read(each) for each in request.inputs}
        found = self._run(names, feeds, request.parameters, gives_state)
        results = [outputs[it.name].write(output, request.wants_binary(it)) for it, output in zip(wanted, found)]
        id = {} if request.id is None else {"id": request.id}
        return write_response({"model_name": self.name, "model_version": VERSION, **id}, results)

    def _run(self, names: list[str], feeds: dict[str, Array], asked: Parameters, gives_state: bool) -> list[Any]:
        if self._sequences is None:
            return _run_in(self._model, names, feeds)
        if bool(asked.sequence_id) == gives_state:
            raise Refusal(
                "The model has state. Send either the parameter `sequence_id`, with `sequence_start` in a sequence's "
                f"first request, or else the state itself, in inputs such as {next(iter(self._state_inputs))!r}."
            )
        if gives_state:
            return _run_in(self._model, names, feeds)
        with self._sequences.session(asked) as session:
            return _run_in(session, names, feeds)


def _by_name(ports: Sequence[Port]) -> dict[str, Port]:
    return {port.name: port for port in ports}


def _limits_of_a_run(manifest: Manifest, limits: Limits) -> dict[str, int]:
    """Returns the options of `Model` that bound a run. If every size has a maximum, the compile has bounded it.

    Each context keeps the memory of its largest run, so by default they share half of the machine's evenly.
    """
    if not manifest.memory.get("follows_the_run"):
        return {}
    share = usable_memory() // 2 // (limits.concurrency + (limits.sequences if manifest.state else 0))
    memory = limits.memory_bytes or min(share, manifest.run_limit_bytes or share)
    return {"max_memory_bytes": memory, "max_output_bytes": limits.output_bytes}


def _check_names(side: str, names: Sequence[str], known: Collection[str]) -> None:
    seen = set()
    for name in names:
        if name not in known:
            raise Refusal(f"There is no {side} {name!r}. The {side}s are {list(known)}.")
        if name in seen:
            raise Refusal(f"The {side} {name!r} is listed twice.")
        seen.add(name)


def _run_in(runner: Any, names: list[str], feeds: dict[str, Array]) -> list[Any]:
    """`runner` is the bundle's `Model`, or a `Session` of it."""
    try:
        return list(runner.run(names, feeds))
    except ValueError as error:
        raise Refusal(str(error)) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "status", None) == _NO_RESOURCES:
            raise TooLarge(str(error) or "There is no memory for the run.") from None
        raise Refusal(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from None
