"""The objective formula of `trainer.metric_for_best_model`."""

import pytest

from asr_ft import UserError
from asr_ft.scoring.metrics import compute_objective, parse_objective


def test_objective_is_a_weighted_sum_in_which_lower_is_better():
    weights = parse_objective("eval_wer + 0.3*silence+.5*hotword_recall")
    rates = {"wer": 9, "mer": 0.2, "silence": 0.5, "hotword_recall": 0.9}
    assert compute_objective(weights, rates) == pytest.approx(0.2 + 0.3 * 0.5 + 0.5 * (1 - 0.9))


def test_parse_objective_suggests_a_name_for_a_misspelled_metric():
    with pytest.raises(UserError, match="Did you mean silence"):
        parse_objective("wer+silense")
