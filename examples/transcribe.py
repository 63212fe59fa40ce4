"""Writes down up to 30 seconds of English: `python transcribe.py ENCODER DECODER tokenizer.json speech.wav`.

ENCODER and DECODER are the bundles of Whisper-tiny.en, as docs/language-models.md compiles them. The sound has one
channel, and 16,000 samples of 16 bits a second.
"""

import runpy
import sys
import wave
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

RATE, WINDOW, HOP, BANDS = 16_000, 400, 160, 80
START, NO_TIMESTAMPS, END, CONTEXT = 50257, 50362, 50256, 448


def spectrogram(sound):
    """Returns the logarithm of the power in each band of Slaney's mel scale, which is linear up to 1 kHz."""
    padded = np.pad(np.pad(sound, (0, 30 * RATE - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP] * np.hanning(WINDOW + 1)[:-1]
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), BANDS + 2)
    edges, hertz = (
        np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27)),
        np.fft.rfftfreq(WINDOW, 1 / RATE),
    )
    bands = [np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(BANDS)]
    levels = np.log10(np.maximum(bands @ np.abs(np.fft.rfft(frames).T) ** 2, 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8)[None] / 4 + 1)


def decode(session, heard):
    """Yields the likeliest token, step by step. The session keeps the cache."""
    ids = [START, NO_TIMESTAMPS]
    for step in range(CONTEXT - len(ids)):
        feeds = {"input_ids": [ids], "encoder_hidden_states": heard, "use_cache_branch": [step > 0]}
        ids = [int(session.run(["logits"], feeds)[0][0, -1].argmax())]
        if ids == [END]:
            return
        yield ids[0]


def main(encoder_folder, decoder_folder, tokenizer, file):
    encoder, decoder = (runpy.run_path(Path(x, "model.py"))["Model"](x) for x in (encoder_folder, decoder_folder))
    with wave.open(file) as audio:
        if (audio.getnchannels(), audio.getsampwidth(), audio.getframerate()) != (
            1,
            2,
            RATE,
        ) or audio.getnframes() > 30 * RATE:
            sys.exit(f"{file} must be at most 30 seconds of one channel, with {RATE} samples of 16 bits a second.")
        sound = np.frombuffer(audio.readframes(audio.getnframes()), "<i2") / 32768
    (heard,) = encoder.run(["last_hidden_state"], {"input_features": spectrogram(sound)})
    with decoder.session() as session:
        print(Tokenizer.from_file(tokenizer).compile().decode(list(decode(session, heard))).strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
