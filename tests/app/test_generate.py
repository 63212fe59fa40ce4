"""`kiln generate`, and the recipes for chat and for speech to text."""

import json
import subprocess
import sys
import wave

import numpy as np
import onnx
import pytest

from compiler.pipeline import compile_model
from examples.transcribe import RATE
from tests.app.harness import ROOT, kiln, lacking
from tests.app.placements import run
from tests.support import decoders, speech
from tests.support.decoders import CONTEXT, VOCABULARY, Reference
from tests.support.running import spec_of

WORDS = ["<|im_start|>", "<|im_end|>", "user", "assistant", *(f"w{n}" for n in range(4, VOCABULARY))]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}<|im_start|>assistant"
)
AS_CHAT = [0, 2, 7, 8, 1, 0, 3]


def answer(ids, count, end=1):
    tokens = [*Reference(decoders.spelled_out()).greedy(ids, count), end]
    return [WORDS[token] for token in tokens[: tokens.index(end)] if token > 1]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    onnx.save(decoders.spelled_out(), folder / "model.onnx")
    done = kiln("compile", folder / "model.onnx", "--generate", "--out", folder / "bundle")
    assert done.returncode == 0 and "2 kept by the library" in done.stdout, done.stderr
    return folder / "bundle"


@pytest.fixture
def words(tmp_path):
    """The folder of a tokenizer whose tokens are the `WORDS`."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": WORDS[n], "special": True, **flags} for n in range(2)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": WORDS[-1]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"chat_template": TEMPLATE, "eos_token": {"content": WORDS[1]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8-sig")
    return tmp_path


def generated(chat, tokenizer, *flags, prompt="w7 w8"):
    return kiln("generate", chat, "--tokenizer", tokenizer, "--prompt", prompt, "--max-new-tokens", 12, *flags)


def test_kiln_run_takes_inputs_with_or_without_the_state(chat, tmp_path):
    reference, ids = Reference(decoders.spelled_out()), np.array([[5, 6]])
    for has_state in False, True:
        feeds = {"input_ids": ids, **(reference.cache if has_state else {})}
        np.savez(tmp_path / "in.npz", **feeds)
        done = kiln("run", chat, "--inputs", tmp_path / "in.npz", "--save", tmp_path / "out.npz", "--runs", 2)
        assert done.returncode == 0, done.stderr
        with np.load(tmp_path / "out.npz") as saved:
            assert len(saved) == len(feeds)
            np.testing.assert_allclose(saved["logits"], reference.step(reference.feeds(ids))[:, -1:], 1e-3, 1e-3)


def test_kiln_run_names_the_fault_of_a_malformed_state(chat, tmp_path):
    (name, array), *rest = Reference(decoders.spelled_out()).cache.items()
    np.savez(tmp_path / "in.npz", input_ids=np.array([[5, 6]]), **{name: array.astype(np.float64)}, **dict(rest))
    detail = json.loads(run("run", chat, "--inputs", tmp_path / "in.npz", "--json", status=2))["detail"]
    assert f"The sample {name!r} is float64" in detail


def test_it_applies_the_folders_template_and_prints_its_speed(chat, words):
    done = generated(chat, words)
    assert done.stdout.split() == answer(AS_CHAT, 12) != []
    assert "7 tokens of prompt at" in done.stderr


def test_a_lone_tokenizer_continues_the_prompt(chat, words):
    assert generated(chat, words / "tokenizer.json").stdout.split() == answer([7, 8], 12, end=None)


def test_it_stops_at_the_end_token_of_the_folders_settings(chat, words):
    whole = answer([7, 8], 12, end=None)
    end = next(word for word in whole if word != whole[0])
    (words / "genai_config.json").write_text(json.dumps({"model": {"eos_token_id": [WORDS.index(end)]}}))
    assert generated(chat, words, "--raw").stdout.split() == whole[: whole.index(end)]


def test_what_goes_wrong_is_said(chat, words):
    assert "The context is full" in generated(chat, words, prompt="w7 " * CONTEXT).stderr
    assert "cannot be read" in generated(chat, words / "absent.json").stderr
    (words / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    done = generated(chat, words)
    assert done.returncode and "The chat template fails" in done.stderr and "unsafe" in done.stderr


def example(name, *arguments, **options):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def test_the_recipe_for_chat(chat, words):
    first, _ = example("chat.py", chat, words / "tokenizer.json", input="w7 w8\nw9\n").splitlines()
    assert first.replace(WORDS[0], " ").split() == answer(AS_CHAT, 64)


def test_the_recipe_for_speech(tmp_path):
    try:
        sound, tokenizer = speech.utterance(), speech.whisper_file("tokenizer.json")
        models = [speech.whisper_file(f"onnx/{name}.onnx") for name in ("encoder_model", "decoder_model_merged")]
    except OSError as error:
        lacking(f"Whisper and Piper from Hugging Face ({error})")
    for model, spec in zip(models, ({}, speech.DECODER_SPEC)):
        (out := tmp_path / model.stem).mkdir()
        compile_model(model, spec_of(verify=False, **spec), out)
        assert (out / "weights.bin").stat().st_size < model.stat().st_size * 1.15
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.int16(sound * 32767).tobytes())
    text = example("transcribe.py", *(tmp_path / model.stem for model in models), tokenizer, tmp_path / "speech.wav")
    assert "the kiln on Tuesday" in text
