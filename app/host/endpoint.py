"""A loaded bundle, which answers inference requests."""

import inspect
import runpy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from app.host.limits import Limits, LostOutputs, Refusal, RunOptions, TooLarge
from app.host.messages import Answer, Output, Parameters, read_request, write_response
from app.host.sequences import Sequences
from app.host.tensors import Port
from compiler.errors import LibraryStatus
from compiler.quotas import usable_memory

VERSION = "1"
"""A server has one bundle, and that is this version of its model."""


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
        as_matrices = {"zipmap": False} if any(port.kind == "maps" for port in manifest.outputs) else {}
        self._model = load(threads=limits.threads, **as_matrices, **_limits_of_a_run(manifest, limits))
        # A bundle of the first release cannot be stopped, but neither can a request make its run long.
        self._can_stop = "run_options" in inspect.signature(load.run).parameters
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

    def infer(self, headers: Mapping[str, str], body: bytes | bytearray, options: RunOptions) -> Answer:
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
        if missing := next((name for name in inputs if name not in given), None):
            raise Refusal(f"Input {missing!r} is missing. The inputs are {list(inputs)}.")

        feeds = {each.name: inputs[each.name].read(each) for each in request.inputs}
        with self._runner(request.parameters, gives_state) as runner, _refusing_failures(self._limits):
            found = runner.run(names, feeds, options) if self._can_stop else runner.run(names, feeds)
        results = [outputs[it.name].write(output, request.wants_binary(it)) for it, output in zip(wanted, found)]
        id = {} if request.id is None else {"id": request.id}
        return write_response({"model_name": self.name, "model_version": VERSION, **id}, results)

    def _runner(self, asked: Parameters, gives_state: bool) -> AbstractContextManager[Any]:
        """Lends the bundle's `Model`, or a `Session` of it."""
        if self._sequences is None:
            return nullcontext(self._model)
        if bool(asked.sequence_id) == gives_state:
            raise Refusal(
                "The model has state. Send either the parameter `sequence_id`, with `sequence_start` in a sequence's "
                f"first request, or else the state itself, in inputs such as {next(iter(self._state_inputs))!r}."
            )
        return nullcontext(self._model) if gives_state else self._sequences.session(asked)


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


@contextmanager
def _refusing_failures(limits: Limits) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refusal(str(error)) from None
    except MemoryError:
        raise LostOutputs("The server has no memory for the run's outputs.") from None
    except RuntimeError as error:
        status = getattr(error, "status", None)
        if status == LibraryStatus.STOPPED:
            # A run is also stopped when its client has gone, but then nobody reads this.
            message = f"The run took over {limits.run_seconds:g} seconds, which is the server's --max-run-seconds."
            raise Refusal(message, HTTPStatus.GATEWAY_TIMEOUT) from None
        if status == LibraryStatus.NO_RESOURCES:
            message = f"{str(error).rstrip('.')}. See the server's --max-memory-bytes and --max-output-bytes."
            raise (LostOutputs if getattr(error, "has_run", False) else TooLarge)(message) from None
        raise Refusal(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from None
