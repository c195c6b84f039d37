"""Detecting audio that is in both the training set and the held-out set."""

from hypothesis import given
from hypothesis import strategies as st

from asr_ft.data.validation import find_leaks
from tests.data.helpers import build_metadata, make_clip

CLIP = st.builds(make_clip, st.sampled_from("ab"), offset_s=st.integers(0, 40), duration_s=st.integers(1, 20))


def get_covered_seconds(recording):
    return {(recording.audio_path, second) for second in range(*recording.get_file_range_s())}


@given(st.lists(CLIP), st.lists(CLIP))
def test_find_leaks_returns_overlaps_within_one_file(train, held_out):
    held_out_seconds = set().union(*map(get_covered_seconds, held_out))
    expected = {index for index, recording in enumerate(train) if get_covered_seconds(recording) & held_out_seconds}
    assert set(find_leaks(train, held_out, build_metadata(train + held_out))) == expected
