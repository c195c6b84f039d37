"""Word splicing: replace spans of words in a clip, in both features and text, with spans from other clips.

The sentence differs each time that the clip is sampled, so the model cannot memorize it and must use the audio.
"""

import itertools
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_ft.data.recording import Recording, Segment
from asr_ft.models.batch import TrainingSample
from asr_ft.models.whisper.alignment import AlignedWord
from asr_ft.models.whisper.alignment_cache import CachedAligner
from asr_ft.models.whisper.features import FRAMES_PER_S
from asr_ft.models.whisper.label_length import WINDOW_S
from asr_ft.models.whisper.prompt import WhisperPromptBuilder
from asr_ft.models.whisper.spec_augment import PADDING_FRAMES
from asr_ft.runtime.distributed import map_across_ranks
from asr_ft.text.terms import contains_term, split_context

MAX_SPAN_WORDS = 3
SWAP_PROBABILITY = 0.4
# Splicing lengthens a clip by at most this factor, which the memory planner accounts for.
MAX_LENGTH_FACTOR = 1.3
# Cross-attention peaks with this delay after a word's onset.
ALIGNMENT_LAG_S = 0.07
# A word boundary moves to the frame of lowest energy within this distance of its aligned time.
BOUNDARY_SEARCH_FRAMES = 4

type ClipKey = tuple[Path, float | None, str]
"""A window's audio path, offset and text, which its augmented copies share."""


@dataclass(frozen=True, kw_only=True)
class SplicedSample(TrainingSample):
    original_window: Recording
    """The window before splicing, by whose length the batch was scheduled."""


class _WordSpan(NamedTuple):
    text: str
    mel: Tensor

    @property
    def surface_form(self) -> tuple[bool, bool, list[str]]:
        """The leading space, capitalization and punctuation. A swap preserves them, or they would be label noise."""
        punctuation = [
            character
            for character in self.text
            if unicodedata.category(character).startswith("P") and character not in "'’-"
        ]
        return self.text[0] == " ", self.text.lstrip()[0].isupper(), punctuation


@dataclass(frozen=True)
class WordSplicer:
    splice_probability: float
    prompt_builder: WhisperPromptBuilder
    words_by_clip: Mapping[ClipKey, Sequence[AlignedWord]]
    """The forced alignment of each window that has exactly one segment."""

    @classmethod
    def from_windows(
        cls, windows: Sequence[Recording], cached_aligner: CachedAligner, splice_probability: float
    ) -> WordSplicer:
        clips = [window for window in windows if len(window.segments) == 1 and not window.effects]
        alignments = map_across_ranks(cached_aligner.align_clips, clips)
        words_by_clip = dict(zip(map(_get_clip_key, clips), alignments, strict=True))
        return cls(splice_probability, cached_aligner.aligner.window_encoder.prompt_builder, words_by_clip)

    def __call__(self, sample: TrainingSample, sample_donor: Callable[[], TrainingSample]) -> TrainingSample:
        """With `splice_probability`, return `sample` with spans from the samples that `sample_donor` returns."""
        window = sample.window
        mel = sample.features["mel"]
        max_duration_s = MAX_LENGTH_FACTOR * window.known_duration_s
        if sample.rng.random() >= self.splice_probability or max_duration_s > WINDOW_S:
            return sample
        words = self._split_into_words(sample)
        if not words:
            return sample
        max_added_frames = max_duration_s * FRAMES_PER_S - mel.shape[1]
        spliced_span, donor_terms = self._swap_spans(sample, words, sample_donor, max_added_frames)
        segments = (Segment(spliced_span.text.strip()),)
        if not self.prompt_builder.can_fit_label(segments):
            return sample
        trailing_mel = mel[:, sum(word.mel.shape[1] for word in words) :]
        spliced_mel = torch.cat([spliced_span.mel.clamp(min=float(mel.min())), trailing_mel], dim=1)
        spliced_window = replace(
            window,
            segments=segments,
            context=tuple(dict.fromkeys([*donor_terms, *window.context])),
            duration_s=spliced_mel.shape[1] / FRAMES_PER_S,
        )
        return SplicedSample(
            spliced_window, {"mel": spliced_mel}, sample.rng, is_training=sample.is_training, original_window=window
        )

    def _swap_spans(
        self,
        sample: TrainingSample,
        words: Sequence[_WordSpan],
        sample_donor: Callable[[], TrainingSample],
        max_added_frames: float,
    ) -> tuple[_WordSpan, list[str]]:
        """Return the concatenated `words` of `sample` with random spans swapped, and the donors' hotwords in them."""
        rng = sample.rng
        spans = []
        donor_terms: list[str] = []
        while words:
            word_count = min(len(words), int(rng.integers(MAX_SPAN_WORDS)) + 1)
            span = _concatenate_spans(words[:word_count])
            words = words[word_count:]
            spans.append(span)
            if rng.random() >= SWAP_PROBABILITY:
                continue
            donor = sample_donor()
            donor_words = self._split_into_words(donor)
            if not donor_words:
                continue
            start_index = int(rng.integers(max(len(donor_words) - word_count, 0) + 1))
            donor_span = _concatenate_spans(donor_words[start_index : start_index + word_count])
            added_frames = donor_span.mel.shape[1] - span.mel.shape[1]
            if (
                donor.window.language == sample.window.language
                and donor_span.surface_form == span.surface_form
                and added_frames <= max_added_frames
            ):
                spans[-1] = donor_span
                max_added_frames -= added_frames
                terms, _ = split_context(donor.window.context)
                donor_terms += [term for term in terms if contains_term(term, donor_span.text)]
        return _concatenate_spans(spans), donor_terms

    def _split_into_words(self, sample: TrainingSample) -> list[_WordSpan]:
        """Return one span per word of `sample`, contiguous from its first frame.

        The list is empty if the clip has no alignment, or if the alignment leaves a word without frames.
        """
        words = self.words_by_clip.get(_get_clip_key(sample.window))
        if not words:
            return []
        mel = sample.features["mel"][:, :-PADDING_FRAMES]
        speed = sample.window.effects.speed if sample.window.effects else 1.0
        smoothed_levels = F.avg_pool1d(mel.float().mean(dim=0)[None], 3, 1, 1, count_include_pad=False)[0]
        boundaries = [0]
        for word in words:
            aligned_frame = round((word.end_s - ALIGNMENT_LAG_S) / speed * FRAMES_PER_S)
            search_start = max(aligned_frame - BOUNDARY_SEARCH_FRAMES, boundaries[-1] + 1)
            candidate_levels = smoothed_levels[search_start : aligned_frame + BOUNDARY_SEARCH_FRAMES + 1]
            if not len(candidate_levels):
                return []
            boundaries.append(search_start + int(candidate_levels.argmin()))
        frame_ranges = itertools.pairwise(boundaries)
        return [_WordSpan(word.text, mel[:, start:end]) for word, (start, end) in zip(words, frame_ranges, strict=True)]


def _get_clip_key(window: Recording) -> ClipKey:
    return window.audio_path, window.offset_s, window.text


def _concatenate_spans(spans: Sequence[_WordSpan]) -> _WordSpan:
    return _WordSpan("".join(span.text for span in spans), torch.cat([span.mel for span in spans], dim=1))
