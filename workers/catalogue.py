"""Asks the installed compiler what it offers. A child process answers, so that the service never loads the compiler."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from pydantic import BaseModel

from compiler.spec import Extensions, OperatorReport
from compiler.spec.catalogue import Extension
from tensorkiln_launcher import python_command, pythonpath
from workers import sandbox
from workers.errors import Unavailable
from workers.isolation import child_environment
from workers.needs import Offer

_SECONDS = 300
_ONE_AT_A_TIME = {"operators": threading.Lock(), "offer": threading.Lock()}

Report = TypeVar("Report", bound=Extension)


class Operators(BaseModel):
    ops: list[OperatorReport]


def operators(pass_env: tuple[str, ...]) -> Operators:
    return Operators.model_validate_json(_ask("operators", pass_env))


def own_offer(pass_env: tuple[str, ...]) -> Offer:
    return Offer.model_validate_json(_ask("offer", pass_env))


def pooled(offers: Sequence[Offer]) -> Extensions:
    """Merges the workers' offers into one list. For each name, it takes the entries of a worker that can use it."""

    def best(lists: Sequence[list[Report]]) -> list[Report]:
        names = dict.fromkeys(report.name for reports in lists for report in reports)
        candidates = [[[it for it in reports if it.name == name] for reports in lists] for name in names]
        return [
            it for each in candidates for it in max(each, key=lambda own: (any(it.available for it in own), len(own)))
        ]

    return Extensions(
        backends=best([offer.extensions.backends for offer in offers]),
        devices=best([offer.extensions.devices for offer in offers]),
        intrinsics=best([offer.extensions.intrinsics for offer in offers]),
    )


def _installed_at() -> tuple[int, ...]:
    """Returns the modification times of the installed packages.

    They are part of the cache's key, so that the answers change when a package is installed or removed.
    """
    times = []
    for folder in dict.fromkeys([*sys.path, *pythonpath()]):
        with suppress(OSError), os.scandir(folder) as entries:
            times += [entry.stat().st_mtime_ns for entry in entries if entry.name.endswith(".dist-info")]
    return tuple(times)


def _ask(question: str, pass_env: tuple[str, ...]) -> bytes:
    with _ONE_AT_A_TIME[question]:
        try:
            return _run(question, pass_env, _installed_at())
        except subprocess.SubprocessError as error:
            raise Unavailable("The compiler cannot say what it offers. The service's log has the cause.") from error


@lru_cache(maxsize=2)
def _run(question: str, pass_env: tuple[str, ...], installed_at: tuple[int, ...]) -> bytes:
    """Returns the child's answer, which is one marked line, since a plug-in may print other lines."""
    command = python_command("-m", __name__, question)
    output = subprocess.check_output(command, timeout=_SECONDS, env=child_environment(pass_env))
    return output.partition(b"\nanswer: ")[2].partition(b"\n")[0]


def _answer(question: str) -> BaseModel:
    from compiler import ops
    from compiler.backends.catalogue import catalogue
    from compiler.verify.running.hardware import attached_devices, this_machine
    from workers.build import build_digest

    if question == "operators":
        return Operators(ops=ops.catalogue())
    hardware, extensions = this_machine(attached_devices()), catalogue()
    build = build_digest(extensions, hardware)
    return Offer(build=build, extensions=extensions, hardware=hardware, sandbox_shortfall=sandbox.shortfall())


if __name__ == "__main__":
    print(f"\nanswer: {_answer(sys.argv[1]).model_dump_json()}")
