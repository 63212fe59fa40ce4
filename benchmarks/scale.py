"""Measures how a compile grows with its model: time with the nodes, and peak memory with the weights.

    python -m benchmarks.scale [--nodes 2000] [--gigabytes 2.5]

Each compile is `kiln compile` in a process of its own, with verification.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

MOST_TIME_RATIO = 13
MOST_MEMORY_RATIO = 3


class Cost(NamedTuple):
    seconds: float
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
    return Cost(seconds, usage.ru_maxrss << 10, len(kernels))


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--nodes", type=int, default=2000, help="of the smaller graph; the larger has ten times as many"
    )
    parser.add_argument("--gigabytes", type=float, default=2.5)
    args = parser.parse_args()
    (small, _), (large, _) = measure(args.nodes // 5, 16), measure(args.nodes * 2, 16)
    heavy, weights = measure(max(round(args.gigabytes * 1e9 / (4 * 4096**2)), 1), 4096)
    time_ratio, memory_ratio = large.seconds / small.seconds, heavy.peak_bytes / weights
    print(f"Ten times the nodes take {time_ratio:.1f} times as long. The peak is {memory_ratio:.2f} times the weights.")
    return int(time_ratio > MOST_TIME_RATIO or memory_ratio > MOST_MEMORY_RATIO)


if __name__ == "__main__":
    sys.exit(main())
