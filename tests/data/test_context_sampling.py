"""Sampling of hotword lists for contextual biasing."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment
from asr_ft.config.schema import HotwordSamplingConfig
from asr_ft.data.context_sampling import ContextSampler
from asr_ft.text.terms import split_context


def make_recording(text, *context):
    return Recording(Path("a.wav"), (Segment(text),), context)


SAMPLE_COUNT = 400
BACKGROUND = "The depot is in Marrowgate, by the river."
TARGET_RECORDING = make_recording("the Quillon valve is in Tea Brew", "Quillon, Tea Brew", "Fenwyck", BACKGROUND)
OTHER_RECORDINGS = [make_recording(f"ask name{index}", f"name{index}") for index in range(40)]
CORPUS = [TARGET_RECORDING, *OTHER_RECORDINGS]
CORPUS_WITHOUT_HOTWORDS = [
    make_recording("我们去哈尔滨 and see Oskavo [Music]"),
    *[make_recording("我们去 and see")] * 20,
    make_recording("我们去深圳"),
]


def sample_windows(recordings, sample_count=SAMPLE_COUNT, can_fit_context=lambda _: True, **config_fields):
    """Return `sample_count` copies of the first of `recordings`, each with a sampled context."""
    sampler = ContextSampler.from_corpus(recordings, HotwordSamplingConfig(**config_fields))
    return [sampler(recordings[0], np.random.default_rng(seed), can_fit_context) for seed in range(sample_count)]


def get_terms(window):
    terms, _ = split_context(window.context)
    return terms


@pytest.fixture(scope="module")
def windows_with_context():
    return [window for window in sample_windows(CORPUS, respell=0) if window.context]


@pytest.fixture(scope="module")
def term_lists(windows_with_context):
    return [get_terms(window) for window in windows_with_context]


def test_context_sampler_omits_context_with_no_list_probability(windows_with_context):
    assert len(windows_with_context) / SAMPLE_COUNT == pytest.approx(0.8, abs=0.06)


def test_context_sampler_keeps_background_last(windows_with_context):
    assert all(window.context[-1] == BACKGROUND for window in windows_with_context)


def test_context_sampler_keeps_transcript_without_respelling(windows_with_context):
    assert all(window.text == TARGET_RECORDING.text for window in windows_with_context)


def test_context_sampler_drops_positive_terms_in_a_minority_of_lists(term_lists):
    lists_by_positive_count = Counter(len({"Quillon", "Tea Brew"} & set(terms)) for terms in term_lists)
    assert lists_by_positive_count[2] > lists_by_positive_count[0] + lists_by_positive_count[1]
    assert lists_by_positive_count[0] > 20
    assert lists_by_positive_count[1] > 20


def test_context_sampler_shuffles_terms(term_lists):
    assert len({terms.index("Quillon") for terms in term_lists if "Quillon" in terms}) > 10


def test_context_sampler_uses_all_corpus_terms(term_lists):
    assert len({term for terms in term_lists for term in terms}) == 43


@pytest.mark.parametrize("separator_text", [", ", "; ", ",n"])
def test_context_sampler_varies_separator(windows_with_context, separator_text):
    assert any(separator_text in window.context[0] for window in windows_with_context)


def test_context_sampler_lists_the_respelling_of_the_transcript():
    windows = [window for window in sample_windows(CORPUS, respell=0.9) if "Quillon" not in window.text]
    assert {window.text.split()[1] for window in windows} == {"Quilon", "Quyllon"}
    assert all(window.text.split()[1] in get_terms(window) for window in windows)


def test_context_sampler_mines_rare_words_without_hotword_labels():
    windows = sample_windows(CORPUS_WITHOUT_HOTWORDS, respell=0)
    words = {word for window in windows for term in get_terms(window) for word in term.split()}
    assert words == {"哈尔滨", "Oskavo", "深圳"}


def test_context_sampler_adds_no_context_with_mining_disabled():
    assert not any(window.context for window in sample_windows(CORPUS_WITHOUT_HOTWORDS, mine=False))


@given(st.integers(0, 120), st.text(max_size=20))
def test_context_sampler_truncates_distractors_first(max_length, term):
    def can_fit_context(window):
        return len("".join(window.context)) <= max_length

    recordings = [make_recording(f"the Quillon valve {term}", "Quillon", term), *OTHER_RECORDINGS]
    for window in sample_windows(recordings, 5, can_fit_context, no_list=0, only_distractors=0, drop=0, respell=0):
        assert can_fit_context(window)
        assert "Quillon" in "".join(window.context) or max_length < 60
