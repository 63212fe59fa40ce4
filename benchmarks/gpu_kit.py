"""Packs the last commit, and all that `gpu_all.py` needs beside PyTorch, for a machine that is offline.

    python -m benchmarks.gpu_kit FOLDER [--python-version 3.12]

The folder gets pieces of at most 60 MB, their checksums, and `run.sh`. Copy them all, and run `sh run.sh` there. The
wheels suit this machine's kind of CPU. PyTorch is left to that machine, whose driver it must suit.
"""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

ROOT = Path(__file__).parents[1]
PIECE_BYTES = 60_000_000

_TOOLS = ["editables", "huggingface-hub", "hypothesis", "pytest", "pytest-xdist", "nvidia-cuda-runtime-cu12"]
_SANITIZER = "nvidia-cuda-sanitizer-api>=13,<14"  # The wheel for CUDA 12 lacks the programs that launch it.
_EXPORTER = ["onnx", "onnxruntime", "onnxscript", "transformers"]


def gather(folder: Path, python_version: str) -> None:
    subprocess.run(["git", "archive", "--prefix=source/", "-o", folder / "source.tar", "HEAD"], cwd=ROOT, check=True)
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, builder = settings["project"], settings["build-system"]["requires"]
    ours = [*project["dependencies"], *project["optional-dependencies"]["triton"], *builder, *_TOOLS, _SANITIZER]
    for name, requirements in {"ours": ours, "exporter": _EXPORTER}.items():
        (listed := folder / f"{name}.txt").write_text("\n".join(requirements))
        options = [
            "--quiet",
            "--disable-pip-version-check",
            "--only-binary=:all:",
            f"--python-version={python_version}",
        ]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, "-r", listed, "-d", folder / "wheels"], check=True
        )
    (folder / "python-version").write_text(python_version)


def pack(folder: Path, out: Path) -> None:
    """Wheels are compressed already."""
    with TemporaryFile() as whole:
        with tarfile.open(fileobj=whole, mode="w") as archive:
            archive.add(folder, "unpacked")
        whole.seek(0)
        sums = []
        for number, piece in enumerate(iter(lambda: whole.read(PIECE_BYTES), b"")):
            (path := out / f"piece-{number:02}").write_bytes(piece)
            sums.append(f"{hashlib.sha256(piece).hexdigest()}  {path.name}\n")
    (out / "SHA256SUMS").write_text("".join(sums))
    shutil.copy(Path(__file__).with_name("gpu_kit.sh"), out / "run.sh")
    print(f"{out} has {len(sums)} pieces.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info), help="that of the other machine")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for stale in args.out.glob("piece-[0-9][0-9]"):
        stale.unlink()
    with TemporaryDirectory() as temporary:
        gather(Path(temporary), args.python_version)
        pack(Path(temporary), args.out)


if __name__ == "__main__":
    main()
