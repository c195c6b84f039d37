"""Generate and write test audio."""

import json

import av
import numpy as np

from asr_ft.testing.synthetic import SAMPLE_RATE, write_wav


def generate_sine(duration_s, frequency_hz=440, sample_rate=SAMPLE_RATE):
    indices = np.arange(round(duration_s * sample_rate))
    return (0.3 * np.sin(2 * np.pi * frequency_hz * indices / sample_rate)).astype(np.float32)


def write_labeled_audio(directory, name, samples, **label):
    """Write `name`.wav and `name`.json, and return the path of the audio."""
    directory.mkdir(parents=True, exist_ok=True)
    write_wav(directory / f"{name}.wav", samples)
    (directory / f"{name}.json").write_text(json.dumps({"audio_path": f"{name}.wav", **label}), encoding="utf-8")
    return directory / f"{name}.wav"


def write_encoded_audio(path, samples, sample_rate, codec, layout="mono"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=sample_rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (stream.channels, 1)), "fltp", layout)
        frame.rate = sample_rate
        frame.pts = 0
        container.mux(stream.encode(frame) + stream.encode(None))
