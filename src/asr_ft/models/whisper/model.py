"""Whisper with loaded weights: feature extraction, the training forward pass, language detection and transcription."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from asr_ft.audio.decode import Samples
from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.feature_cache import Features
from asr_ft.data.recording import Recording
from asr_ft.models.asr import ASRModel
from asr_ft.models.protocols import Splicer
from asr_ft.models.task import ASRRunner, TaskInput
from asr_ft.models.whisper import padding_subsampling
from asr_ft.models.whisper.alignment import ForcedAligner
from asr_ft.models.whisper.alignment_cache import CachedAligner
from asr_ft.models.whisper.attention import patch_training_attention
from asr_ft.models.whisper.collator import WhisperBatch
from asr_ft.models.whisper.features import compute_log_mels
from asr_ft.models.whisper.generation_config import check_upstream_generation
from asr_ft.models.whisper.language_detection import LanguageDetector
from asr_ft.models.whisper.long_form import WhisperTask
from asr_ft.models.whisper.runner import WhisperRunner
from asr_ft.models.whisper.window_encoder import WindowEncoder
from asr_ft.models.whisper.windowing import WindowBuilder
from asr_ft.models.whisper.word_splicing import WordSplicer

if TYPE_CHECKING:
    from asr_ft.models.whisper.spec import WhisperSpec  # noqa: F401

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class WhisperModel(ASRModel["WhisperSpec", WhisperBatch]):
    """Implements SupportsLanguageDetection, SupportsWordSplicing and SupportsUpstreamGenerationCheck."""

    _truncated_context_hashes: set[int] = field(default_factory=set, repr=False)
    """Identifies the truncated contexts, across all copies that `with_module` returns."""

    @property
    def window_encoder(self) -> WindowEncoder:
        spec = self.spec
        return WindowEncoder(self.module, spec.extractor, spec.prompt_builder, spec.inference_subsampler)

    @property
    def needs_language_detection(self) -> bool:
        return not self.model_config.language and bool(self.spec.prompt_builder.language_ids)

    @torch.no_grad()
    def create_windows(self, recordings: Sequence[Recording]) -> list[Recording]:
        builder = WindowBuilder(self.window_encoder, self.model_config.vad)
        return builder.build_windows([self._resolve_language(recording) for recording in recordings])

    @torch.no_grad()
    def create_splicer(
        self,
        windows: Sequence[Recording],
        metadata_by_path: Mapping[Path, AudioMetadata],
        cache_directory: Path,
        preparation_version: int,
    ) -> Splicer | None:
        if not self.model_config.splice:
            return None
        aligner = ForcedAligner(self.window_encoder)
        if preparation_version > 1 and self.spec.inference_subsampler != padding_subsampling.FULL_PADDING:
            aligner = replace(aligner, subsampler=padding_subsampling.TRAINING_SUBSAMPLER)
        # Every rank has the same placement, except for the device index.
        placement = replace(self.placement, device=torch.device(self.placement.device.type))
        fingerprint = f"{self.spec.files.compute_fingerprint()} {placement} {self.get_extractor_fingerprint()}"
        cached_aligner = CachedAligner.from_directory(cache_directory, aligner, fingerprint, metadata_by_path)
        return WordSplicer.from_windows(windows, cached_aligner, self.model_config.splice)

    def get_extractor_fingerprint(self) -> str:
        return f"whisper log-mel 1 {self.spec.extractor.to_json_string()}"

    def extract_features(self, waveforms: Sequence[Samples]) -> list[Features]:
        device = self.module.device
        # On a CPU, single clips are faster: they need no padding, and their spectrograms fit the CPU cache.
        batches = [[samples] for samples in waveforms] if device.type == "cpu" else [waveforms]
        mels = [mel for batch in batches for mel in compute_log_mels(self.spec.extractor, batch, device)]
        return [{"mel": mel.half().contiguous()} for mel in mels]

    def patch_training_kernels(self) -> AbstractContextManager[object]:
        return patch_training_attention(self.module)

    def compute_hidden_states(self, batch: WhisperBatch) -> Tensor:
        backbone = self.module.model
        # Packed attention loops over the clips. On a GPU, its many small kernels would cost more than the padding.
        use_packing = batch.mel.device.type == "cpu"
        encoder_states = padding_subsampling.run_encoder(
            backbone.encoder, batch.mel, batch.positions, batch.key_bias, use_packing
        )
        return backbone.decoder(
            batch.decoder_input_ids, encoder_hidden_states=encoder_states, key_bias=batch.key_bias, use_cache=False
        ).last_hidden_state

    def check_upstream_generation(self) -> None:
        check_upstream_generation(self.module, self.spec.files.directory, self.spec.generation_config.is_multilingual)

    def detect_language(self, samples: Samples) -> str | None:
        if not self.needs_language_detection:
            return self.model_config.language
        window_encoder = self.window_encoder
        (language,) = window_encoder.select_languages(window_encoder.compute_language_log_probs([samples]))
        return language

    @torch.no_grad()
    def detect_closest_language(self, recordings: Sequence[Recording]) -> str:
        return LanguageDetector(self.window_encoder, self.model_config.vad).detect_corpus_language(recordings)

    def create_runner(self) -> WhisperRunner:
        return WhisperRunner(self)

    def create_task(self, runner: ASRRunner, task_input: TaskInput) -> WhisperTask:
        context = self.spec.prompt_builder.split_oversized_context(task_input.recording.context)
        self._warn_if_truncated(context)
        recording = replace(self._resolve_language(task_input.recording), context=context)
        return WhisperTask(runner, replace(task_input, recording=recording))

    def _resolve_language(self, recording: Recording) -> Recording:
        """Return `recording` with a Whisper language code. `recording.language` overrides `model.language`."""
        language = recording.language or self.model_config.language
        return replace(recording, language=language and self.spec.prompt_builder.resolve_language_code(language))

    def _warn_if_truncated(self, context: Sequence[str]) -> None:
        prompt_builder = self.spec.prompt_builder
        retained_terms = prompt_builder.truncate_context(context, prompt_builder.max_context_tokens)
        dropped_terms = context[len(retained_terms) :]
        if not dropped_terms or hash(context) in self._truncated_context_hashes:
            return
        self._truncated_context_hashes.add(hash(context))
        truncated_count = len(self._truncated_context_hashes)
        # Every recording may have a different context, so the warning is rate-limited to counts that are powers of 2.
        if truncated_count.bit_count() == 1:
            message = (
                "Whisper's prompt is limited to %d context tokens. Contexts truncated so far: %d. Dropped terms: %s"
            )
            log.warning(message, prompt_builder.max_context_tokens, truncated_count, ", ".join(dropped_terms))
