"""Reading STM files with SCTK markup into training labels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Segment, UserError
from asr_ft.data.stm_markup import parse_markup, subtract_ranges
from tests.support.label_files import STM_LINES_WITH_IGNORED_REGION, read_stm


def test_read_stm_excludes_the_audio_of_ignored_regions(tmp_path):
    parts = read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION, "inter_segment_gap 14 20 ignore_time_segment_in_scoring")
    assert [(part.offset_s, part.duration_s, part.segments[0].start_s) for part in parts] == [(0, 3, 0), (10, 4, 0)]


def test_read_stm_keeps_speech_that_overlaps_an_ignored_region(tmp_path):
    parts = read_stm(tmp_path, *STM_LINES_WITH_IGNORED_REGION, "wen 2 5 yes")
    assert [(part.duration_s, part.text) for part in parts] == [(5, "the pump is here yes"), (None, "and it works")]


def test_read_stm_strips_markup_from_training_text(tmp_path):
    (recording,) = read_stm(
        tmp_path, "mia 0 3 (%HESITATION) (so) { it's / it is } { @ / uh } {NOISE} this and/or that (laughs)"
    )
    assert recording.text == "so it's this and/or that"


def test_read_stm_returns_plain_segments_if_there_is_no_markup(tmp_path):
    (recording,) = read_stm(tmp_path, "mia 0 3 up  5% (as we said)")
    assert recording.segments == (Segment("up  5% (as we said)", 0, 3, "mia"),)


@pytest.mark.parametrize("text", ["{ a / b", "a / b }", "{" * 2000])
def test_read_stm_rejects_unbalanced_braces(tmp_path, text):
    with pytest.raises(UserError, match=r"line 2: text .* braces"):
        read_stm(tmp_path, "mia 0 1 fine", f"mia 1 2 {text}")


@given(st.text("ab {}/@()%", max_size=20))
def test_parse_markup_removes_all_braces_or_raises(text):
    try:
        plain_text, _ = parse_markup(text)
    except ValueError:
        assert "{" in text or "}" in text
    else:
        assert not {"{", "}"} & set(plain_text)


@given(*[st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)).map(sorted), max_size=4)] * 2)
def test_subtract_ranges_matches_set_difference(ranges, removed_ranges):
    def list_seconds(time_ranges):
        return [second for start, end in time_ranges for second in range(start, end)]

    expected = sorted(set(list_seconds(ranges)) - set(list_seconds(removed_ranges)))
    assert list_seconds(subtract_ranges(ranges, removed_ranges)) == expected
