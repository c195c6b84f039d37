"""TTS audio samples for the report: the reference recording of a sentence, and each model's synthesis of it."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass

import soxr

from asr_ft.audio.decode import Samples
from asr_ft.audio.encode import encode_mp3
from asr_ft.data.audio_loader import try_load_waveforms
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError

SAMPLE_RATE = 44_100
BIT_RATE = 96_000


@dataclass(frozen=True)
class AudioComparison:
    reference: Recording
    synthesized: Mapping[str, tuple[Samples, int]]
    """The waveform and sample rate of each model's output, by model name."""

    def encode_clips(self) -> dict[str, str]:
        """Return each clip as base64-encoded MP3, by name. The reference is omitted if it cannot be decoded."""
        (reference_waveform,) = try_load_waveforms([self.reference], SAMPLE_RATE)
        waveforms = {} if isinstance(reference_waveform, UserError) else {"recorded": reference_waveform}
        for name, (waveform, sample_rate) in self.synthesized.items():
            waveforms[name] = soxr.resample(waveform, sample_rate, SAMPLE_RATE)
        return {
            name: base64.b64encode(encode_mp3(waveform, SAMPLE_RATE, BIT_RATE)).decode()
            for name, waveform in waveforms.items()
        }
