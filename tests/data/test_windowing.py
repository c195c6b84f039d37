"""Cutting long recordings into windows."""

import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment
from asr_ft.data.windowing import cut_into_windows, get_time_bounds, group_overlapping_segments

MAX_WINDOW_S = 30
MAX_SEGMENTS = 4
TOLERANCE_S = 1e-5


def make_recording(spans, trailing_silence_s):
    """Return a recording with one uniquely named segment for each start and duration in `spans`."""
    segments = tuple(
        Segment(str(index), start_s, start_s + duration_s) for index, (start_s, duration_s) in enumerate(spans)
    )
    duration_s = max(segment.end_s for segment in segments) + trailing_silence_s
    return Recording(Path("a.wav"), segments, duration_s=duration_s)


def cut_with_limits(recording):
    return cut_into_windows(recording, MAX_WINDOW_S, lambda segments: len(segments) <= MAX_SEGMENTS)


SPANS = st.lists(st.tuples(st.floats(0, 200), st.floats(0.1, 25)), min_size=1, max_size=20)
RECORDINGS = st.builds(make_recording, SPANS, st.floats(0, 60))


@given(RECORDINGS)
def test_cut_into_windows_keeps_each_segment_once_at_its_time(recording):
    starts_s = {segment.text: segment.start_s for segment in recording.segments}
    windows = cut_with_limits(recording)
    assert sorted(segment.text for window in windows for segment in window.segments) == sorted(starts_s)
    for window in windows:
        for segment in window.segments:
            assert segment.start_s + (window.offset_s or 0) == pytest.approx(starts_s[segment.text], abs=TOLERANCE_S)
            assert -TOLERANCE_S <= segment.start_s <= segment.end_s <= window.known_duration_s + TOLERANCE_S


@given(RECORDINGS)
def test_cut_into_windows_exceeds_limits_only_for_one_overlap_group(recording):
    for window in cut_with_limits(recording):
        has_too_many_segments = len(window.segments) > MAX_SEGMENTS
        if window.known_duration_s > MAX_WINDOW_S or has_too_many_segments:
            start_s, end_s = get_time_bounds(window, window.segments)
            assert len(group_overlapping_segments(window)) == 1
            assert end_s - start_s > MAX_WINDOW_S - TOLERANCE_S or has_too_many_segments


@given(RECORDINGS)
def test_cut_into_windows_returns_disjoint_windows(recording):
    for window, next_window in itertools.pairwise(cut_with_limits(recording)):
        assert window.offset_s + window.known_duration_s <= next_window.offset_s + TOLERANCE_S
