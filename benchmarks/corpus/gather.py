"""Gathers the corpus, each file as FOLDER/NAME/model.onnx, with realistic inputs in samples.npz beside it.

    corpus-env/bin/python -m benchmarks.corpus.gather FOLDER PUBLISHED

PUBLISHED is a folder that `export_published.py` wrote. The environment needs scikit-learn, xgboost-cpu, lightgbm,
skl2onnx, onnxmltools, onnxruntime, huggingface-hub, pillow and tokenizers 1. Each file is as its maker wrote it.
"""

import argparse
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.corpus import networks, tabular
from benchmarks.corpus.entry import Entry
from benchmarks.export_published import link


def write(folder: Path, entry: Entry) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(entry.model, Path):
        link(folder, entry.model)
    else:
        (folder / "model.onnx").write_bytes(entry.model)
    arrays = {f"{number}/{name}": array for number, case in enumerate(entry.cases) for name, array in case.items()}
    np.savez(folder / "samples.npz", **arrays)
    (folder / "measure.txt").write_text(entry.measure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("published", type=Path)
    args = parser.parse_args()
    for name, entry in chain(tabular.entries(), networks.entries(args.published)):
        write(args.folder / name, entry)
        print(name, flush=True)


if __name__ == "__main__":
    main()
