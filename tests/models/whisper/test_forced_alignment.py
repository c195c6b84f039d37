"""The monotonic alignment path, and the word boundaries of ForcedAligner."""

import numpy as np
import pytest

from asr_ft.models.whisper.alignment import ForcedAligner, compute_monotonic_alignment
from asr_ft.models.whisper.padding_subsampling import FULL_PADDING, TRAINING_SUBSAMPLER
from tests.support.audio import generate_sine

WORDS_BY_TEXT = {
    "“Don't,” said  Anne-Marie.": [" “Don't,”", " said", " Anne-Marie."],
    "明天开会，用 Zoom 讨论。": ["明天", "开会，", "用", " Zoom", " 讨论。"],
    "สวัสดี ครับ": ["สวัสดี", " ครับ"],
}


@pytest.fixture(scope="module", params=[FULL_PADDING, TRAINING_SUBSAMPLER])
def alignments(whisper_model, request):
    aligner = ForcedAligner(whisper_model.window_encoder, request.param)
    return {text: aligner.align_words(text, generate_sine(1), "en") for text in WORDS_BY_TEXT}


def test_monotonic_alignment_may_end_before_the_last_token():
    scores = np.zeros((4, 9))
    scores[0, :2] = 1
    scores[1, 2:6] = 1
    scores[2, 6:] = 1
    scores[3, 1] = 1
    assert compute_monotonic_alignment(scores).tolist() == [0, 2, 6, 9]


@pytest.mark.parametrize("text", WORDS_BY_TEXT)
def test_align_words_splits_at_word_boundaries(alignments, text):
    assert [word.text for word in alignments[text]] == WORDS_BY_TEXT[text]


@pytest.mark.parametrize("text", WORDS_BY_TEXT)
def test_align_words_returns_monotonic_times(alignments, text):
    ends_s = [word.end_s for word in alignments[text]]
    assert ends_s == sorted(ends_s)
