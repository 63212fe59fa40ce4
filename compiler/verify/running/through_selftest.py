"""Runs a library that this process cannot load, through `selftest --serve`, under an emulator if it needs one."""

import struct
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from compiler.bundle.systems import system_of
from compiler.bundle.toolchain import selftest_program
from compiler.errors import LibraryStatus
from compiler.ir.dtypes import DTYPE_OF_CODE, Array
from compiler.target import Target
from compiler.verify.running.emulation import CannotRun, Command, glibc_root, unemulated
from compiler.verify.running.hosting import child, last_words
from compiler.verify.selftest import recorded_head, recorded_tensor

_CALLERS_FAULTS = LibraryStatus.BAD_ARGUMENT, LibraryStatus.BAD_TENSOR, LibraryStatus.BAD_DATA


class ModelServed:
    """A proxy with the methods of `Model` that verification calls. It raises what they would raise."""

    def __init__(self, process: subprocess.Popen[bytes], printed: IO[bytes], manifest: Mapping[str, Any]) -> None:
        self._process, self._printed = process, printed
        self._inputs, self._outputs = (
            [port["name"] for port in (*manifest[f"{side}s"], *(pair[side] for pair in manifest.get("state", ())))]
            for side in ("input", "output")
        )
        self._name = manifest["name"]

    def start(self, emulator: str | None) -> None:
        try:
            status, message = self._ask([recorded_head(self._name, self._inputs, self._outputs)])
        except RuntimeError as error:
            where = f" under {emulator}" if emulator else ""
            raise CannotRun(f"The library does not start{where}. {error}") from None
        if status == LibraryStatus.BAD_CPU and emulator:
            raise unemulated(emulator, message)
        if status:
            is_the_machines = status in (LibraryStatus.BAD_CPU, LibraryStatus.NO_RESOURCES)
            raise (CannotRun if is_the_machines else RuntimeError)(message)

    def get_devices(self) -> dict[str, str]:
        return {}

    def get_device_types(self) -> dict[str, str]:
        return {}

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Array]:
        tensors = (part for name in self._inputs for part in recorded_tensor(np.asarray(feeds[name])))
        status, message = self._ask([b"R", *tensors])
        if status:
            raise (ValueError if status in _CALLERS_FAULTS else RuntimeError)(message)
        results = [self._tensor() for _ in self._outputs]
        by_name = dict(zip(self._outputs, results))
        return [by_name[name] for name in output_names] if output_names else results

    def _ask(self, request: Iterable[bytes]) -> tuple[int, str]:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.writelines(request)
            self._process.stdin.flush()
        (status,) = self._numbers(1)
        return status, self._data()[:-1].decode(errors="replace") if status else ""

    def _tensor(self) -> Array:
        code, rank = self._numbers(2)
        shape = self._numbers(rank)
        return np.frombuffer(self._data(), DTYPE_OF_CODE[code].numpy).reshape(shape)

    def _data(self) -> bytes:
        (length,) = self._numbers(1)
        data = self._read(length)
        self._read(-length % 8)
        return data

    def _numbers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}Q", self._read(8 * count))

    def _read(self, length: int) -> bytes:
        assert self._process.stdout
        if len(data := self._process.stdout.read(length)) < length:
            raise RuntimeError(last_words(self._process, self._printed))
        return data


@contextmanager
def load_served(
    bundle: Path, manifest: Mapping[str, Any], target: Target, runner: Command, level: str | None, threads: int | None
) -> Iterator[ModelServed]:
    """Starts the server, or raises `CannotRun`. Without the target's glibc, a static self-test with musl is used."""
    folder = runner.path_of(bundle)
    if target.system == "windows":
        program = f"{folder}/{system_of(target).selftest}"
    else:
        program = str(selftest_program(target, is_static=not glibc_root(target)))
    flags = [*(("--level", level) if level else ()), *(("--threads", str(threads)) if threads else ())]
    words = [*runner.words, program, "--serve", folder, *flags]
    with runner.environment(bundle) as variables, child(words, variables) as (process, printed):
        model = ModelServed(process, printed, manifest)
        model.start(runner.emulator)
        yield model
