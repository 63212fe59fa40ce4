"""Write models from outside the zoo, each as DIR/NAME/model.onnx with spec.json beside it, for `others.py`.

    zoo-env/bin/python export_others.py DIR [NAME ...]

The environment is that of `export.py`. A spec has no target. Where seeded inputs would mean nothing to a model, it
also gets samples.npz, and one that `speed.py` can time gets inputs.npz.
The files are left as the exporter, publisher, optimiser or quantiser wrote them.
"""

import json
import shutil
import sys
from pathlib import Path

import export as zoo
import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.transformers import optimizer


def between(low, high, typical):
    return {"min": low, "max": high, "typical": typical}


def save_samples(folder, *cases):
    arrays = {f"{n}/{name}": array for n, case in enumerate(cases) for name, array in case.items()}
    np.savez(folder / "samples.npz", **arrays)


def save_inputs(folder, inputs):
    np.savez(folder / "inputs.npz", **inputs)


def by_dynamo(folder, module, inputs, outputs, axes):
    """`axes` names the dynamic axes of each input, which the module takes as `*args`."""
    shapes = (tuple(axes.get(name) for name in inputs),) if axes else None
    zoo.save_onnx(folder, module, inputs, outputs, dynamic_shapes=shapes, dynamo=True)
    save_inputs(folder, inputs)


def by_torchscript(folder, module, inputs, outputs, axes):
    """`axes` names the dynamic axes of inputs and outputs."""
    zoo.save_onnx(folder, module, inputs, outputs, dynamic_axes=axes, opset_version=17, dynamo=False)
    save_inputs(folder, inputs)


class Decoder(torch.nn.Module):
    """A causal language model whose cache is plain tensors: a key and a value for each layer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        ids, mask, positions, *past = args
        cache = hf.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
            cache.update(key, value, layer)
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def smollm2(folder):
    """A Llama decoder with past keys and values, rotary positions and grouped queries. Dynamo, external data."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    slots = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    text = "The lighthouse keeper climbed the stairs one last time, and at the top of them he found"
    tokens = torch.tensor([hf.AutoTokenizer.from_pretrained(name)(text).input_ids])

    def step(ids, past):
        seen, new = past[0].shape[2], ids.shape[1]
        return {
            "input_ids": ids,
            "attention_mask": torch.ones(1, seen + new, dtype=torch.int64),
            "position_ids": torch.arange(seen, seen + new)[None],
            **{f"past.{slot}": tensor for slot, tensor in zip(slots, past)},
        }

    steps, past = [], [torch.zeros(1, config.num_key_value_heads, 0, config.head_dim) for _ in slots]
    for ids in (tokens[:, :11], tokens[:, 11:12], tokens[:, 12:]):
        steps.append(step(ids, past))
        with torch.no_grad():
            _, *past = Decoder(model)(*steps[-1].values())
    save_samples(folder, *steps)

    axes = {"input_ids": {1: "sequence"}, "attention_mask": {1: "past + sequence"}, "position_ids": {1: "sequence"}}
    axes |= {f"past.{slot}": {2: "past"} for slot in slots}
    by_dynamo(folder, Decoder(model), steps[-1], ["logits", *(f"present.{slot}" for slot in slots)], axes)
    save_inputs(folder, steps[1])
    return {"dims": {"sequence": between(1, 32, 1), "past": between(0, 96, 32)}}


def wav2vec2(folder):
    """Speech to text, where the number of frames follows from the samples by seven convolutions. TorchScript."""
    model = zoo.FirstOutput(hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"), ["input_values"])
    axes = {"audio": {1: "samples"}, "logits": {1: "frames"}}
    by_torchscript(folder, model, {"audio": torch.randn(1, 16000)}, ["logits"], axes)
    return {"dims": {"samples": between(400, 48000, 16000)}}


def dinov2(folder):
    """A vision transformer that fits its positions to the image by bicubic interpolation. TorchScript."""
    model = zoo.FirstOutput(hf.AutoModel.from_pretrained("facebook/dinov2-small"), ["pixel_values"])
    axes = {"image": {2: "height", 3: "width"}, "features": {1: "patches"}}
    by_torchscript(folder, model, {"image": torch.randn(1, 3, 224, 224)}, ["features"], axes)
    return {"dims": {"height": between(28, 280, 224), "width": between(28, 280, 224)}}


def segformer(folder):
    """A segmenter: the real B0 architecture with seeded, untrained weights. Dynamo."""
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19))
    model = zoo.FirstOutput(zoo.seeded(model, zoo.noise(2, 3, 256, 256)), ["pixel_values"])
    by_dynamo(folder, model, {"image": torch.randn(2, 3, 256, 256)}, ["logits"], {"image": {0: "batch"}})
    return {"dims": {"batch": between(1, 3, 1)}}


class Suppress(torch.autograd.Function):
    """ONNX's NonMaxSuppression, exported as YOLO's end-to-end models do it. A trace needs only the result's type."""

    @staticmethod
    def forward(context, boxes, scores, *limits):
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, *operands):
        return graph.op("NonMaxSuppression", *operands)


class Detector(torch.nn.Module):
    """Boxes, scores and labels of the detections that pass a threshold and non-maximum suppression."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        found = self.model(image)
        centres, extents = found.pred_boxes.split(2, -1)
        corners = torch.cat([centres - extents / 2, centres + extents / 2], -1)
        scores = found.logits.softmax(-1)[..., :-1].transpose(1, 2)
        limits = torch.tensor([10]), torch.tensor([0.5]), torch.tensor([0.3])
        sample, label, box = Suppress.apply(corners, scores, *limits).unbind(1)
        return corners[sample, box], scores[sample, label, box], label


def detr(folder):
    """A detector whose number of results is data: a small DETR on ResNet-18, with seeded weights. TorchScript."""
    backbone = hf.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], out_features=["stage4"]
    )
    config = hf.DetrConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=2, num_labels=8)
    model = hf.DetrForObjectDetection(config)
    torch.nn.init.normal_(model.model.query_position_embeddings.weight, std=4)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.xavier_normal_(layer.weight)
    axes = {"image": {2: "height", 3: "width"}} | {name: {0: "found"} for name in ("boxes", "scores", "labels")}
    by_torchscript(folder, Detector(model), {"image": torch.randn(1, 3, 256, 320)}, list(axes)[1:], axes)
    return {"dims": {"height": between(64, 384, 256), "width": between(64, 384, 320)}}


class LineReader(torch.nn.Module):
    """A CRNN: convolutions over a line of text, and then recurrent layers along it."""

    def __init__(self):
        super().__init__()
        nn, layers = torch.nn, []
        for before, after, pool in [(1, 32, 2), (32, 64, 2), (64, 128, (2, 1)), (128, 128, (4, 1))]:
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(pool)]
        self.features = zoo.seeded(nn.Sequential(*layers), zoo.noise(4, 1, 32, 128))
        self.lstm = nn.LSTM(128, 128, num_layers=2, bidirectional=True)
        self.gru = nn.GRU(256, 128)
        self.letters = nn.Linear(128, 37)

    def forward(self, line):
        columns = self.features(line).squeeze(2).permute(2, 0, 1)
        return self.letters(self.gru(self.lstm(columns)[0])[0])


def crnn(folder):
    """Bidirectional LSTMs and a GRU, with seeded weights. TorchScript."""
    axes = {"line": {0: "batch", 3: "width"}, "logits": {0: "columns", 1: "batch"}}
    by_torchscript(folder, LineReader(), {"line": torch.randn(1, 1, 32, 128)}, ["logits"], axes)
    return {"dims": {"batch": between(1, 4, 1), "width": between(4, 512, 128)}}


def piper(folder):
    """Text to speech, the published VITS file. The bound is on the frames of 256 audio samples, which it predicts."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), folder / "model.onnx")
    table = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{voice}.json")).read_bytes())["phoneme_id_map"]

    def speech(phonemes, slowness):
        ids = [id for symbol in "_".join(f"^{phonemes}$") for id in table[symbol]]
        scales = np.array([0.667, slowness, 0.8], np.float32)
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}

    save_samples(folder, speech("ðə bɛst ʃɛlz fɛl ɔf ðə ʃɛlf.", 1), speech("jɛs", 1), speech("həloʊ ðɛɹ!", 1.4))
    dims = {"batch_size": 1, "phonemes": between(3, 128, 59)}
    return {"dims": dims, "bounds": {"/Range_output_0": 1024}}


def t5_encoder_int8(folder):
    """Relative position buckets and RMS norms. TorchScript, and then onnxruntime's dynamic quantiser.

    It gets text. On random tokens, one rounding that falls the other way can move the result by a third of its peak,
    as it does between onnxruntime's own optimisation levels.
    """
    tokenize = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    texts = [
        "summarize: The ferry left an hour late, so the passengers missed the last train and had to walk into town.",
        "translate English to German: The house is small.",
    ]
    samples = [dict(tokenize(batch, padding=True, return_tensors="np")) for batch in (texts[:1], [""], texts)]
    save_samples(folder, *samples)
    inputs = {name: torch.from_numpy(array) for name, array in samples[0].items()}
    model = zoo.FirstOutput(hf.T5EncoderModel.from_pretrained("google-t5/t5-small"), inputs)
    by_torchscript(folder, model, inputs, ["states"], {name: {0: "batch", 1: "length"} for name in [*inputs, "states"]})
    quantization.quantize_dynamic(folder / "model.onnx", folder / "model.onnx")
    return {"dims": {"batch": between(1, 2, 1), "length": between(1, 128, 32)}}


def minilm_optimised(folder):
    """The zoo's MiniLM after onnxruntime's transformer optimiser, which fuses it into com.microsoft operators."""
    save_inputs(folder, zoo.minilm(folder))
    path = str(folder / "model.onnx")
    optimizer.optimize_model(path, "bert", num_heads=12, hidden_size=384).save_model_to_file(path)
    return {"dims": {"batch_size": between(1, 8, 1), "sequence_length": between(1, 256, 128)}}


def mobilenetv2_qoperator(folder):
    """The zoo's mobilenetv2 as QLinear operators: uint8 activations, int8 weights per channel."""
    save_inputs(folder, zoo.quantise(folder, zoo.mobilenetv2(folder), quant_format=quantization.QuantFormat.QOperator))
    return {}


def classifier(folder, model, export=by_dynamo):
    """A real architecture with seeded, untrained weights."""
    model = zoo.FirstOutput(zoo.seeded(model, zoo.noise(4, 3, 224, 224)), ["pixel_values"])
    export(folder, model, {"image": torch.from_numpy(zoo.noise(1, 3, 224, 224))}, ["logits"], {})
    return {}


def resnet18(folder):
    config = hf.ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    return classifier(folder, hf.ResNetForImageClassification(config), by_torchscript)


def efficientnet(folder):
    config = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, image_size=224, hidden_dim=1280)
    return classifier(folder, hf.EfficientNetForImageClassification(config))


def convnext(folder):
    return classifier(folder, hf.ConvNextForImageClassification(hf.ConvNextConfig(layer_scale_init_value=0.1)))


def regnet(folder):
    return classifier(folder, hf.RegNetForImageClassification(hf.RegNetConfig()), by_torchscript)


def swin(folder):
    return classifier(folder, hf.SwinForImageClassification(hf.SwinConfig()), by_torchscript)


def bert_ner(folder):
    """BERT with a label for each token. TorchScript."""
    inputs = {name: torch.from_numpy(array) for name, array in zoo.tokens(48, segments=True).items()}
    model = zoo.FirstOutput(hf.AutoModelForTokenClassification.from_pretrained("dslim/bert-base-NER"), inputs)
    by_torchscript(folder, model, inputs, ["logits"], {name: {1: "length"} for name in [*inputs, "logits"]})
    return {"dims": {"length": between(2, 256, 48)}}


OTHERS = [
    *(smollm2, wav2vec2, dinov2, segformer, detr, crnn, piper, t5_encoder_int8),
    *(minilm_optimised, mobilenetv2_qoperator, resnet18, efficientnet, convnext, regnet, swin, bert_ner),
]


def save_spec(path, spec):
    path.write_text(json.dumps(spec, indent=2) + "\n")


if __name__ == "__main__":
    zoo.write(OTHERS, sys.argv[1], sys.argv[2:], "spec.json", save_spec)
