"""Builds Triton's kernels ahead of time, which takes no card and no driver.

Triton runs in child processes. It reads dozens of environment variables that would change what it builds, it aborts on
some of its own faults, and one process builds only one kernel at a time.
"""

import json
import os
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.bundle.cache import cache_folder
from compiler.codegen.triton import TritonKernel
from compiler.errors import CompilerBug
from compiler.extras import how_to_add
from compiler.target import CudaAttrs, usable_cpus
from tensorkiln_launcher import python_command

_RELEASE = "3.6"  # The interface for building without a card, and the parameters of a kernel, change between releases.
_KERNELS_PER_PROCESS = 4  # Starting Triton takes about as long as building one or two.
_MOST_PROCESSES = 8  # Each takes half a gigabyte.
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "TMPDIR")


@dataclass(frozen=True)
class Build:
    cubin: bytes
    ptx: bytes
    shared_bytes: int
    """The shared memory that each launch must ask for."""


def why_missing() -> str | None:
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        return f"Triton is not installed. {how_to_add('triton')}"
    if not version.startswith(f"{_RELEASE}."):
        return f"Triton is {version}, and must be {_RELEASE}. {how_to_add('triton')}"
    return None


def build(kernels: Mapping[str, TritonKernel], attrs: CudaAttrs) -> dict[str, Build]:
    """Builds each kernel, which is given by its name, as a module of its own."""
    if not kernels:
        return {}
    names = sorted(kernels, key=lambda name: -len(kernels[name].text))
    count = min(usable_cpus(), _MOST_PROCESSES, -(-len(names) // _KERNELS_PER_PROCESS))
    with TemporaryDirectory(prefix="kiln-") as temporary, ThreadPoolExecutor(count) as pool:
        folder = Path(temporary)
        for name, kernel in kernels.items():
            (folder / f"{name}.py").write_text(kernel.text, encoding="utf-8")

        def in_child(own: list[str]) -> None:
            _run(folder, {name: kernels[name] for name in own}, attrs)

        list(pool.map(in_child, (names[first::count] for first in range(count))))
        return {
            name: Build(
                (folder / f"{name}.cubin").read_bytes(),
                (folder / f"{name}.ptx").read_bytes(),
                int((folder / f"{name}.shared").read_bytes()),
            )
            for name in kernels
        }


def _run(folder: Path, kernels: Mapping[str, TritonKernel], attrs: CudaAttrs) -> None:
    request = {
        "folder": str(folder),
        "capability": attrs.capability,
        "shared_bytes": attrs.shared_bytes,
        "kernels": [(name, x.warps, x.stages, len(x.dims)) for name, x in kernels.items()],
    }
    environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    # Line numbers would put the path of a temporary file into the PTX.
    environment |= {"TRITON_CACHE_DIR": str(cache_folder("triton")), "TRITON_DISABLE_LINE_INFO": "1"}
    command = python_command(str(Path(__file__).with_name("child.py")))
    done = subprocess.run(command, input=json.dumps(request), env=environment, capture_output=True, text=True)
    if done.returncode:
        name = next((name for name in kernels if not (folder / f"{name}.shared").exists()), "a kernel")
        raise CompilerBug(
            f"Triton failed on {name} for {attrs.arch}, with status {done.returncode}. Set the device's `triton` to "
            f"false to do without it.\n{done.stderr[-4000:]}"
        )
