"""VibeVoice-ASR with its weights: the frozen audio encoders, the projector and generation."""

from collections.abc import Generator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from asr_ft.audio.decode import Samples
from asr_ft.data.feature_cache import Features
from asr_ft.data.recording import Recording
from asr_ft.data.windowing import cut_into_windows
from asr_ft.models.speech_llm.model import SpeechLLM
from asr_ft.models.task import ASRRunner, TaskInput
from asr_ft.models.vibevoice.audio_encoder import AudioEncoder
from asr_ft.models.vibevoice.collator import VibeVoiceBatch
from asr_ft.models.vibevoice.long_form import VibeVoiceTask

if TYPE_CHECKING:
    from asr_ft.models.vibevoice.spec import VibeVoiceSpec  # noqa: F401


class VibeVoiceModel(SpeechLLM["VibeVoiceSpec", VibeVoiceBatch]):
    @cached_property
    def audio_encoder(self) -> AudioEncoder:
        return AudioEncoder(self.module.model, self.spec.processor.feature_extractor)

    def create_windows(self, recordings: Sequence[Recording]) -> list[Recording]:
        return [window for recording in recordings for window in cut_into_windows(recording, self.spec.max_window_s)]

    def get_extractor_fingerprint(self) -> str:
        return self.audio_encoder.compute_fingerprint()

    def extract_features(self, waveforms: Sequence[Samples]) -> list[Features]:
        return self.audio_encoder(waveforms)

    def extract_features_in_steps(self, waveform: Samples) -> Generator[None, None, Features]:
        (features,) = yield from self.audio_encoder.encode_in_steps([waveform])
        return features

    def project_audio(self, features: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
        """Project the mean acoustic latents, whereas the upstream model adds noise to them even in inference."""
        acoustic_latents = features["acoustic"].to(device, dtype)
        semantic_latents = features["semantic"].to(device, dtype)
        return self.module.model.multi_modal_projector(acoustic_latents, semantic_latents)

    def create_task(self, runner: ASRRunner, task_input: TaskInput) -> VibeVoiceTask:
        return VibeVoiceTask(runner, task_input)
