"""Matching hypotheses to references by ID or by audio path."""

import pytest

from asr_ft import UserError
from asr_ft.scoring.matching import match_hypotheses
from asr_ft.scoring.scores import compute_scores
from tests.support.scoring_inputs import make_clip

REFERENCES = [
    make_clip("1", path="ref/x/a.wav"),
    make_clip("2", path="ref/y/a.wav"),
    make_clip("3", path="b.wav"),
    make_clip("4", id="k"),
]
HYPOTHESIS_WITH_ID = make_clip("4", path="k.*", id="k")
UNMATCHED_HYPOTHESIS = make_clip("unmatched", path="c.wav")
HYPOTHESES = [HYPOTHESIS_WITH_ID, make_clip("2", path="/out/y/a.mp3"), UNMATCHED_HYPOTHESIS]


def test_match_hypotheses_uses_the_id_or_an_unambiguous_path_suffix():
    assert [hypothesis.text for hypothesis in match_hypotheses(REFERENCES, HYPOTHESES)] == ["", "2", "", "4"]


@pytest.mark.parametrize("step", [1, -1])
def test_match_hypotheses_prefers_the_longer_path_suffix(step):
    hypotheses = [make_clip("short", path="z/a.wav"), make_clip("long", path="out/x/a.wav")]
    (hypothesis,) = match_hypotheses(REFERENCES[:1], hypotheses[::step])
    assert hypothesis.text == "long"


def test_missing_hypothesis_scores_as_deletions():
    assert compute_scores(REFERENCES, match_hypotheses(REFERENCES, HYPOTHESES)).totals["wer"] == (2, 4)


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        ([make_clip("")], "a is ambiguous"),
        ([HYPOTHESIS_WITH_ID] * 2, "both match k"),
        ([UNMATCHED_HYPOTHESIS], "No hypothesis"),
    ],
)
def test_match_hypotheses_rejects_input_without_a_unique_match(hypotheses, message):
    with pytest.raises(UserError, match=message):
        match_hypotheses(REFERENCES, hypotheses)
