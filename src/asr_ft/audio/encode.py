"""Encode mono samples as MP3 or 16-bit WAV files in memory."""

import io
import wave

import av

from asr_ft.audio.decode import Samples

MP3_BIT_RATE = 32_000


def encode_mp3(samples: Samples, sample_rate: int, bit_rate: int = MP3_BIT_RATE) -> bytes:
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as container:
        stream = container.add_stream("libmp3lame", rate=sample_rate, layout="mono", bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate = sample_rate
        container.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def encode_wav(samples: Samples, sample_rate: int) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setparams((1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes((samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return buffer.getvalue()
