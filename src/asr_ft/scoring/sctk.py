"""Apply the STM markup of a reference to one hypothesis, as SCTK's `sclite -D` does."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from asr_ft.data.recording import Recording, Segment
from asr_ft.data.stm_markup import Alternative, StmSegment, TimeRange, join_alternatives
from asr_ft.scoring.alignment import sort_segments
from asr_ft.scoring.lattice import IgnoredSpan, Slot, find_best_path
from asr_ft.scoring.normalizers import Normalizer, tokenize_mixed_script
from asr_ft.text.scripts import join_texts

# Alternatives are normalized with their neighboring words, so that `twenty { five / six }` gives 25 or 26.
# The number of combinations grows exponentially, so a segment is split into groups with at most this many.
MAX_COMBINATIONS = 16


class ResolvedPair(NamedTuple):
    """Reference and hypothesis segments in time order, with alternatives selected and ignored words removed."""

    reference: list[Segment]
    hypothesis: list[Segment]
    omitted_tokens: list[str]
    """The optional reference tokens that the hypothesis omits."""


def has_choices(recording: Recording) -> bool:
    return any(isinstance(segment, StmSegment) and segment.choices for segment in recording.segments)


def resolve_markup(
    reference: Recording, hypothesis: Recording, ignored_ranges_s: Sequence[TimeRange], normalizer: Normalizer
) -> ResolvedPair:
    """Select the alternatives of `reference` that fit `hypothesis` best, and drop the words in `ignored_ranges_s`."""
    reference_segments = sort_segments(reference)
    hypothesis_segments = sort_segments(hypothesis)
    if not ignored_ranges_s and not has_choices(reference):
        return ResolvedPair(reference_segments, hypothesis_segments, [])
    hypothesis_segments = [segment for segment in hypothesis_segments if not _is_ignored(segment, ignored_ranges_s)]
    segment_tokens = [tokenize_mixed_script(normalizer(segment.text)) for segment in hypothesis_segments]
    groups_by_segment = [list(_expand_choices(segment)) for segment in reference_segments]
    timed_slots: list[tuple[float, Slot]] = [
        (segment.start_s or 0, [tokenize_mixed_script(normalizer(alternative.text)) for alternative in group])
        for segment, segment_groups in zip(reference_segments, groups_by_segment, strict=True)
        for group in segment_groups
    ]
    timed_slots += _find_ignored_spans(hypothesis_segments, segment_tokens, ignored_ranges_s)
    slots = [slot for _, slot in sorted(timed_slots, key=lambda timed_slot: timed_slot[0])]
    selections, ignored_indices = find_best_path(slots, [token for tokens in segment_tokens for token in tokens])

    pending_selections = iter(selections)
    selected_alternatives = [
        join_alternatives(group[next(pending_selections)] for group in segment_groups)
        for segment_groups in groups_by_segment
    ]
    return ResolvedPair(
        [
            replace(segment, text=alternative.text)
            for segment, alternative in zip(reference_segments, selected_alternatives, strict=True)
        ],
        list(_remove_tokens(hypothesis_segments, segment_tokens, ignored_indices)),
        [
            token
            for alternative in selected_alternatives
            for token in tokenize_mixed_script(normalizer(alternative.omitted_text))
        ],
    )


def _expand_choices(segment: Segment) -> Iterator[list[Alternative]]:
    """Yield all combinations of alternatives for each consecutive group of the choices in `segment`."""
    if not isinstance(segment, StmSegment) or not segment.choices:
        yield [Alternative(segment.text)]
        return
    combinations: list[Alternative] = [Alternative("")]
    for choice in segment.choices:
        if len(choice) > 1 and len(combinations) * len(choice) > MAX_COMBINATIONS:
            yield combinations
            combinations = [Alternative("")]
        combinations = [join_alternatives(pair) for pair in itertools.product(combinations, choice)]
    yield combinations


def _is_ignored(segment: Segment, ignored_ranges_s: Sequence[TimeRange]) -> bool:
    """Return whether `segment` lies in one of `ignored_ranges_s`. As in sclite, a single word counts by midpoint."""
    if segment.start_s is None or segment.end_s is None:
        return False
    start_s = segment.start_s
    end_s = segment.end_s
    if len(tokenize_mixed_script(segment.text)) == 1:
        midpoint_s = (start_s + end_s) / 2
        start_s = midpoint_s
        end_s = midpoint_s
    return any(range_start_s <= start_s and end_s <= range_end_s for range_start_s, range_end_s in ignored_ranges_s)


def _find_ignored_spans(
    segments: Sequence[Segment], segment_tokens: Sequence[list[str]], ignored_ranges_s: Sequence[TimeRange]
) -> Iterator[tuple[float, IgnoredSpan]]:
    """Yield the start of each of `ignored_ranges_s`, and the span of untimed tokens that may lie in it."""
    offsets = [0, *itertools.accumulate(map(len, segment_tokens))]
    bounds_s = [(segment.start_s or 0, math.inf if segment.end_s is None else segment.end_s) for segment in segments]
    for range_start_s, range_end_s in ignored_ranges_s:
        indices = [
            index
            for index, (start_s, end_s) in enumerate(bounds_s)
            if start_s < range_end_s and range_start_s < end_s and (len(segment_tokens[index]) > 1 or end_s == math.inf)
        ]
        if indices:
            yield range_start_s, IgnoredSpan(offsets[indices[0]], offsets[indices[-1] + 1])


def _remove_tokens(
    segments: Sequence[Segment], segment_tokens: Sequence[list[str]], removed_indices: set[int]
) -> Iterator[Segment]:
    token_indices = itertools.count()
    for segment, tokens in zip(segments, segment_tokens, strict=True):
        retained_tokens = [token for token in tokens if next(token_indices) not in removed_indices]
        yield segment if retained_tokens == tokens else replace(segment, text=join_texts(retained_tokens))
