"""Text, pictures and sounds that mean something to the corpus's models. Noise would leave most of them silent."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer, Truncation

from benchmarks.corpus.entry import Feeds, band_energies
from benchmarks.export_published import PIPER, PIPER_VOICE, from_hub

TEXT = (
    "The potter loaded the kiln on Tuesday, and fired it for 14 hours. By morning the glaze had turned from grey to a "
    "deep green, although two of the 35 bowls had cracked. She wrote the temperatures in a notebook, swept the floor, "
    "and took the rest to the market beside the river, where they sold before noon."
)
PHONEMES = "ðə pˈɑːɾɚ lˈoʊdᵻd ðə kˈɪln ˌɔn tˈuːzdeɪ, ænd fˈaɪɚd ɪt fɔːɹ fˈoːɹtiːn ˈaʊɚz."  # noqa: RUF001
RATE = 16_000
_PIPER_RATE = 22_050


@cache
def _session(model: Path) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def outputs_of(model: Path, feeds: Feeds) -> Feeds:
    """Runs a model whose results are another's inputs."""
    session = _session(model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def tokens(repository: str, batch: int, length: int) -> np.ndarray:
    """Returns rows of a tokenizer's ids for the text. Each row begins one word later than the one before."""
    tokenizer = Tokenizer.from_file(str(from_hub(repository, "tokenizer.json"))).compile()
    texts = [" ".join(TEXT.split()[row:] * 4) for row in range(batch)]
    return np.array([tokenizer.encode(text, padding=None, truncation=Truncation(length)).ids for text in texts])


def page(batch: int, height: int, width: int, letters: int = 18) -> np.ndarray:
    """Returns pictures of printed text, with the shape [batch, 3, height, width] and values from 0 to 1."""
    pictures, font = [], ImageFont.load_default(letters)
    for number in range(batch):
        picture = Image.new("RGB", (width, height), (250, 246, 235))
        for line, top in enumerate(range(letters // 4, height - letters, 2 * letters)):
            words = TEXT.split()[(number + 5 * line) % 30 :]
            ImageDraw.Draw(picture).text((8, top), " ".join(words), (20, 25, 60), font)
        pictures.append(np.asarray(picture, np.float32).transpose(2, 0, 1) / 255)
    return np.stack(pictures)


def piper_feeds(phonemes: str, slowness: float = 1) -> Feeds:
    """Returns Piper's inputs. Both scales of its noise are zero, so its random operators have no effect."""
    table = json.loads(from_hub(PIPER, f"{PIPER_VOICE}.json").read_bytes())["phoneme_id_map"]
    ids = [number for symbol in f"^{phonemes}" for number in table[symbol] + table["_"]] + table["$"]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, slowness, 0])}


@cache
def speech(phonemes: str = PHONEMES, rate: int = RATE) -> np.ndarray:
    """Returns the phonemes as Piper speaks them."""
    sound = outputs_of(from_hub(PIPER, PIPER_VOICE), piper_feeds(phonemes))["output"].ravel()
    return np.interp(np.arange(0, sound.size, _PIPER_RATE / rate), np.arange(sound.size), sound).astype(np.float32)


def clips(count: int, length: int, rate: int = RATE) -> np.ndarray:
    """Returns consecutive pieces of speech, with the shape [count, length]."""
    return np.resize(speech(rate=rate), (count, length))


def chord(length: int, rate: int, lowest: float) -> np.ndarray:
    """Returns a major chord with overtones, which is struck twice a second."""
    time = np.arange(length) / rate
    partials = [np.sin(2 * np.pi * lowest * 2 ** (step / 12) * k * time) / k for step in (0, 4, 7) for k in (1, 2, 3)]
    return (sum(partials) * np.exp(-6 * (time % 0.5)) / 6).astype(np.float32)


def whisper_features(sound: np.ndarray) -> np.ndarray:
    """Approximates Whisper's input: the logarithm of the power in 80 mel bands, for 30 seconds of sound."""
    energies = band_energies(np.pad(sound, (200, 30 * RATE + 40 - sound.size)), 80)
    levels = np.log10(np.maximum(energies / 40, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)
