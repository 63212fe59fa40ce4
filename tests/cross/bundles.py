"""What these tests share: reading a bundle's reports, and running its self-test."""

import json

from compiler.verify.running.emulation import selftest_command
from tests.bundle.programs import need, run


def report(out, name):
    return json.loads((out / f"{name}.json").read_bytes())


def all_passed(out):
    """What the self-test of a model with one output says if it has recorded and passed every case."""
    return "passed: {0} of {0} outputs match".format(len(report(out, "verification")["cases"]))


def selftest(out, *flags, status=0):
    """With nothing on PATH, and so without Python."""
    command = selftest_command(out)
    with command.environment(out) as variables:
        return run(*command.words, *flags, status=status, env=variables or {}, cwd="/")


def on_cpu(cpu, *command, **options):
    """`cpu` is one of qemu's models of x86-64."""
    need("qemu-x86_64")
    return run("qemu-x86_64", "-cpu", cpu, *command, **options)
