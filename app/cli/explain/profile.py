"""Measured times: those of the compile's benchmark, a profile that a selftest takes now, or one from elsewhere."""

import subprocess
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import BaseModel

from app.cli.bundles import checked_manifest
from app.cli.documents import parse, read_file
from app.cli.measured import case_name
from app.cli.selftest import check_selftest
from app.cli.source import Source
from compiler.errors import VerificationFailed
from compiler.spec.benchmark import KernelTime
from compiler.target import host_arch, host_system
from workers.archive import MANIFEST
from workers.errors import InvalidRequest

_ELSEWHERE = "Run `selftest --profile FILE` where the bundle runs, and give that file to --profile."


class Profile(BaseModel):
    """The kernels' times in an average run. `Model.profile` gives only the first four fields."""

    runs: int
    kernels: list[KernelTime]
    devices: list[str] = []
    device_types: list[str] = []
    case: str | None = None
    threads: int | None = None
    placement_crc32: int | None = None
    statistic: Literal["mean", "median"] = "mean"


class _Requires(BaseModel):
    os: str = "linux"
    arch: str


class _Manifest(BaseModel):
    requires: _Requires


def recorded_profile(source: Source) -> Profile | None:
    """Returns the kernels' times from the compile's benchmark, if that ran the level which the placement describes."""
    if not (benchmark := source.benchmark) or benchmark.level != source.placement.level:
        return None
    return Profile(
        runs=benchmark.profile_runs,
        kernels=benchmark.kernels,
        devices=[device.name for device in benchmark.hardware.devices],
        device_types=[device.type for device in benchmark.hardware.devices],
        case=case_name(benchmark.cases[0]),
        threads=benchmark.threads,
        statistic="median",
    )


def read_profile(path: Path, source: Source) -> Profile:
    """Reads the profile at `path`, and refuses it unless it was taken of the compile in `source`."""
    profile, placement = parse(Profile, read_file(path), f"The profile {str(path)!r}"), source.placement
    timed, built = {timing.name for timing in profile.kernels}, {kernel.name for kernel in placement.kernels}
    if timed and not built:
        raise InvalidRequest(f"The placement in {source.name} is a plan, which has no kernels to time.")
    if timed != built:
        fault = f"only one of them has the kernel {min(timed ^ built)!r}"
    elif strays := {timing.region for timing in profile.kernels} - {region.id for region in placement.regions}:
        fault = f"only the profile has a region {min(strays)}"
    elif profile.placement_crc32 not in (None, zlib.crc32(source.content)):
        fault = "it was taken beside another placement.json"
    else:
        return profile
    other = " If it is of another level, name that level's placement." if placement.level else ""
    raise InvalidRequest(f"The profile {str(path)!r} is not of the compile in {source.name}: {fault}.{other}")


def take_profile(source: Source, threads: int) -> Profile:
    """Runs the bundle's self-test to measure its kernels."""
    selftest, level = _selftest(source), source.placement.level
    with TemporaryDirectory(prefix="kiln-") as temporary:
        path = Path(temporary, "profile.json")
        command = [str(selftest.absolute()), "--threads", str(threads), "--profile", str(path)]
        command += ["--level", level] if level else []
        try:
            done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        except OSError as error:
            raise InvalidRequest(f"{str(selftest)!r} cannot be run: {error.strerror}.") from None
        if done.returncode == 0:
            return read_profile(path, source)
    if "\nFAILED" in done.stdout:
        raise VerificationFailed(f"The bundle fails its selftest, so its times are not shown.\n{done.stdout.strip()}")
    why = done.stderr.strip().removeprefix("selftest: ") or f"Its selftest ended with status {done.returncode}."
    lower = f" That was the level {level}. To time a lower one, name its placement.LEVEL.json." if level else ""
    raise InvalidRequest(f"The bundle {str(selftest.parent)!r} does not run here. {why}{lower}")


def _selftest(source: Source) -> Path:
    """Returns the path of the bundle's self-test, after checking that it can be trusted and run here."""
    if source.folder is None:
        raise InvalidRequest(f"--time needs a bundle's folder, and {source.name} is not one. {_ELSEWHERE}")
    folder, manifest = repr(str(source.folder)), source.folder / MANIFEST
    if not manifest.exists():
        raise InvalidRequest(f"{folder} has a placement but no library to time, as after `plan_only` or a missed gate.")
    requires = parse(_Manifest, read_file(manifest), f"The manifest in {folder}").requires
    if (arch := requires.arch) != host_arch():  # An emulator might run it, and the times would mean nothing.
        raise InvalidRequest(f"The bundle {folder} is for {arch}; this machine is {host_arch()}. {_ELSEWHERE}")
    if requires.os != host_system():
        raise InvalidRequest(
            f"The bundle {folder} is for {requires.os}; this machine runs {host_system()}. {_ELSEWHERE}"
        )
    check_selftest(source.folder, checked := checked_manifest(source.folder))
    return source.folder / checked.selftest
