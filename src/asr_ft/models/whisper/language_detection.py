"""Detect the languages of training recordings."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from asr_ft.audio.decode import Samples
from asr_ft.audio.energy_vad import split_at_pauses
from asr_ft.audio.vad import select_language_sample
from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.recording import Recording
from asr_ft.models.whisper.label_length import WINDOW_S
from asr_ft.models.whisper.window_encoder import WindowEncoder
from asr_ft.progress import track_progress
from asr_ft.runtime.distributed import map_across_ranks

log = logging.getLogger(__name__)

DETECTION_BATCH_SIZE = 8
PRIOR_ITERATION_COUNT = 8


@dataclass(frozen=True)
class LanguageDetector:
    """Detects languages with the recordings sharded across ranks, so every rank must call its methods."""

    window_encoder: WindowEncoder
    use_vad: bool

    def detect_languages(self, recordings: Sequence[Recording]) -> list[str]:
        """Return the most probable language of each of `recordings`, under a prior estimated from all of them by EM.

        Without the prior, a small model misclassifies accented speech.
        """
        if not recordings or not self.window_encoder.prompt_builder.language_ids:
            return ["en"] * len(recordings)
        log_probs = self._gather_log_probs(recordings)
        log_prior = torch.zeros(log_probs.shape[1])
        for _ in range(PRIOR_ITERATION_COUNT):
            log_prior = (log_probs + log_prior).softmax(dim=1).mean(dim=0).log()
        languages = self.window_encoder.select_languages(log_probs + log_prior)
        summary = ", ".join(f"{code} ({count})" for code, count in Counter(languages).most_common())
        log.info("Detected languages: %s. Set model.language to override them.", summary)
        return languages

    def detect_corpus_language(self, recordings: Sequence[Recording]) -> str:
        """Return the single language with the highest joint probability for `recordings`."""
        if not self.window_encoder.prompt_builder.language_ids:
            return "en"
        (language,) = self.window_encoder.select_languages(self._gather_log_probs(recordings).sum(dim=0, keepdim=True))
        return language

    def _gather_log_probs(self, recordings: Sequence[Recording]) -> Tensor:
        return torch.tensor(map_across_ranks(self._compute_log_probs, recordings))

    def _compute_log_probs(self, recordings: Sequence[Recording]) -> list[list[float]]:
        """Return the language log probabilities of each of `recordings`.

        A recording without speech gets a uniform distribution, so the corpus prior decides its language.
        """
        language_count = len(self.window_encoder.prompt_builder.language_ids)
        log_probs = [[-math.log(language_count)] * language_count for _ in recordings]
        waveforms = load_waveforms(recordings, self.window_encoder.extractor.sampling_rate)
        tracked_recordings = track_progress(recordings, "Detecting languages", unit="recordings")
        excerpts = (self._select_excerpt(*pair) for pair in zip(tracked_recordings, waveforms, strict=True))
        speech_excerpts = ((index, excerpt) for index, excerpt in enumerate(excerpts) if excerpt is not None)
        for batch in itertools.batched(speech_excerpts, DETECTION_BATCH_SIZE, strict=False):
            batch_log_probs = self.window_encoder.compute_language_log_probs([excerpt for _, excerpt in batch])
            for (index, _), excerpt_log_probs in zip(batch, batch_log_probs.tolist(), strict=True):
                log_probs[index] = excerpt_log_probs
        return log_probs

    def _select_excerpt(self, recording: Recording, samples: Samples) -> Samples | None:
        """Return a window of speech from the first segment of `recording` onward, or None if there is no speech."""
        sample_rate = self.window_encoder.extractor.sampling_rate
        start_s = min((segment.start_s or 0 for segment in recording.segments), default=0)
        chunks = split_at_pauses([samples[round(start_s * sample_rate) :]], sample_rate, WINDOW_S)
        return select_language_sample(chunks, sample_rate, self.use_vad)
