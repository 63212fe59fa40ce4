"""Makes the files of the benchmarks of language models, each as DIR/NAME/model.onnx.

    zoo-env/bin/python export_chat.py DIR PUBLISHED [NAME ...]

PUBLISHED is the folder that `export_published.py` wrote. The larger decoder has Qwen2.5-0.5B's architecture and seeded
weights, so it is good for timing and not for reading. A decoder of 4 bits also gets its weights as `model.gguf`, in
Q4_0 and without a vocabulary, which is enough for `llama-bench`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this when it is imported.

import gguf
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "Xenova/all-MiniLM-L6-v2"
QWEN = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "max_position_embeddings": 32_768,
    "num_attention_heads": 14,
    "num_hidden_layers": 24,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "vocab_size": 151_936,
}


def build(source, folder, precision):
    with TemporaryDirectory() as cache:
        options = ["-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", cache]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options], check=True)


def write_gguf(source, folder, architecture):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(folder / "model.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q4_0" if weight.ndim == 2 else "F32"]
        data = gguf.quants.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_q4(source, folder):
    """These are the settings of the `q4` files that are published for Transformers.js."""
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantiser.process()
    onnx.save(quantiser.model.model, folder / "model.onnx")


def smollm2_files():
    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def smollm2_int4(folder, published):
    build(smollm2_files(), folder, "int4")
    write_gguf(smollm2_files(), folder, gguf.MODEL_ARCH.LLAMA)


def smollm2_float32(folder, published):
    build(smollm2_files(), folder, "fp32")


def qwen_seeded_int4(folder, published):
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**QWEN, bos_token_id=1, eos_token_id=2)
    with TemporaryDirectory() as source:
        transformers.Qwen2ForCausalLM(config).save_pretrained(source)
        transformers.AutoTokenizer.from_pretrained(smollm2_files()).save_pretrained(source)
        build(source, folder, "int4")
        write_gguf(source, folder, gguf.MODEL_ARCH.QWEN2)


def optimum_float32(folder, published):
    shutil.copy(published / "smollm2/model.onnx", folder)


def optimum_float16(folder, published):
    shutil.copy(published / "smollm2_float16/model.onnx", folder)


def optimum_int8(folder, published):
    shutil.copy(published / "smollm2_int8/model.onnx", folder)


def optimum_q4(folder, published):
    write_q4(published / "smollm2/model.onnx", folder)


def minilm_float16(folder, published):
    model = convert_float_to_float16(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")), keep_io_types=True)
    onnx.save(model, folder / "model.onnx")


def minilm_q4(folder, published):
    write_q4(hf_hub_download(MINILM, "onnx/model.onnx"), folder)


MODELS = [
    *(smollm2_int4, smollm2_float32, qwen_seeded_int4),
    *(optimum_float32, optimum_float16, optimum_int8, optimum_q4),
    *(minilm_float16, minilm_q4),
]

if __name__ == "__main__":
    root, published, *names = sys.argv[1:]
    for write in (each for each in MODELS if each.__name__ in names or not names):
        (folder := Path(root, write.__name__)).mkdir(parents=True, exist_ok=True)
        write(folder, Path(published))
