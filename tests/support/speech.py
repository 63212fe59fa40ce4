"""Whisper-tiny.en as it is published, and an utterance for it."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

DECODER_SPEC = {"state": {"past_key_values.*": "present.*"}}

# The potter loaded the kiln on Tuesday, and fired it for 14 hours.
_PHONEMES = "ðə pˈɑːɾɚ lˈoʊdᵻd ðə kˈɪln ˌɔn tˈuːzdeɪ, ænd fˈaɪɚd ɪt fɔːɹ fˈoːɹtiːn ˈaʊɚz."  # noqa: RUF001


def whisper_file(name):
    return Path(hf_hub_download("Xenova/whisper-tiny.en", name))


def utterance():
    """The sentence as Piper speaks it without noise, at 16,000 samples a second."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, settings = (hf_hub_download("rhasspy/piper-voices", name) for name in (voice, f"{voice}.json"))
    table = json.loads(Path(settings).read_bytes())["phoneme_id_map"]
    ids = [number for symbol in f"^{_PHONEMES}" for number in table[symbol] + table["_"]] + table["$"]
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
    sound = onnxruntime.InferenceSession(model).run(None, feeds)[0].ravel()
    return np.interp(np.arange(0, sound.size, 22_050 / 16_000), np.arange(sound.size), sound)
