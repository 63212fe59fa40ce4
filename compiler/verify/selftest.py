"""Writes the recording that `selftest` runs. `runtime/selftest.c` is the program, and describes the format."""

import struct
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.bundle.manifest import describe_file
from compiler.bundle.weights import dense_chunks
from compiler.ir.dtypes import Array, DType
from compiler.ir.types import Signature
from compiler.spec import Spec
from compiler.verify.cases.case import Case
from compiler.verify.compare import Expected

FORMAT = 2
BUDGET_BYTES = 16 << 20


@dataclass(frozen=True)
class Trial:
    """A case with its right answers. An output that has no answer is computed, but not compared."""

    case: Case
    expected: Mapping[str, Expected]

    @property
    def bytes(self) -> int:
        return self.case.bytes + sum(each.values.nbytes for each in self.expected.values())


class Recording:
    """The self-test's trials. A failure and the first trial are always kept, and others while they fit the budget."""

    def __init__(self, signature: Signature, spec: Spec) -> None:
        self._signature, self._spec = signature, spec
        self._trials: dict[str, Trial] = {}

    def has_room_for(self, case: Case, answers: Mapping[str, Array]) -> bool:
        taken = sum(each.bytes for each in self._trials.values()) + case.bytes + sum(x.nbytes for x in answers.values())
        return not self._trials or case.name in self._trials or taken <= BUDGET_BYTES

    def add(self, trial: Trial, *, is_failure: bool = False) -> None:
        """Adds a trial. Each level of a library adds the same cases, so the widest slack is kept, which all pass."""
        name = trial.case.name
        if is_failure:
            self._trials = {name: trial} | {other: each for other, each in self._trials.items() if other != name}
        elif old := self._trials.get(name):
            both = {y: (each, old.expected[y]) for y, each in trial.expected.items() if y in old.expected}
            widest = {y: max(pair, key=lambda x: float(x.slack)) for y, pair in both.items()}
            self._trials[name] = Trial(trial.case, widest)
        elif self.has_room_for(trial.case, {y: each.values for y, each in trial.expected.items()}):
            self._trials[name] = trial

    def write(self, out: Path) -> dict[str, Any]:
        """Writes selftest.bin, and returns its size and digest. The manifest cannot list it, since answers may vary."""
        signature = self._signature
        with (out / "selftest.bin").open("wb") as file:
            file.write(recorded_head(self._spec.name, signature.inputs, signature.outputs))
            file.write(_numbers(len(self._trials)))
            for trial in self._trials.values():
                file.writelines(_trial(trial, signature))
        return {"selftest.bin": describe_file(out / "selftest.bin")}


def recorded_head(name: str, inputs: Sized, outputs: Sized) -> bytes:
    return b"KILNTEST" + _numbers(FORMAT) + _text(name) + _numbers(len(inputs), len(outputs))


def _trial(trial: Trial, signature: Signature) -> Iterator[bytes]:
    parts = [*trial.case.name.split(", "), *(f"{name} = {size}" for name, size in trial.case.dims.items())]
    yield _text(", ".join(dict.fromkeys(parts)))  # A case's name may have one of its sizes already.
    for port in signature.inputs:
        yield from recorded_tensor(trial.case.feeds[port.name])
    for port in signature.outputs:
        yield _text(port.name) + _numbers(port.name in trial.expected)
        if expected := trial.expected.get(port.name):
            yield struct.pack("<dd", expected.rtol, expected.slack)
            yield from recorded_tensor(expected.values)


def recorded_tensor(array: Array) -> Iterator[bytes]:
    yield _numbers(DType(array.dtype.name).code, array.ndim, *array.shape, array.nbytes)
    yield from dense_chunks(array)
    yield bytes(-array.nbytes % 8)


def _text(text: str) -> bytes:
    """Names come from the model and end up on a terminal, so control characters are spelt out."""
    data = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text).encode() + b"\0"
    return _numbers(len(data)) + data + bytes(-len(data) % 8)


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)
