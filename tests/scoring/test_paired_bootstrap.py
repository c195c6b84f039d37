"""The paired bootstrap that compares two models."""

import numpy as np
import pytest

from asr_ft.scoring.comparison import compare_scores, serialize_comparison
from asr_ft.scoring.scores import compute_scores
from tests.support.scoring_inputs import make_clip

RECORDING_COUNT = 60
WORD_COUNT = 20
BASE_ERROR_COUNTS = np.random.default_rng(0).integers(2, 15, RECORDING_COUNT)
# The mean reduction is positive, but much smaller than its standard error.
NOISY_REDUCTIONS = np.array([2, -2] * 29 + [2, 2])


def score_with_errors(error_counts):
    hypotheses = [make_clip("x " * error_count + "a " * (WORD_COUNT - error_count)) for error_count in error_counts]
    return compute_scores([make_clip("a " * WORD_COUNT)] * RECORDING_COUNT, hypotheses)


def compute_wer_delta(error_reductions):
    tuned_scores = score_with_errors(BASE_ERROR_COUNTS - error_reductions)
    return compare_scores(score_with_errors(BASE_ERROR_COUNTS), tuned_scores)["wer"]


def test_interval_has_zero_width_for_a_constant_reduction():
    assert compute_wer_delta(1).interval == pytest.approx((-0.05, -0.05))


def test_interval_width_matches_the_normal_approximation():
    standard_error = NOISY_REDUCTIONS.std() / WORD_COUNT / RECORDING_COUNT**0.5
    assert np.ptp(compute_wer_delta(NOISY_REDUCTIONS).interval) == pytest.approx(2 * 1.96 * standard_error, rel=0.1)


@pytest.mark.parametrize(("error_reductions", "expected"), [(1, "better"), (-1, "worse"), (NOISY_REDUCTIONS, "unsure")])
def test_significance_requires_an_interval_that_excludes_zero(error_reductions, expected):
    assert compute_wer_delta(error_reductions).significance == expected


def test_serialize_comparison_includes_the_deltas_of_two_models():
    models = {"base": score_with_errors(BASE_ERROR_COUNTS), "tuned": score_with_errors(BASE_ERROR_COUNTS - 1)}
    expected = {"change": pytest.approx(-0.05), "interval": pytest.approx([-0.05, -0.05]), "verdict": "better"}
    assert serialize_comparison(models)["changes"]["wer"] == expected
