"""Builds the zoo for NVIDIA's cards, and prints what the report and the assembler say of it. It needs no card.

    python -m benchmarks.gpu_build ZOO [NAME ...] [--archs sm_80,sm_90,sm_100] [--precision float16] [--interpret]

`triton` is the share of the kernels' FLOPs that are in Triton's kernels, and `launches` leaves out the copies. Of the
distinct kernels in Triton with a product, `matrix` counts those that use the arch's own matrix instruction, and `async`
those that use `cp.async`. Kernels that spill registers are named. The exit status is 1 if a model has less than
95% on Triton, or if a large product spills.

With `--interpret`, each bundle is also verified on the tests' emulator, which suits only small models.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.zoo import compile_for_inputs, zoo_arguments
from compiler.spec import Placement
from compiler.target import probe_host
from tests.support.emulator import Emulator

COLUMNS = ("arch", "seconds", "triton", "launches", "products", "matrix", "async", "spilling", "verified")
MATRIX_INSTRUCTIONS = {"sm_90": "wgmma", "sm_100": "tcgen05.mma", "sm_103": "tcgen05.mma"}

_LEAST_SHARE = 0.95
_LARGE_FLOPS = 10**8


def row(name: str, *cells: object) -> None:
    print(f"{name:<18}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def stack_bytes(cubin: Path) -> int:
    """A kernel of Triton has a stack only for the registers that it spills."""
    tool = metadata.distribution("triton").locate_file("triton/backends/nvidia/bin/cuobjdump")
    usage = subprocess.run([tool, "-res-usage", cubin], check=True, capture_output=True, text=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


def measure(folder: Path, arch: str, args: argparse.Namespace) -> bool:
    fields = {"devices": {"gpu": {"kind": "cuda", "arch": arch}}, "precision": args.precision}
    fields |= {"require": {"verified": "native"}} if args.interpret else {"verify": False}
    with TemporaryDirectory() as temporary:
        start, bundle = time.perf_counter(), Path(temporary)
        compile_for_inputs(folder, bundle, target=probe_host().describe(), **fields)
        seconds = time.perf_counter() - start
        verdict = json.loads((bundle / "verification.json").read_bytes())["status"] if args.interpret else "-"
        listed = Placement.model_validate_json((bundle / "placement.json").read_bytes()).kernels
        kernels = [each for each in listed if not each.name.endswith(("to_gpu", "to_cpu"))]
        own = {each.name: each for each in kernels if each.backend == "triton"}
        files = {name: bundle / f"src/devices/gpu.{name}.ptx" for name in own}
        products = [files[name].read_text() for name, each in own.items() if each.intrinsics]
        spills = {name: count for name, file in files.items() if (count := stack_bytes(file.with_suffix(".cubin")))}
    share = sum(x.flops * x.launches for x in own.values()) / sum(x.flops * x.launches for x in kernels)
    launches = sum(each.launches for each in kernels if each.device == "gpu")
    matrix, copying = (
        sum(x in ptx for ptx in products) for x in (MATRIX_INSTRUCTIONS.get(arch, "mma.sync"), "cp.async")
    )
    row(
        folder.name,
        arch,
        f"{seconds:.0f}",
        f"{share:.1%}",
        launches,
        len(products),
        matrix,
        copying,
        len(spills),
        verdict,
    )
    for name, count in spills.items():
        print(f"    {name} spills {count} bytes. {own[name].schedule}")
    is_mostly_triton = share >= _LEAST_SHARE or args.interpret
    return is_mostly_triton and not any(own[name].flops >= _LARGE_FLOPS for name in spills)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--archs", type=lambda text: text.split(","), default=["sm_80", "sm_90", "sm_100"])
    parser.add_argument("--precision", default="float16")
    parser.add_argument("--interpret", action="store_true")
    args = zoo_arguments(parser)
    row("model", *COLUMNS)
    with ExitStack() as stack:
        if args.interpret:
            stack.enter_context(Emulator(Path(stack.enter_context(TemporaryDirectory()))).installed())
        results = [measure(args.zoo / name, arch, args) for name in args.names for arch in args.archs]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
