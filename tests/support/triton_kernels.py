"""What the tests of Triton's kernels share."""

import re
import subprocess
from importlib import metadata
from tempfile import TemporaryDirectory

import numpy as np

from compiler.driver import Driver, load
from compiler.ir.loops import LoopFunction
from compiler.ir.steps import launches
from tests.support.graphs import normal
from tests.support.running import saved, spec_of


def lowered(model, **fields):
    """The launch of each kernel in a run, without building anything."""
    spec = spec_of(**fields)
    with saved(model) as path:
        driver = Driver.of(path, spec)
        (programs,) = driver.lower(driver.place(load(path, spec))).values()
    return [x for program in programs for x in launches(program.steps) if isinstance(x.kernel, LoopFunction)]


def spilled_bytes(ptx):
    """What the assembler that Triton runs reports of the kernel in this file."""
    arch = re.search(r"\.target (\w+)", ptx.read_text())[1]
    tool = "ptxas-blackwell" if arch.startswith("sm_1") and len(arch) > 6 else "ptxas"
    path = metadata.distribution("triton").locate_file(f"triton/backends/nvidia/bin/{tool}")
    with TemporaryDirectory() as folder:
        command = [path, "-v", "--fmad=false", f"--gpu-name={arch}", ptx, "-o", f"{folder}/cubin"]
        log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "serialized" not in log, log  # The assembler says so where it makes `wgmma` wait for each instruction.
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def attention(graph, q, k, v, mask=None, softmax=None):
    """As exporters write it, on operands of [batch, head, token, feature]. Returns the name of the result."""
    scores = graph.node("MatMul", q, graph.node("Transpose", k, perm=[0, 1, 3, 2], keep=False), keep=False)
    scores = graph.node("Div", scores, np.float32(3), keep=False)
    scores = scores if mask is None else graph.node("Add", scores, mask, keep=False)
    return graph.node("MatMul", softmax(scores) if softmax else graph.node("Softmax", scores, keep=False), v)


def projection(graph, x, depth, columns, seed=0, bias=True):
    y = graph.node("MatMul", x, normal(depth, columns, seed=seed) / np.float32(depth**0.5), keep=False)
    return graph.node("Add", y, normal(columns, seed=seed), keep=False) if bias else y
