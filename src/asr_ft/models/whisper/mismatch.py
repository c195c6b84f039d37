"""Verify the forced alignment of a long segment, to find where its text does not match its audio.

A token's likelihood alone would reject the dialects that the base model transcribes poorly. The score is therefore its
log likelihood ratio between the audio and the same audio reversed in time, which has the same voice and spectrum but
no words. The language model's prior cancels out, so text that is absent from the audio scores about 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from asr_ft.audio.decode import Samples
from asr_ft.audio.vad import MIN_REMOVED_S, Span, SpeechActivity
from asr_ft.data.recording import Segment
from asr_ft.models.whisper.alignment import ForcedAligner
from asr_ft.models.whisper.padding_subsampling import FULL_PADDING

# Log likelihood ratios, in nats, are clipped and then averaged over runs of tokens. A short run has more variance, so
# its threshold is lower.
MAX_TOKEN_LOG_RATIO = 5.0
MIN_MEAN_LOG_RATIO_BY_RUN_LENGTH = {24: -0.2, 64: 0.5}
# Extra text that resembles the correct text can score higher, but it is aligned to almost no audio. A run is also
# rejected if both its score and its duration are below these fractions of the segment's medians.
MIN_SCORE_FRACTION = 0.7
MIN_DURATION_FRACTION = 0.15
# Token durations are clipped to this value, so that pauses do not count toward the duration of a run.
MAX_TOKEN_DURATION_S = 0.5
# Text is missing where UNTRANSCRIBED_SPAN_TOKENS consecutive tokens span MAX_UNTRANSCRIBED_S of confident speech.
UNTRANSCRIBED_SPAN_TOKENS = 3
MAX_UNTRANSCRIBED_S = 4.0
# Ranges whose gap is below this duration are merged.
MERGE_DISTANCE_S = 10.0


class TokenScores(NamedTuple):
    starts_s: np.ndarray
    log_ratios: np.ndarray


@dataclass(frozen=True)
class MismatchDetector:
    """Finds the mismatches in one recording, whose waveform is `samples`."""

    aligner: ForcedAligner
    samples: Samples
    language: str | None
    activity: SpeechActivity | None
    """None if the VAD is disabled. Untranscribed speech is then detected only where it displaces other text."""

    def find_mismatches(self, segment: Segment, chunks: Sequence[Segment]) -> list[Span]:
        """Return the time ranges in which `chunks`, the result of splitting `segment`, do not match the audio."""
        assert segment.start_s is not None and segment.end_s is not None
        chunk_scores = [self._score_tokens(chunk) for chunk in chunks]
        scores = TokenScores(
            starts_s=np.concatenate([starts_s for starts_s, _ in chunk_scores]),
            log_ratios=np.concatenate([log_ratios for _, log_ratios in chunk_scores]),
        )
        ranges = []
        for run_length, threshold in MIN_MEAN_LOG_RATIO_BY_RUN_LENGTH.items():
            ranges += _find_extra_text(scores, segment.end_s, run_length, threshold)
        if self.activity:
            token_times_s = [segment.start_s, *scores.starts_s.tolist(), segment.end_s]
            ranges += _find_untranscribed_speech(token_times_s, self.activity)
        return _merge_ranges(ranges)

    def _score_tokens(self, chunk: Segment) -> TokenScores:
        """Return the aligned start time and the clipped log likelihood ratio of each token of `chunk`."""
        assert chunk.start_s is not None and chunk.end_s is not None
        window_encoder = self.aligner.window_encoder
        prompt_builder = window_encoder.prompt_builder
        sample_rate = window_encoder.extractor.sampling_rate
        samples = self.samples[round(chunk.start_s * sample_rate) : round(chunk.end_s * sample_rate)]
        mel, reversed_mel = window_encoder.compute_mels([samples, samples[::-1]], [0, 0])
        prompt_ids = prompt_builder.encode_prompt((), self.language, timestamps=False)
        text_ids = prompt_builder.encode_text(chunk.text)[: prompt_builder.max_length - len(prompt_ids)]
        gaps = self.activity.find_non_speech(MIN_REMOVED_S) if self.activity else []
        non_speech_spans = [(start_s - chunk.start_s, end_s - chunk.start_s) for start_s, end_s in gaps]
        starts_s, states = self.aligner.align_tokens(mel, prompt_ids, text_ids, non_speech_spans)
        reversed_states = window_encoder.module.model.decoder(
            torch.tensor([prompt_ids + text_ids], device=window_encoder.module.device),
            encoder_hidden_states=window_encoder.encode_mels([reversed_mel], FULL_PADDING).states,
            use_cache=False,
        ).last_hidden_state[0, len(prompt_ids) - 1 :]
        log_ratios = self._compute_log_probs(states, text_ids) - self._compute_log_probs(reversed_states, text_ids)
        return TokenScores(chunk.start_s + starts_s[:-1], log_ratios.clip(-MAX_TOKEN_LOG_RATIO, MAX_TOKEN_LOG_RATIO))

    def _compute_log_probs(self, states: torch.Tensor, text_ids: list[int]) -> np.ndarray:
        log_probs = self.aligner.window_encoder.module.proj_out(states[: len(text_ids)]).float().log_softmax(dim=-1)
        return log_probs[list(range(len(text_ids))), text_ids].cpu().numpy()


def _find_extra_text(scores: TokenScores, end_s: float, run_length: int, threshold: float) -> list[Span]:
    """Return the time range of each run of `run_length` tokens that is absent from the audio."""
    run_length = min(run_length, len(scores.log_ratios))
    run_scores = sliding_window_view(scores.log_ratios, run_length).mean(axis=1)
    starts_s = scores.starts_s[: len(run_scores)]
    ends_s = np.append(scores.starts_s, end_s)[run_length:]
    token_durations_s = np.diff(scores.starts_s, append=end_s).clip(max=MAX_TOKEN_DURATION_S)
    durations_s = sliding_window_view(token_durations_s, run_length).sum(axis=1)
    has_low_score = run_scores < MIN_SCORE_FRACTION * np.median(run_scores)
    is_compressed = durations_s < MIN_DURATION_FRACTION * np.median(durations_s)
    is_rejected = (run_scores < threshold) | (has_low_score & is_compressed)
    return list(zip(starts_s[is_rejected].tolist(), ends_s[is_rejected].tolist(), strict=True))


def _find_untranscribed_speech(token_times_s: Sequence[float], activity: SpeechActivity) -> list[Span]:
    stride = min(UNTRANSCRIBED_SPAN_TOKENS, len(token_times_s) - 1)
    speech_spans = np.reshape(activity.find_confident_speech(), (-1, 2))
    return [
        (start_s, end_s)
        for start_s, end_s in zip(token_times_s, token_times_s[stride:], strict=False)
        if np.diff(speech_spans.clip(start_s, end_s)).sum() >= MAX_UNTRANSCRIBED_S
    ]


def _merge_ranges(ranges: Sequence[Span]) -> list[Span]:
    merged_ranges: list[Span] = []
    for start_s, end_s in sorted(ranges):
        if merged_ranges and start_s - merged_ranges[-1][1] < MERGE_DISTANCE_S:
            merged_ranges[-1] = (merged_ranges[-1][0], max(merged_ranges[-1][1], end_s))
        else:
            merged_ranges.append((start_s, end_s))
    return merged_ranges
