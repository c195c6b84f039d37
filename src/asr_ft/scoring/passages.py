"""Split an aligned pair into short passages. The boundaries depend only on the reference, so models share them."""

import itertools
from dataclasses import dataclass

from asr_ft.scoring.alignment import EditOperation, align_tokens, interpolate_token_times_s, map_edits_to_reference
from asr_ft.scoring.metrics import Ratio
from asr_ft.scoring.scores import AlignedPair

MAX_UNSPLIT_DURATION_S = 30.0
MAX_PASSAGE_DURATION_S = 15.0
MAX_PASSAGE_TOKENS = 80
# Token times are interpolated, so a passage's time range is extended by this margin on both sides.
MARGIN_S = 1.5


@dataclass(frozen=True)
class Passage:
    """Consecutive edits of `pair`, with their time range in its recording."""

    pair: AlignedPair
    edits: list[EditOperation]
    start_s: float
    end_s: float

    @property
    def error_ratio(self) -> Ratio:
        error_count = sum(edit.is_error for edit in self.edits)
        reference_token_count = sum(edit.reference_index is not None for edit in self.edits)
        return Ratio(error_count, reference_token_count)


def split_into_passages(pair: AlignedPair) -> list[Passage]:
    """Partition the edits of `pair` into passages.

    A recording within MAX_UNSPLIT_DURATION_S and 2 * MAX_PASSAGE_TOKENS tokens is a single passage.
    """
    segments = pair.default_reference_segments
    tokens = [token for segment in segments for token in segment.tokens]
    duration_s = pair.reference.duration_s or 0
    if not tokens or (duration_s <= MAX_UNSPLIT_DURATION_S and len(tokens) <= 2 * MAX_PASSAGE_TOKENS):
        return [Passage(pair, pair.edits, 0, min(duration_s, MAX_UNSPLIT_DURATION_S))]
    times_s = interpolate_token_times_s(segments)
    spans = _find_token_spans(times_s, limit_duration=bool(duration_s))
    passage_indices = [index for index, (start, end) in enumerate(spans) for _ in range(start, end)]
    if tokens != pair.reference_tokens:
        # The hypothesis selected other STM alternatives. Their tokens join the passage of the tokens they replace.
        edits = align_tokens(tokens, pair.reference_tokens)
        passage_indices = [
            passage_indices[token_index]
            for edit, token_index in zip(edits, map_edits_to_reference(edits), strict=True)
            if edit.hypothesis_index is not None
        ]
        if not passage_indices:
            # If all selected alternatives are empty, the insertions belong to the first passage.
            passage_indices = [0]
    edits_by_passage: list[list[EditOperation]] = [[] for _ in spans]
    for edit, token_index in zip(pair.edits, map_edits_to_reference(pair.edits), strict=True):
        edits_by_passage[passage_indices[token_index]].append(edit)
    passages = []
    for edits, (start, end) in zip(edits_by_passage, spans, strict=True):
        start_s = max(0, min(times_s[start:end]) - MARGIN_S)
        end_s = min(duration_s, max(times_s[start:end]) + MARGIN_S)
        passages.append(Passage(pair, edits, start_s, end_s))
    return passages


def _find_token_spans(times_s: list[float], limit_duration: bool) -> list[tuple[int, int]]:
    """Return the start and end index of each passage, given the time of each token in `times_s`."""
    start_indices = [0]
    for index, time_s in enumerate(times_s):
        exceeds_duration = limit_duration and time_s - times_s[start_indices[-1]] > MAX_PASSAGE_DURATION_S
        if exceeds_duration or index - start_indices[-1] >= MAX_PASSAGE_TOKENS:
            start_indices.append(index)
    return list(itertools.pairwise([*start_indices, len(times_s)]))
