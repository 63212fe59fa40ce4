"""Packs the last commit, and the packages that `gpu_all.py` needs, for a machine that is offline.

    python -m benchmarks.gpu_kit FOLDER [--python-version 3.12]

The folder gets the source, the packages in pieces of at most 58 MB, and `run.sh`. Copy them all, and run `sh run.sh`
there. That machine's own Python supplies what must suit its driver or comes with it: PyTorch, Triton, numpy,
transformers and onnxscript.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
PIECE_BYTES = 58_000_000

_TOOLS = ["hypothesis", "pytest", "pytest-xdist", "nvidia-cuda-runtime-cu12"]

# These are left out, which halves the kit. The machine has numpy, and the rest serves other systems and devices.
_UNUSED = [
    "numpy*",
    "botocore/data/*/",
    "nvidia/cuda_nvrtc/lib/*.alt.*",
    "openvino/libs/*_[gn]pu_*",
    "ziglang/lib/libc/include/*-windows-*",
    "ziglang/lib/libc/include/*bsd*",
    "ziglang/lib/libc/include/*-darwin-*",
    "ziglang/lib/libc/mingw",
]


def install(site: Path, python_version: str) -> None:
    """OpenVINO comes without its one dependency, which sends usage statistics."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    pip += ["--only-binary=:all:", f"--python-version={python_version}", f"--target={site}"]
    subprocess.run([*pip, f"{ROOT}[cuda,dnnl]", *_TOOLS], check=True)
    subprocess.run([*pip, "--no-deps", "openvino"], check=True)
    (site / "python-version").write_text(python_version)


def pack(site: Path, out: Path) -> None:
    for path in [path for pattern in _UNUSED for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    archive = site.with_suffix(".tar.xz")
    subprocess.run(["tar", "cf", archive, "-I", "xz -T0 --x86 --lzma2=preset=4", "-C", site, "."], check=True)
    for stale in out.glob("piece-[0-9][0-9]"):
        stale.unlink()
    subprocess.run(["split", "-d", f"--bytes={PIECE_BYTES}", archive, out / "piece-"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info), help="that of the other machine")
    args = parser.parse_args()
    (out := args.out.absolute()).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary:
        install(site := Path(temporary, "site"), args.python_version)
        pack(site, out)
    subprocess.run(["git", "archive", "-o", out / "source.tar.gz", "HEAD"], cwd=ROOT, check=True)
    shutil.copy(Path(__file__).with_name("gpu_kit.sh"), out / "run.sh")
    print(f"{out} has {len(list(out.glob('piece-*')))} pieces.")


if __name__ == "__main__":
    main()
