"""The base classes of the text-to-speech (TTS) families."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_ft.audio.decode import Samples
from asr_ft.audio.encode import encode_wav
from asr_ft.config.schema import SynthesisOptions
from asr_ft.files import write_atomic
from asr_ft.models.base import LoadedModel, ModelSpec
from asr_ft.models.batch import Batch


@dataclass(frozen=True)
class Speech:
    """The result of a synthesis."""

    samples: Samples
    sample_rate: int
    ran_away: bool = False
    """Whether generation reached the length limit before the model predicted the end."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, file: str | Path) -> None:
        """Write the samples to `file` as 16-bit WAV."""
        write_atomic(Path(file).expanduser(), encode_wav(self.samples, self.sample_rate))


@dataclass(frozen=True)
class VoicePrompt:
    """The reference audio for voice cloning, at the spec's `sample_rate`, and its optional transcript."""

    samples: Samples
    text: str | None


class TTSSpec(ModelSpec):
    task = "tts"
    supports_audio_only_prompt: bool
    """Whether a VoicePrompt can omit its text."""


class TTSModel[SpecT: TTSSpec, BatchT: Batch](LoadedModel[SpecT, BatchT]):
    @abstractmethod
    def synthesize(
        self,
        text: str,
        prompt: VoicePrompt | None,
        options: SynthesisOptions,
        compile_options: Mapping[str, Any] | None = None,
    ) -> Speech:
        """Synthesize `text`. The result is deterministic for a fixed `options.seed`.

        With `compile_options`, the most expensive submodule is compiled by `torch.compile` if it is not yet.
        """

    @abstractmethod
    def synthesize_batch(
        self, texts: Sequence[str], prompt_waveforms: Sequence[Samples | None], options: SynthesisOptions
    ) -> list[Speech]:
        """Synthesize `texts` as one batch, each with its audio-only voice prompt or None.

        Each result equals that of `synthesize`, except for floating-point rounding.
        """


type AnyTTSModel = TTSModel[TTSSpec, Any]
