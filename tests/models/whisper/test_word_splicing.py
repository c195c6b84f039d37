"""Word splicing. Each word has a unique constant mel value, so the words can be read back from the features."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment
from asr_ft.audio.effects import Effects
from asr_ft.models.batch import TrainingSample
from asr_ft.models.whisper.alignment import AlignedWord
from asr_ft.models.whisper.word_splicing import ALIGNMENT_LAG_S, MAX_LENGTH_FACTOR, WordSplicer

VOCABULARY = ["We", "They", "ship", "test", "the", "valve", "a", "pump", "now,", "soon,", "today.", "again."]
ORIGINAL_TEXT = "We ship the valve now, today."
DONOR_TEXT = "They test a pump soon, again."
SILENCE_LEVEL = -1.0


class AlignedClip(NamedTuple):
    sample: TrainingSample
    words: list[AlignedWord]


def make_clip(text, frames_per_word, speed=1.0, **window_fields):
    levels = []
    words = []
    for word in text.split():
        levels += [VOCABULARY.index(word) + 1.0] * round(frames_per_word / speed) + [SILENCE_LEVEL] * 3
        words.append(AlignedWord(f" {word}", len(levels) * speed / 100 + ALIGNMENT_LAG_S))
    mel = torch.tensor(levels + [SILENCE_LEVEL] * 20).expand(80, -1)
    effects = Effects(0, speed) if speed != 1 else None
    window = Recording(Path(text), (Segment(text),), duration_s=mel.shape[1] / 100, effects=effects, **window_fields)
    return AlignedClip(TrainingSample(window, {"mel": mel}, None), words)


def splice_clips(prompt_builder, original, donor, seed, probability=1.0):
    words_by_clip = {(sample.window.audio_path, None, sample.window.text): words for sample, words in (original, donor)}
    splicer = WordSplicer(probability, prompt_builder, words_by_clip)
    return splicer(replace(original.sample, rng=np.random.default_rng(seed)), lambda: donor.sample)


def collect_spliced_texts(prompt_builder, frames_per_word=20, donor_language="en", probability=1.0):
    original = make_clip(ORIGINAL_TEXT, frames_per_word, language="en")
    donor = make_clip(DONOR_TEXT, frames_per_word, language=donor_language)
    return {splice_clips(prompt_builder, original, donor, seed, probability).window.text for seed in range(80)}


FRAMES_PER_WORD = st.integers(12, 60)
SPEEDS = st.sampled_from([0.8, 1.0, 1.2])
ORIGINALS = st.builds(make_clip, st.just(ORIGINAL_TEXT), FRAMES_PER_WORD, context=st.just(("valve",)))
DONORS = st.builds(make_clip, st.just(DONOR_TEXT), FRAMES_PER_WORD, SPEEDS, context=st.just(("pump, gasket",)))
SEEDS = st.integers(0, 1000)


@given(ORIGINALS, DONORS, SEEDS)
def test_splicer_text_matches_its_features(prompt_builder, original, donor, seed):
    sample = splice_clips(prompt_builder, original, donor, seed)
    levels = sample.features["mel"][0].tolist()
    words = [VOCABULARY[round(level) - 1] for level, _ in itertools.groupby(levels) if level != SILENCE_LEVEL]
    assert words == sample.window.text.split()
    assert levels[-1] == SILENCE_LEVEL


@given(ORIGINALS, DONORS, SEEDS)
def test_splicer_preserves_the_surface_form(prompt_builder, original, donor, seed):
    words = splice_clips(prompt_builder, original, donor, seed).window.text.split()
    assert [word[0].isupper() for word in words] == [True] + [False] * 5
    assert [word[-1] for word in words[-2:]] == [",", "."]


@given(ORIGINALS, DONORS, SEEDS)
def test_splicer_adds_the_hotwords_of_inserted_spans(prompt_builder, original, donor, seed):
    window = splice_clips(prompt_builder, original, donor, seed).window
    assert set(window.context) == {"valve"} | ({"pump"} & set(window.text.split()))


@given(ORIGINALS, DONORS, SEEDS)
def test_splicer_bounds_the_duration(prompt_builder, original, donor, seed):
    sample = splice_clips(prompt_builder, original, donor, seed)
    max_duration_s = MAX_LENGTH_FACTOR * original.sample.window.known_duration_s
    assert sample.features["mel"].shape[1] / 100 == sample.window.known_duration_s <= max_duration_s


def test_splicer_produces_varied_texts(prompt_builder):
    assert len(collect_spliced_texts(prompt_builder)) > 5


@pytest.mark.parametrize(
    "options",
    [{"probability": 0}, {"donor_language": "de"}, {"frames_per_word": 450}],
    ids=["disabled", "other-language", "long-clip"],
)
def test_splicer_leaves_an_ineligible_clip_unchanged(prompt_builder, options):
    assert collect_spliced_texts(prompt_builder, **options) == {ORIGINAL_TEXT}


def test_splicer_rejects_text_that_exceeds_the_decoder(prompt_builder, monkeypatch):
    monkeypatch.setattr(prompt_builder, "max_length", 8)
    assert collect_spliced_texts(prompt_builder) == {ORIGINAL_TEXT}
