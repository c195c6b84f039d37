"""Score hypothesis transcripts against their references, with every metric that the input supports."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rapidfuzz.distance import Levenshtein

from asr_ft.data.recording import Recording
from asr_ft.data.stm_markup import TimeRange, get_ignored_ranges, group_parts, join_parts
from asr_ft.scoring import diarization
from asr_ft.scoring.alignment import (
    EditOperation,
    NormalizedSegment,
    align_tokens,
    interpolate_token_times_s,
    map_edits_to_reference,
    normalize_by_speaker,
    normalize_segments,
    sort_segments,
)
from asr_ft.scoring.biasing import compute_biasing_counts
from asr_ft.scoring.metrics import METRIC_DISPLAY_NAMES, Ratio, serialize_ratio
from asr_ft.scoring.normalizers import Normalizer, select_normalizer, tokenize_mixed_script
from asr_ft.scoring.sctk import has_choices, resolve_markup
from asr_ft.text.repetition import count_repeated_suffix
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.terms import split_context

# The minimum gap between reference segments that counts as silence.
MIN_SILENCE_S = 5.0
EDGE_TOLERANCE_S = 0.5
_WORD_METRICS = ("wer", "mer", "cer", "b_wer", "u_wer", "hotword_recall", "false_alarms", "silence", "broken")


class AlignedPair:
    """A reference and its hypothesis, normalized and aligned token by token."""

    def __init__(self, reference: Recording, hypothesis: Recording, normalization: str) -> None:
        self.reference = reference
        self.hypothesis = hypothesis
        ends_s = [segment.end_s or 0 for recording in (reference, hypothesis) for segment in recording.segments]
        self.duration_s = reference.duration_s or hypothesis.duration_s or max(ends_s, default=0)
        # A part of a session lies between ignored regions, so only the entire session contains any.
        self.ignored_ranges_s = get_ignored_ranges(reference) if reference.offset_s is None else ()
        self.normalizer = Normalizer(normalization, reference.text, hypothesis.text)
        self.resolved_pair = resolve_markup(reference, hypothesis, self.ignored_ranges_s, self.normalizer)
        self.reference_segments = normalize_segments(self.resolved_pair.reference, self.normalizer, self.duration_s)
        self.hypothesis_segments = normalize_segments(self.resolved_pair.hypothesis, self.normalizer, self.duration_s)
        self.reference_tokens = [token for segment in self.reference_segments for token in segment.tokens]
        self.hypothesis_tokens = [token for segment in self.hypothesis_segments for token in segment.tokens]
        self.edits: list[EditOperation] = align_tokens(self.reference_tokens, self.hypothesis_tokens)
        hotwords, _ = split_context(reference.context)
        self.terms = {tuple(tokenize_mixed_script(self.normalizer(hotword))) for hotword in hotwords}
        self.terms.discard(())

    @property
    def default_reference_segments(self) -> list[NormalizedSegment]:
        """The reference with the first alternative of each STM choice, which is independent of the hypothesis."""
        if not has_choices(self.reference):
            return self.reference_segments
        return normalize_segments(sort_segments(self.reference), self.normalizer, self.duration_s)

    @property
    def has_speakers(self) -> bool:
        return self.reference.has_timestamps and any(segment.speaker is not None for segment in self.reference_segments)

    def get_edit_tokens(self, edit: EditOperation) -> tuple[str, str]:
        """Return the reference token and the hypothesis token of `edit`. A missing token is an empty string."""
        reference_token = "" if edit.reference_index is None else self.reference_tokens[edit.reference_index]
        hypothesis_token = "" if edit.hypothesis_index is None else self.hypothesis_tokens[edit.hypothesis_index]
        return reference_token, hypothesis_token

    def compute_error_counts(self) -> dict[str, Ratio]:
        """Return the counts of the metrics that do not depend on the hypothesis's speakers."""
        reference_words = _split_words(self.reference_segments)
        hypothesis_words = _split_words(self.hypothesis_segments)
        reference_characters = "".join(self.reference_tokens)
        hypothesis_characters = "".join(self.hypothesis_tokens)
        has_loop = count_repeated_suffix(self.hypothesis_tokens) and not count_repeated_suffix(self.reference_tokens)
        is_malformed = bool(self.hypothesis.flaws or has_loop)
        counts = {
            "wer": Ratio(Levenshtein.distance(reference_words, hypothesis_words), len(reference_words)),
            "mer": Ratio(sum(edit.is_error for edit in self.edits), len(self.reference_tokens)),
            "cer": Ratio(Levenshtein.distance(reference_characters, hypothesis_characters), len(reference_characters)),
            "silence": self._count_hallucinations(),
            "broken": Ratio(int(is_malformed), 1),
        }
        counts |= compute_biasing_counts(self.reference_tokens, self.hypothesis_tokens, self.edits, self.terms)
        if self.has_speakers:
            counts["overlap_wer"] = self._count_overlap_errors()
        return self._add_omitted_tokens(counts)

    def compute_speaker_counts(self) -> dict[str, Ratio]:
        reference_segments = normalize_by_speaker(self.resolved_pair.reference, self.normalizer, self.duration_s)
        hypothesis_segments = normalize_by_speaker(self.resolved_pair.hypothesis, self.normalizer, self.duration_s)
        counts = diarization.compute_diarization_counts(reference_segments, hypothesis_segments, self.ignored_ranges_s)
        return self._add_omitted_tokens(counts)

    def _add_omitted_tokens(self, counts: dict[str, Ratio]) -> dict[str, Ratio]:
        """Add the optional words that the hypothesis omits to the denominators of `counts`, as correct words."""
        omitted_tokens = self.resolved_pair.omitted_tokens
        if not omitted_tokens:
            return counts
        omitted_counts = dict.fromkeys(("wer", "mer", "u_wer", "cpwer", "tcpwer"), len(omitted_tokens))
        omitted_counts["cer"] = len("".join(omitted_tokens))
        return {
            name: Ratio(ratio.numerator, ratio.denominator + omitted_counts.get(name, 0))
            for name, ratio in counts.items()
        }

    def _count_hallucinations(self) -> Ratio:
        """Count the silences for which the hypothesis has text. A reference without tokens is one silence."""
        if not self.reference_tokens:
            return Ratio(int(bool(self.hypothesis_tokens)), 1)
        if not (self.reference.has_timestamps and self.hypothesis.has_timestamps):
            return Ratio(0, 0)
        silences_s = self._find_silences_s()
        text_segments = [segment for segment in self.hypothesis_segments if segment.tokens]
        hallucination_count = sum(
            any(start_s <= segment.start_s and segment.end_s <= end_s for segment in text_segments)
            for start_s, end_s in silences_s
        )
        return Ratio(hallucination_count, len(silences_s))

    def _find_silences_s(self) -> list[TimeRange]:
        """Return the reference's gaps of at least MIN_SILENCE_S, extended by EDGE_TOLERANCE_S on both sides."""
        speech_ranges_s = [(segment.start_s, segment.end_s) for segment in self.reference_segments if segment.tokens]
        ranges_s = sorted([*speech_ranges_s, *self.ignored_ranges_s])
        # An empty range at the end of the recording closes the last gap.
        ranges_s.append((self.duration_s, self.duration_s))
        silences_s = []
        max_end_s = 0.0
        for start_s, end_s in ranges_s:
            if start_s - max_end_s >= MIN_SILENCE_S:
                silences_s.append((max_end_s - EDGE_TOLERANCE_S, start_s + EDGE_TOLERANCE_S))
            max_end_s = max(max_end_s, end_s)
        return silences_s

    def _count_overlap_errors(self) -> Ratio:
        """Count the errors on the reference tokens whose interpolated time lies in overlapping speech."""
        intervals = diarization.find_overlap_intervals(self.reference_segments)
        boundaries_s = [boundary_s for interval in intervals for boundary_s in interval]
        # A time lies in an interval if an odd number of boundaries precede it.
        overlap_indices = {
            index
            for index, time_s in enumerate(interpolate_token_times_s(self.reference_segments))
            if bisect.bisect(boundaries_s, time_s) % 2
        }
        error_count = sum(
            edit.is_error and token_index in overlap_indices
            for edit, token_index in zip(self.edits, map_edits_to_reference(self.edits), strict=True)
        )
        return Ratio(error_count, len(overlap_indices))


def _sum_ratios(ratios: Sequence[Ratio]) -> Ratio:
    return Ratio(sum(ratio.numerator for ratio in ratios), sum(ratio.denominator for ratio in ratios))


def _split_words(segments: Sequence[NormalizedSegment]) -> list[str]:
    return [word for segment in segments for word in segment.text.split()]


@dataclass(frozen=True)
class Scores:
    """The metric counts of one model on a set of recordings."""

    normalization: str
    pairs: list[AlignedPair]
    counts: list[dict[str, Ratio]]
    """The counts of each of `pairs`, by metric name."""

    @cached_property
    def primary_metric(self) -> str:
        """The metric to report first. A script without spaces has no word boundaries, so it selects `mer`."""
        if not any(pair.reference_tokens for pair in self.pairs):
            return "der" if any("der" in pair_counts for pair_counts in self.counts) else "silence"
        texts = (segment.text for pair in self.pairs for segment in pair.reference_segments)
        return "mer" if any(UNSPACED_SCRIPT_PATTERN.search(text) for text in texts) else "wer"

    @cached_property
    def totals(self) -> dict[str, Ratio]:
        """The counts summed over all pairs, for the metrics that the input supports."""
        totals_by_metric = {name: _sum_ratios(self.get_counts(name)) for name in METRIC_DISPLAY_NAMES}
        excluded_names = {"mer"} if self.primary_metric != "mer" else set()
        if not any(pair.terms for pair in self.pairs):
            excluded_names.add("u_wer")
        if not any(diarization.find_overlap_intervals(pair.reference_segments) for pair in self.pairs):
            excluded_names.add("overlap_f1")
        if self.primary_metric == "der":
            excluded_names.update(_WORD_METRICS)
        return {
            name: ratio for name, ratio in totals_by_metric.items() if ratio.denominator and name not in excluded_names
        }

    def get_counts(self, name: str) -> list[Ratio]:
        """Return the counts of the metric `name` for each pair. They are zero where it does not apply."""
        return [pair_counts.get(name, Ratio(0, 0)) for pair_counts in self.counts]

    def get_rates(self) -> dict[str, float]:
        return {name: ratio.rate for name, ratio in self.totals.items()}

    def to_dict(self) -> dict[str, Any]:
        metadata = {"headline": self.primary_metric, "normalization": self.normalization, "recordings": len(self.pairs)}
        return {name: serialize_ratio(name, ratio) for name, ratio in self.totals.items()} | metadata


def compute_scores(
    references: Sequence[Recording],
    hypotheses: Sequence[Recording],
    normalization: str = "auto",
    score_diarization: bool | None = None,
) -> Scores:
    """Score each of `hypotheses` against the element of `references` with the same index.

    `score_diarization` enables the speaker metrics. If it is None, they are computed when the hypotheses have
    timestamps and speakers.
    """
    if normalization == "auto":
        normalization = select_normalizer([reference.text for reference in references])
    pairs = [AlignedPair(*recordings, normalization) for recordings in _join_sessions(references, hypotheses)]
    if score_diarization is None:
        score_diarization = any(_has_timed_speakers(hypothesis) for hypothesis in hypotheses)
    counts = []
    for pair in pairs:
        pair_counts = pair.compute_error_counts()
        if score_diarization and pair.has_speakers:
            pair_counts |= pair.compute_speaker_counts()
        counts.append(pair_counts)
    return Scores(normalization, pairs, counts)


def _has_timed_speakers(recording: Recording) -> bool:
    return recording.has_timestamps and any(segment.speaker is not None for segment in recording.segments)


def _join_sessions(
    references: Sequence[Recording], hypotheses: Sequence[Recording]
) -> Iterator[tuple[Recording, Recording]]:
    """Pair `references` with `hypotheses`, joining the parts of an STM session that share a full-file hypothesis."""
    pairs = list(zip(references, hypotheses, strict=True))
    for group in group_parts(references):
        hypothesis = hypotheses[group[0]]
        if hypothesis.offset_s is None and all(hypotheses[index] is hypothesis for index in group):
            yield join_parts([references[index] for index in group]), hypothesis
        else:
            yield from (pairs[index] for index in group)


def list_available_metrics(references: Sequence[Recording], normalization: str, score_diarization: bool) -> list[str]:
    """Return the names of the metrics that `compute_scores` can yield for `references`.

    A metric is available if it has a nonzero denominator when each reference is its own hypothesis.
    """
    return list(compute_scores(references, references, normalization, score_diarization).totals)
