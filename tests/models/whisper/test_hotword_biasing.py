"""Contextual biasing: the bonus and the penalty that HotwordRescorer adds to a hypothesis."""

import math

import pytest
import torch

from asr_ft.generation.request import BeamCandidate, Hypothesis
from asr_ft.models.whisper.hotword_biasing import HotwordRescorer
from asr_ft.text.term_matching import TermMatcher

NAMES = ["Quillon", "Quillon Marrowgate", "梅陇路"]


def compute_bias_scores(model, text, terms, bonus=0.0, log_ratio=0.0):
    """Return the bias score after each token of `text`.

    The unbiased model is uniform, and each token is `log_ratio` nats more probable with the hotword prompt.
    """
    vocabulary_size = model.spec.config.vocab_size
    prompt_builder = model.spec.prompt_builder
    rescore = HotwordRescorer(prompt_builder, TermMatcher(terms), bonus)
    hypothesis = Hypothesis()
    bias_scores = []
    for token_id in prompt_builder.tokenizer.encode(text):
        hypothesis.append_token(token_id, log_ratio - math.log(vocabulary_size))
        rescore([BeamCandidate(0, hypothesis)], torch.zeros(1, vocabulary_size))
        bias_scores.append(round(hypothesis.bias_score, 3))
    return bias_scores


@pytest.mark.parametrize(
    ("text", "expected_score"),
    [(" Quillon.", 1), (" Quillons.", 0), (" Quillon, quillon.", 1), ("去梅陇了", 1), ("梅花。", 0)],
)
def test_rescorer_retains_the_bonus_once_per_complete_term(whisper_model, text, expected_score):
    assert compute_bias_scores(whisper_model, text, ["Quillon", "梅陇"], bonus=1)[-1] == expected_score


@pytest.mark.parametrize("text", [" Quillon.", " Quillons.", " Quillon, quillon.", "去梅陇了", "梅花。"])
def test_rescorer_adds_the_bonus_during_a_partial_match(whisper_model, text):
    assert 1 in compute_bias_scores(whisper_model, text, ["Quillon", "梅陇"], bonus=1)[:-1]


@pytest.mark.parametrize(("log_ratio", "expected_score"), [(-1, 0.4), (1, -0.4), (4, -1.6), (6, -2), (10, -2)])
def test_rescorer_penalty_is_proportional_up_to_two_nats(whisper_model, log_ratio, expected_score):
    assert compute_bias_scores(whisper_model, "a", ["Quillon"], log_ratio=log_ratio) == [expected_score]


def test_rescorer_penalty_for_a_listed_name_is_independent_of_its_length(whisper_model):
    scores_by_name = [compute_bias_scores(whisper_model, name, [name], log_ratio=10) for name in NAMES]
    assert len({len(scores) for scores in scores_by_name}) > 1
    assert {scores[-1] for scores in scores_by_name} == {-6}


@pytest.mark.parametrize("name", NAMES)
def test_rescorer_penalty_for_an_unlisted_name_grows_with_every_token(whisper_model, name):
    scores = compute_bias_scores(whisper_model, name, ["other"], log_ratio=10)
    assert scores[-1] == len(scores) * scores[0]
    assert scores[-1] < compute_bias_scores(whisper_model, name, [name], log_ratio=10)[-1]


def test_rescorer_caps_the_penalty_of_each_listed_name_separately(whisper_model):
    terms = ["Quillon", "Marrowgate"]
    scores = compute_bias_scores(whisper_model, "Quillon Marrowgate", terms, log_ratio=10)
    # The space is a token outside both terms.
    assert scores[-1] == -6 - 2 - 6
