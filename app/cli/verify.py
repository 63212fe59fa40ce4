"""`kiln verify`."""

import re
import signal
import subprocess
from pathlib import Path
from typing import Annotated, Any

import typer

from app.cli.bundles import Threads, checked_manifest
from app.cli.folders import Folder
from app.cli.output import AsJson, print_json, print_table, reporting_errors
from app.cli.secrets import shed_secrets
from app.cli.selftest import RECORDING, check_selftest
from compiler.errors import VerificationFailed
from workers.errors import InvalidRequest

_LATENCY = re.compile(r"^  latency .*\n", re.MULTILINE)


def verify(
    context: typer.Context,
    folder: Folder,
    digests_only: Annotated[bool, typer.Option("--digests-only", help="Run none of the bundle's code.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check a bundle's files against its manifest, and run its self-test."""
    if not digests_only:
        shed_secrets(context)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The self-test, and Wine, then end with this command.
    with reporting_errors(as_json):
        manifest = checked_manifest(folder)
        check_selftest(folder, manifest)
        selftest = None if digests_only else _run_selftest(folder, threads)
    if as_json:
        print_json({"files": list(manifest.files), "selftest": selftest})
        return
    rows = [("digests", f"{len(manifest.files)} files match the manifest")]
    if manifest.selftest not in manifest.files:
        rows.append(("", f"{manifest.selftest} is that of an earlier release, which kept no digest of {RECORDING}"))
    if selftest:
        where = f"under {selftest['emulator']}" if selftest["emulator"] else "on this machine"
        rows += [("selftest", f"ran {where}"), *(("", line) for line in selftest["output"].splitlines())]
    print_table(rows)


def _run_selftest(folder: Path, threads: int | None) -> dict[str, Any]:
    from compiler.verify.running.emulation import CannotRun, selftest_command

    try:
        command = selftest_command(folder)
        words = [*command.words, *(("--threads", str(threads)) if threads else ())]
        with command.environment(folder) as variables:
            done = subprocess.run(words, env=variables, capture_output=True, encoding="utf-8", errors="replace")
    except CannotRun as error:
        raise _cannot_run_here(
            f"{error} Run `selftest` where the bundle is deployed, or pass --digests-only."
        ) from None
    except OSError as error:
        raise _cannot_run_here(
            f"{error.strerror}. If a copy has lost its mode, run `chmod +x` on the selftest."
        ) from None

    # Times under an emulator say nothing of the real speed.
    output = _LATENCY.sub("", done.stdout) if command.emulator else done.stdout
    verdict, stderr = output.strip().rpartition("\n")[2], done.stderr.strip().removeprefix("selftest: ")
    if done.returncode == 0 and verdict.startswith(("passed", "ran, but")):
        return {
            "status": "passed" if verdict.startswith("passed") else "not_compared",
            "how": "emulated" if command.emulator else "native",
            "emulator": command.emulator,
            "output": output,
        }
    if done.returncode > 0 and not output and RECORDING not in stderr:  # The self-test did not reach its first case.
        raise _cannot_run_here(stderr or f"It ended with status {done.returncode}.")
    crash = signal.strsignal(-done.returncode) if done.returncode < 0 else ""
    raise VerificationFailed(
        "\n".join(filter(None, ["The bundle fails its self-test.", output.strip(), stderr, crash]))
    )


def _cannot_run_here(why: str) -> InvalidRequest:
    return InvalidRequest(f"The bundle's digests match, but its self-test cannot run here. {why}")
