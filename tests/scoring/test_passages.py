"""Splitting an aligned pair into passages."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.scoring.passages import split_into_passages
from asr_ft.scoring.scores import compute_scores
from tests.support.scoring_inputs import WORD_SEQUENCES, make_clip, make_meeting


@given(st.lists(st.tuples(st.floats(0, 200), WORD_SEQUENCES), max_size=12), WORD_SEQUENCES)
def test_passage_errors_sum_to_the_errors_of_the_pair(turns, hypothesis):
    reference = make_meeting(*((0, start_s, start_s + 5, text) for start_s, text in turns), duration_s=205)
    scores = compute_scores([reference], [make_clip(hypothesis)], "none")
    passage_errors = [passage.error_ratio for passage in split_into_passages(scores.pairs[0])]
    assert tuple(np.sum(passage_errors, axis=0)) == scores.counts[0]["mer"]
