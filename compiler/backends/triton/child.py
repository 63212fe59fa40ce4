"""The script in which `building` runs Triton. It reads its request from stdin, and imports nothing of the compiler.

For each NAME.py in the request's folder it writes NAME.cubin, NAME.ptx, and last NAME.shared.
"""

import importlib
import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

_MOST_REGISTERS = 255
_MOST_TENSOR_COLUMNS = 512  # This is the size of Blackwell's tensor memory, which only Triton's own launcher checks.
_OPTIONS = {
    "enable_fp_fusion": False,  # Kernels say themselves where a product is fused into a sum.
    "enable_reflect_ftz": False,  # The maths library keeps subnormal numbers, as the CPU's does.
}


def _built(function: Any, capability: int, warps: int, stages: int, sizes: int) -> Any:
    """Triton loads 16 bytes at once, and asynchronously, only from addresses that are declared to be aligned."""
    triton = importlib.import_module("triton")
    names = function.arg_names
    signature = dict.fromkeys(names, "i64") | dict.fromkeys(names[:2], "*i8")
    aligned = {(n,): [["tt.divisibility", 16]] for n in (0, 1, *range(3, len(names) - sizes))}
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    options = {**_OPTIONS, "num_warps": warps, "num_stages": stages}
    source = triton.compiler.ASTSource(function, signature, {}, aligned)
    kernel = triton.compile(source, target, options)
    # The assembler may spill a few registers to fit one more block, unless it is told that it can have them all.
    return triton.compile(source, target, options | {"maxnreg": _MOST_REGISTERS}) if _spills(kernel) else kernel


def _spills(kernel: Any) -> bool:
    tool = importlib.import_module("triton").knobs.nvidia.cuobjdump.path
    cubin = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    return b"STACK:0 " not in subprocess.run([tool, "-res-usage", cubin], check=True, capture_output=True).stdout


def _main(request: dict[str, Any]) -> None:
    for name, warps, most_stages, sizes in request["kernels"]:
        path = Path(request["folder"], f"{name}.py")
        function = runpy.run_path(str(path))[name]
        # A schedule only estimates the shared memory that Triton will take, so it names the most stages.
        builds = (_built(function, request["capability"], warps, stages, sizes) for stages in range(most_stages, 0, -1))
        if not (kernel := next((x for x in builds if x.metadata.shared <= request["shared_bytes"]), None)):
            sys.exit(f"It needs more than the device's {request['shared_bytes']} bytes of shared memory.")
        facts = kernel.metadata
        if (facts.tmem_size or 0) > _MOST_TENSOR_COLUMNS:
            sys.exit(f"It needs {facts.tmem_size} columns of tensor memory, and a card has {_MOST_TENSOR_COLUMNS}.")
        if facts.num_warps != warps or facts.global_scratch_size or facts.profile_scratch_size:
            sys.exit("It needs other threads than were asked for, or scratch memory, which the runtime does not give.")
        path.with_suffix(".cubin").write_bytes(kernel.asm["cubin"])
        path.with_suffix(".ptx").write_text(kernel.asm["ptx"], encoding="utf-8")
        path.with_suffix(".shared").write_text(str(facts.shared), encoding="utf-8")


if __name__ == "__main__":
    _main(json.load(sys.stdin))
