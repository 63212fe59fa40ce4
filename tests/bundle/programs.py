"""Runs other programs, those of the system included."""

import os
import platform
import shutil
import subprocess

import pytest

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="It needs an x86-64 machine.")


def lacking(package):
    """Skips the test on a user's machine, and fails it in CI."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"The package {package} is not installed.")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            lacking(program)


def need_gcc_with(flag, package, folder):
    """Returns an empty program that was built with `flag`."""
    need("gcc")
    command = ["gcc", flag, "-xc", "-", "-o", folder / "empty"]
    if subprocess.run(command, input=b"#include <errno.h>\nint main(void) {}", capture_output=True).returncode:
        lacking(package)
    return folder / "empty"


def run(*command, status=0, **options):
    """What the command prints, on either stream, once it has exited with `status`."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120, check=False, **options
    )
    assert done.returncode == status, done.stdout
    return done.stdout
