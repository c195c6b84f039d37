"""The automatic holdout split."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment
from asr_ft.data.splitting import split_holdout
from tests.data.helpers import build_metadata, make_clip

SPEAKER_COUNTS = st.integers(1, 40)
SEEDS = st.integers(0, 99)
MEETINGS = [Recording(Path(name), (Segment("text", 0, 1, 0),), duration_s=3600) for name in "abcd"]


def make_clips(speaker_count):
    """Return 240 clips of 10 s, two in each file."""
    return [
        make_clip(str(file_index), f"speaker {file_index % speaker_count}", offset_s)
        for file_index in range(120)
        for offset_s in (0, 10)
    ]


def split_clips(clips, seed):
    return split_holdout(clips, build_metadata(clips), target_s=240, seed=seed)


def collect_speakers(recordings):
    return {speaker for recording in recordings for speaker in recording.get_global_speaker_ids()}


@given(SPEAKER_COUNTS, SEEDS)
def test_split_holdout_partitions_files_near_target_duration(speaker_count, seed):
    train, held_out = split_clips(make_clips(speaker_count), seed)
    max_held_out_count = 36 if speaker_count > 6 else 80
    assert len(train) + len(held_out) == 240
    assert 16 <= len(held_out) <= max_held_out_count
    assert {clip.audio_path for clip in train}.isdisjoint(clip.audio_path for clip in held_out)


@given(SPEAKER_COUNTS, SEEDS)
def test_split_holdout_is_speaker_disjoint_with_three_or_more_speakers(speaker_count, seed):
    train, held_out = split_clips(make_clips(speaker_count), seed)
    assert collect_speakers(train).isdisjoint(collect_speakers(held_out)) == (speaker_count >= 3)


@given(SPEAKER_COUNTS, SEEDS)
def test_split_holdout_is_independent_of_order(speaker_count, seed):
    clips = make_clips(speaker_count)
    _, held_out = split_clips(clips, seed)
    _, reversed_held_out = split_clips(clips[::-1], seed)
    assert reversed_held_out == held_out[::-1]


@pytest.mark.parametrize(("max_holdout_s", "expected_count"), [(100, 10), (1000, 100)])
def test_split_holdout_selects_entire_speaker_only_within_limit(max_holdout_s, expected_count):
    clips = [make_clip(str(index), speaker=index % 4) for index in range(400)]
    _, held_out = split_holdout(clips, build_metadata(clips), target_s=100, seed=0, max_holdout_s=max_holdout_s)
    assert len(held_out) == expected_count


def test_split_holdout_selects_one_of_several_long_files():
    _, held_out = split_holdout(MEETINGS, build_metadata(MEETINGS), target_s=1440, seed=0)
    assert len(held_out) == 1


def test_split_holdout_keeps_a_single_file_for_training():
    assert split_holdout(MEETINGS[:1], build_metadata(MEETINGS), target_s=360, seed=0) == (MEETINGS[:1], [])
