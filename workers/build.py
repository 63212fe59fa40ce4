"""Names a worker's compiler, so that a stored result is reused only where compiling again would give the same."""

import hashlib
import platform
import shutil
from importlib.metadata import distributions
from pathlib import Path

import compiler
from compiler.spec import Extensions, Hardware

# These packages read, fold, build or check a model.
_PACKAGES = ("ml-dtypes", "numpy", "nvidia-cuda-nvrtc", "onednn", "onnx", "triton", "ziglang")
# These decide whether a bundle for another machine is verified.
_EMULATORS = ("node", "qemu-aarch64", "qemu-riscv64", "qemu-x86_64")


def build_digest(extensions: Extensions, hardware: Hardware) -> str:
    """Returns a digest of the compiler's source, its dependencies and the machine.

    The version alone would not do, since it is the same for many commits.
    """
    root = Path(compiler.__file__).parent
    sources = sorted(path for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc")
    installed = {(str(it.name).lower().replace("_", "-"), it.version) for it in distributions()}
    plugged_in = [*extensions.backends, *extensions.devices, *extensions.intrinsics]
    facts = [
        [(path.relative_to(root).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest()) for path in sources],
        sorted(package for package in installed if package[0].startswith(_PACKAGES)),
        [(it.name, it.package, it.version, it.available) for it in plugged_in],
        (platform.python_version_tuple()[:2], hardware.arch, hardware.features),
        [bool(shutil.which(name) or shutil.which(f"{name}-static")) for name in _EMULATORS],
        [device.model_dump() for device in hardware.devices],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
