"""Cut long recordings into windows or utterances at segment boundaries, so that no word is split."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from asr_ft.data.recording import Recording, Segment
from asr_ft.text.sound_tags import strip_sound_tags

type LengthPredicate = Callable[[Sequence[Segment]], bool]

# An overlap of two segments up to this duration is timing inaccuracy, not overlapping speech.
OVERLAP_TOLERANCE_S = 0.1


def group_overlapping_segments(recording: Recording) -> list[list[Segment]]:
    """Group the overlapping segments of `recording`, sorted by start time. Audio can be cut only between groups."""
    groups: list[list[Segment]] = []
    max_end_s = 0.0
    for segment in sorted(recording.segments, key=recording.get_segment_bounds):
        start_s, end_s = recording.get_segment_bounds(segment)
        if not groups or start_s >= max_end_s:
            groups.append([])
        groups[-1].append(segment)
        max_end_s = max(max_end_s, end_s)
    return groups


def cut_into_windows(
    recording: Recording, max_window_s: float, fits_decoder: LengthPredicate = lambda _: True
) -> list[Recording]:
    """Cut `recording` into windows of at most `max_window_s` whose segments satisfy `fits_decoder`.

    A group of overlapping segments is never split, so a group that violates a limit is returned as a window that
    violates it. Silence that fits in no window is dropped.
    """
    if recording.known_duration_s <= max_window_s and fits_decoder(recording.segments):
        return [recording]
    if not recording.segments:
        return [_create_window(recording, [], 0.0, max_window_s)]
    segment_groups = _pack_segments(recording, max_window_s, fits_decoder)
    bounds = [get_time_bounds(recording, segments) for segments in segment_groups]
    windows = []
    for index, (start_s, end_s) in enumerate(bounds):
        # Cut in the middle of each pause. If the window is then too long, both margins shrink by the same factor.
        left_margin_s = start_s
        if index > 0:
            _, previous_end_s = bounds[index - 1]
            left_margin_s = (start_s - previous_end_s) / 2
        right_margin_s = recording.known_duration_s - end_s
        if index + 1 < len(bounds):
            next_start_s, _ = bounds[index + 1]
            right_margin_s = (next_start_s - end_s) / 2
        total_margin_s = left_margin_s + right_margin_s
        max_margin_s = max(max_window_s - (end_s - start_s), 0)
        margin_scale = min(1.0, max_margin_s / total_margin_s) if total_margin_s else 0.0
        window_start_s = start_s - left_margin_s * margin_scale
        window_end_s = end_s + right_margin_s * margin_scale
        windows.append(_create_window(recording, segment_groups[index], window_start_s, window_end_s))
    return windows


def _pack_segments(recording: Recording, max_window_s: float, fits_decoder: LengthPredicate) -> list[list[Segment]]:
    """Return the segments of each window, by greedily merging consecutive groups of overlapping segments."""
    first_group, *remaining_groups = group_overlapping_segments(recording)
    segment_groups = [first_group]
    for group in remaining_groups:
        merged_group = segment_groups[-1] + group
        start_s, end_s = get_time_bounds(recording, merged_group)
        if end_s - start_s <= max_window_s and fits_decoder(merged_group):
            segment_groups[-1] = merged_group
        else:
            segment_groups.append(group)
    return segment_groups


def extract_utterances(recording: Recording) -> list[Recording]:
    """Return one recording for each segment of `recording` that contains words and overlaps no other such segment."""
    speech_segments = [segment for segment in recording.segments if strip_sound_tags(segment.text).strip()]
    speech_segments.sort(key=recording.get_segment_bounds)
    bounds = [get_time_bounds(recording, [segment]) for segment in speech_segments]
    utterances = []
    max_end_s = 0.0
    for index, segment in enumerate(speech_segments):
        start_s, end_s = bounds[index]
        next_start_s = bounds[index + 1][0] if index + 1 < len(bounds) else math.inf
        overlap_s = max(max_end_s - start_s, end_s - next_start_s)
        if end_s > start_s and overlap_s <= OVERLAP_TOLERANCE_S:
            window = _create_window(recording, [], start_s, end_s) if recording.has_timestamps else recording
            text = " ".join(segment.text.split())
            utterances.append(replace(window, segments=(Segment(text, speaker=segment.speaker),), context=()))
        max_end_s = max(max_end_s, end_s)
    return utterances


def get_time_bounds(recording: Recording, segments: Sequence[Segment]) -> tuple[float, float]:
    """Return the earliest start and the latest end of `segments`, clamped to the duration of `recording`."""
    starts_s, ends_s = zip(*map(recording.get_segment_bounds, segments), strict=True)
    return min(*starts_s, recording.known_duration_s), min(max(ends_s), recording.known_duration_s)


def _create_window(recording: Recording, segments: Sequence[Segment], start_s: float, end_s: float) -> Recording:
    """Return the range of `recording` from `start_s` to `end_s`, with the times of `segments` relative to it."""

    def shift_segment(segment: Segment) -> Segment:
        if segment.start_s is None:
            return segment
        segment_start_s, segment_end_s = get_time_bounds(recording, [segment])
        return replace(segment, start_s=segment_start_s - start_s, end_s=segment_end_s - start_s)

    return replace(
        recording,
        segments=tuple(map(shift_segment, segments)),
        offset_s=(recording.offset_s or 0) + start_s,
        duration_s=round(end_s - start_s, 6),
    )
