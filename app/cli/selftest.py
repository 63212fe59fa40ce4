"""Checks a bundle's self-test before it is run, as far as the manifest's digests do not."""

import struct
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from app.cli.bundles import Manifest
from app.cli.folders import damaged
from tensorkiln_client.bundle import digest_of
from workers.archive import VERIFICATION

RECORDING = "selftest.bin"

# The manifests of release 0.1.0 do not list the program. It was the same for all models, and these are its digests.
_RELEASED_PROGRAMS = {
    "bbf60fa5b3e4fb01024f671ee303a32c770df3ac93b54d7fc3ed0efd4b7f9cfb",  # x86_64, glibc
    "3557118900461b0c27976305320e81747014bdda03bf9e1f81dd2cda1961887e",  # x86_64, musl
    "c833b2d0cdf17e2fd1e50eb0057ecdb19c3dc01a754f87e0f89e3f03ff1e7394",  # aarch64, glibc
    "5d76c416c50673b160ba9ec2d9b50ae1555f55b7c9e704052a0e7664706d15c9",  # aarch64, musl
    "8a5fed2893307ddcfb3e66547019d3c3b71e27b54292e44e703464eeb2de8bae",  # riscv64, glibc
    "1e995a54ed7b73549937edcfe09542ae13f5bd8b0e770bfe9be12781362e3824",  # riscv64, musl
    "0f676a21fc94643c520c834e46d31f8edec0c97eacc85cf2744640c74e154b31",  # wasm32
}

# A recording names its library after its magic and its format.
_NAME_OFFSET = 16


class _File(BaseModel):
    sha256: str


class _Verification(BaseModel):
    files: dict[str, _File]


def check_selftest(folder: Path, manifest: Manifest) -> None:
    """Raises `damaged_bundle` unless the self-test and its recording belong to the already checked `manifest`."""
    if absent := [name for name in (manifest.selftest, RECORDING) if not (folder / name).is_file()]:
        raise damaged(dict.fromkeys(absent, "is missing"))
    try:
        faults = dict(_faults(folder, manifest))
    except OSError as error:
        faults = {Path(error.filename).name: f"cannot be read: {error.strerror}"}
    if faults:
        raise damaged(faults)


def _faults(folder: Path, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yields the name of each self-test file that cannot be trusted, with the reason."""
    is_listed = manifest.selftest in manifest.files
    if not is_listed and digest_of(folder / manifest.selftest) not in _RELEASED_PROGRAMS:
        yield manifest.selftest, "is neither in the manifest, nor a program that Tensorkiln has released"
    # The self-test loads whichever library its recording names.
    if not _names_library(folder / RECORDING, manifest.name):
        yield RECORDING, "is not a recording for this bundle's library"
    if is_listed and digest_of(folder / RECORDING) != _stated_digest(folder):
        yield RECORDING, f"does not match its SHA-256 in {VERIFICATION}"


def _names_library(recording: Path, name: str) -> bool:
    text = name.encode() + b"\0"
    field = struct.pack("<Q", len(text)) + text
    with recording.open("rb") as file:
        file.seek(_NAME_OFFSET)
        return file.read(len(field)) == field


def _stated_digest(folder: Path) -> str:
    try:
        return _Verification.model_validate_json((folder / VERIFICATION).read_bytes()).files[RECORDING].sha256
    except (ValidationError, KeyError):
        raise damaged({VERIFICATION: f"is damaged: it has no digest of {RECORDING}"}) from None
