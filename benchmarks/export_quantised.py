"""Writes real inputs for four models of the zoo, and has onnxruntime and NNCF quantise the models with them.

    quantised-env/bin/python -m benchmarks.export_quantised ZOO OUT

OUT/NAME/samples.npz is given to each quantiser, and OUT/NAME/unseen.npz only to the benchmark's own measurement. The
text is Python's manual, and the photographs are those that ship with scikit-image and scikit-learn. No topic or
photograph is in both files, or on both sides of the line after which Tensorkiln holds samples out.

The peers get the settings that their manuals advise: in onnxruntime, dynamic quantisation for a transformer and static
for a convolutional network, with a scale for each channel; in NNCF, the model type that turns SmoothQuant on.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this when it is imported.

import nncf
import numpy as np
import onnx
import openvino
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.peers import Feeds

LENGTH, SIDE = 128, 224
# Each list has two thirds for calibration, and then a third to hold out.
SAMPLE_PHOTOGRAPHS = [
    *("astronaut.png", "coffee.png", "china.jpg", "brick.png", "hubble_deep_field.jpg", "coins.png", "ihc.png"),
    *("grass.png", "rocket.jpg", "retina.jpg", "clock_motion.png", "page.png"),
]
UNSEEN_PHOTOGRAPHS = ["chelsea.png", "flower.jpg", "motorcycle_left.png", "camera.png", "gravel.png", "moon.png"]
# These are the mean and the deviation of each colour, from the models' preprocessor_config.json.
NORMALISATION = {"vit": ([0.5] * 3, [0.5] * 3), "resnet50": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])}


def crops(names: Sequence[str], mean: Sequence[float], deviation: Sequence[float]) -> Iterator[Feeds]:
    """Yields the central square of each photograph, and a closer view of its top left."""
    for name in names:
        package = "sklearn.datasets.images" if name in ("china.jpg", "flower.jpg") else "skimage.data"
        picture = Image.open(str(files(package) / name)).convert("RGB")
        side = min(picture.size)
        left, top = ((extent - side) // 2 for extent in picture.size)
        for box in (left, top, left + side, top + side), (left, top, left + side * 2 // 3, top + side * 2 // 3):
            pixels = (np.asarray(picture.resize((SIDE, SIDE), box=box)) / 255 - mean) / deviation
            yield {"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)}


def passages(names: Sequence[str], inputs: Sequence[str]) -> Iterator[Feeds]:
    """Yields a full sequence and a padded one for each topic. Both models have BERT's uncased vocabulary."""
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).compile()
    for name in names:
        words = topics[name].replace("*", " ").split()
        for text in words[:200], words[200:240]:
            *ids, end = tokenizer.encode(" ".join(text), padding=None, truncation=None).ids
            ids = [*ids[: LENGTH - 1], end]
            row = np.array([ids + [0] * (LENGTH - len(ids))])
            given = {"input_ids": row, "attention_mask": (row > 0).astype(np.int64), "token_type_ids": 0 * row}
            yield {name: given[name] for name in inputs}


def by_onnxruntime(model: Path, samples: Sequence[Feeds], result: Path) -> None:
    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self) -> Feeds | None:
            return next(self.remaining, None)

    graph = onnx.load(model)
    del graph.graph.value_info[:]  # The quantiser transposes Gemm's weights, and would trip over their old shapes.
    if model.parent.name == "resnet50":
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(graph, result, Reader(), per_channel=True, activation_type=unsigned)
    else:
        quantization.quantize_dynamic(graph, result, ["MatMul", "Gather"], per_channel=True)


def by_nncf(model: Path, samples: Sequence[Feeds], result: Path) -> None:
    kind = None if model.parent.name == "resnet50" else nncf.ModelType.TRANSFORMER
    graph = openvino.Core().read_model(model)
    quantised = nncf.quantize(graph, nncf.Dataset(samples), model_type=kind, subset_size=len(samples))
    openvino.save_model(quantised, result, compress_to_fp16=False)


def main(zoo: Path, out: Path) -> None:
    long_topics = sorted(name for name, text in topics.items() if len(text.split()) > 240)
    distinct = list({topics[name][:200]: name for name in long_topics}.values())
    chosen = {"samples": (SAMPLE_PHOTOGRAPHS, distinct[:24:2]), "unseen": (UNSEEN_PHOTOGRAPHS, distinct[1:24:2])}
    for name in "minilm", "distilbert", "vit", "resnet50":
        inputs = list(np.load(zoo / name / "inputs.npz"))
        (out / name).mkdir(parents=True, exist_ok=True)
        for part, (photographs, texts) in chosen.items():
            cases = [*(crops(photographs, *NORMALISATION[name]) if name in NORMALISATION else passages(texts, inputs))]
            arrays = {f"{number}/{key}": x for number, feeds in enumerate(cases) for key, x in feeds.items()}
            np.savez(out / name / f"{part}.npz", **arrays)
            if part == "samples":
                by_onnxruntime(zoo / name / "model.onnx", cases, out / name / "onnxruntime.onnx")
                by_nncf(zoo / name / "model.onnx", cases, out / name / "nncf.xml")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
