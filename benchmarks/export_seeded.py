"""Writes the zoo's architectures with seeded weights, for which nothing is downloaded. It runs as `export.py` does.

    python export_seeded.py DIR [NAME ...] [--batch 32] [--small]

A small model has at most two layers, and is narrow enough for Triton's interpreter.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from export import FirstOutput, noise, save_inputs, save_onnx, seeded, tokens

_SMALL_BERT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}


def resnet50(is_small):
    sizes, side = ({"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [2, 1]}, 40) if is_small else ({}, 224)
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **sizes))
    return seeded(model, noise(4, 3, side, side)), {"pixel_values": noise(1, 3, side, side)}


def mobilenetv2(is_small):
    width, side = (0.25, 64) if is_small else (1.0, 224)
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000, depth_multiplier=width))
    if is_small:
        del model.mobilenet_v2.layer[2:]
        model.mobilenet_v2.conv_1x1, model.classifier = torch.nn.Identity(), torch.nn.LazyLinear(1000)
    return seeded(model, noise(4, 3, side, side)), {"pixel_values": noise(1, 3, side, side)}


def minilm(is_small):
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    model = hf.BertModel(hf.BertConfig(**_SMALL_BERT if is_small else sizes), add_pooling_layer=False)
    return model, tokens(24 if is_small else 128, segments=True)


def distilbert(is_small):
    sizes = {"dim": 64, "n_layers": 2, "n_heads": 2, "hidden_dim": 96} if is_small else {}
    return hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**sizes)), tokens(24 if is_small else 128)


def vit(is_small):
    sizes, side = (_SMALL_BERT, 64) if is_small else ({}, 224)
    model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, image_size=side, **sizes))
    return model, {"pixel_values": noise(1, 3, side, side)}


def distilgpt2(is_small):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 500} if is_small else {"n_layer": 6}
    config, inputs = (
        hf.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes),
        tokens(24 if is_small else 64),
    )
    return hf.GPT2LMHeadModel(config), inputs | {"input_ids": inputs["input_ids"] % config.vocab_size}


def whisper_encoder(is_small):
    sizes = {"d_model": 48, "encoder_layers": 2, "encoder_ffn_dim": 96, "max_source_positions": 50} if is_small else {}
    config = hf.WhisperConfig(**sizes)
    return hf.WhisperModel(config).encoder, {"input_features": noise(1, 80, 2 * config.max_source_positions)}


ZOO = {build.__name__: build for build in (resnet50, mobilenetv2, minilm, distilbert, vit, distilgpt2, whisper_encoder)}


def write(folder, name, batch, is_small):
    """Returns the module that was exported, and its inputs. Each item of the batch is rotated by one more place."""
    torch.manual_seed(0)
    model, first = ZOO[name](is_small)
    inputs = {key: np.concatenate([np.roll(x, -item, -1) for item in range(batch)]) for key, x in first.items()}
    if "attention_mask" in inputs:
        inputs["attention_mask"] = first["attention_mask"].repeat(batch, 0)
    module = FirstOutput(model, inputs).eval()
    folder.mkdir(parents=True, exist_ok=True)
    save_onnx(folder, module, inputs, ["output"], opset_version=18, dynamo=True, external_data=False, verbose=False)
    save_inputs(folder / "inputs.npz", inputs)
    return module, inputs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    for each in args.names or ZOO:
        write(args.root / each, each, args.batch, args.small)
