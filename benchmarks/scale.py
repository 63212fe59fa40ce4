"""Measures how a compile grows with its model: time with the nodes or operands, and peak memory with the weights.

    python -m benchmarks.scale [NAME ...] [--count 100] [--nodes 2000] [--gigabytes 2.5]

The name `stack` stands for stacks of equal layers, and the other names for the models in `scalable.py`. Each of those
is compiled at `--count` and at ten times that, and is run on one thread. Its compile time is the CPU time of all the
compile's processes. A run may outgrow a cache, so onnxruntime's growth is printed too.
Each compile is `kiln compile` in a process of its own, with verification.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from benchmarks.scalable import CASES, Case
from compiler.bundle.load import load_model

MOST_TIME_RATIO = 13
MOST_RUN_RATIO = 20
"""A run may grow by this much, or else by as much as onnxruntime's does."""
MOST_MEMORY_RATIO = 3


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    kernels: int


def write_stack(folder: Path, layers: int, width: int) -> int:
    """Residual layers of five nodes each, with their weights as external data. Returns the bytes of the weights."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights").open("wb") as file:

        def weight(name: str, *shape: int) -> str:
            data = random.standard_normal(shape, np.float32) / np.float32(width**0.5)
            tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL)
            for key, value in {"location": "weights", "offset": file.tell(), "length": data.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            data.tofile(file)
            weights.append(tensor)
            return name

        for n in range(layers):
            nodes += [
                helper.make_node("MatMul", [f"x{n}", weight(f"w{n}", width, width)], [f"product{n}"]),
                helper.make_node("Add", [f"product{n}", weight(f"b{n}", width)], [f"biased{n}"]),
                helper.make_node("Tanh", [f"biased{n}"], [f"active{n}"]),
                helper.make_node("Add", [f"active{n}", f"x{n}"], [f"sum{n}"]),
                helper.make_node("LayerNormalization", [f"sum{n}", weight(f"g{n}", width)], [f"x{n + 1}"]),
            ]
    x, y = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [8, width]) for n in (0, layers))
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), folder / "m.onnx")
    return (folder / "weights").stat().st_size


def cost(folder: Path) -> Cost:
    command = [Path(sys.executable).with_name("kiln"), "compile", folder / "m.onnx", "--out", folder / "bundle"]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    log = child.stderr.read()
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status or json.loads((folder / "bundle/verification.json").read_text())["status"] != "passed":
        sys.exit(f"The model was not compiled and verified.\n{log}")
    kernels = json.loads((folder / "bundle/placement.json").read_text())["kernels"]
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10, len(kernels))


def measure(layers: int, width: int) -> tuple[Cost, int]:
    with TemporaryDirectory() as folder:
        weights = write_stack(Path(folder), layers, width)
        found = cost(Path(folder))
    print(
        f"{5 * layers:>6} nodes, {weights / 1e6:>6.0f} MB of weights: {found.seconds:5.1f} s, "
        f"peak {found.peak_bytes / 1e6:.0f} MB, {found.kernels} kernels",
        flush=True,
    )
    return found, weights


def stack_scales(nodes: int, gigabytes: float) -> bool:
    (small, _), (large, _) = measure(nodes // 5, 16), measure(nodes * 2, 16)
    heavy, weights = measure(max(round(gigabytes * 1e9 / (4 * 4096**2)), 1), 4096)
    time_ratio, memory_ratio = large.seconds / small.seconds, heavy.peak_bytes / weights
    print(f"Ten times the nodes take {time_ratio:.1f} times as long. The peak is {memory_ratio:.2f} times the weights.")
    return time_ratio <= MOST_TIME_RATIO and memory_ratio <= MOST_MEMORY_RATIO


def times_of(case: Case) -> np.ndarray:
    """Returns the seconds of the compile, of the library's run, and of onnxruntime's run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with TemporaryDirectory() as temporary:
        onnx.save(case.model, model := Path(temporary, "m.onnx"))
        compiling = cost(model.parent).cpu_seconds
        with load_model(model.parent / "bundle", threads=1) as library:
            sessions = library, onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            runs = (timeit.Timer(partial(each.run, None, case.feeds), timer=time.thread_time) for each in sessions)
            return np.array([compiling, *(min(run.repeat(20, 1)) for run in runs)])


def case_scales(name: str, count: int) -> bool:
    small, large = (times_of(CASES[name](n)) for n in (count, 10 * count))
    compiling, running, peer = ratios = large / small
    scales = compiling <= MOST_TIME_RATIO and running <= max(MOST_RUN_RATIO, peer)
    columns = (f"{a * unit:9.2f}{b * unit:9.2f}{x:6.1f}x" for a, b, x, unit in zip(small, large, ratios, (1, 1e3, 1e3)))
    print(f"{name:22}", *columns, "" if scales else "  FAILED", sep="", flush=True)
    return scales


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*CASES, "stack"])
    parser.add_argument("--count", type=int, default=100, help="of the operands or repetitions in the smaller model")
    parser.add_argument("--nodes", type=int, default=2000, help="of the smaller stack")
    parser.add_argument("--gigabytes", type=float, default=2.5, help="of the weights of the heavy stack")
    args = parser.parse_args()
    if set(args.names) - {*CASES, "stack"}:
        parser.error(f"The names are {', '.join(CASES)} and stack.")

    results = []
    if names := [name for name in args.names if name in CASES]:
        print(f"{f'{args.count} and {10 * args.count}':22}{'compile, s':>25}{'run, ms':>25}{'onnxruntime, ms':>25}")
        results += [case_scales(name, args.count) for name in names]
    if "stack" in args.names:
        results.append(stack_scales(args.nodes, args.gigabytes))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
