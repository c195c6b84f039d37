"""The search for the best path through a reference with alternatives."""

import itertools

from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from asr_ft.scoring.lattice import GAP_COST, SUBSTITUTION_COST, IgnoredSpan, find_best_path

TOKENS = st.lists(st.sampled_from("abc"), max_size=3)


def compute_alignment_cost(alternatives, hypothesis):
    reference = [token for tokens in alternatives for token in tokens]
    return Levenshtein.distance(reference, hypothesis, weights=(GAP_COST, GAP_COST, SUBSTITUTION_COST))


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=3), max_size=4), st.lists(st.sampled_from("abc"), max_size=8))
def test_find_best_path_matches_exhaustive_search(slots, hypothesis):
    selections, _ = find_best_path(slots, hypothesis)
    selected = [slot[index] for slot, index in zip(slots, selections, strict=True)]
    assert compute_alignment_cost(selected, hypothesis) == min(
        compute_alignment_cost(path, hypothesis) for path in itertools.product(*slots)
    )


@given(TOKENS, TOKENS, TOKENS)
def test_find_best_path_ignores_a_run_between_correct_tokens(before, inserted, after):
    hypothesis = before + inserted + after
    _, ignored_indices = find_best_path([[before], IgnoredSpan(0, len(hypothesis)), [after]], hypothesis)
    assert [token for index, token in enumerate(hypothesis) if index not in ignored_indices] == before + after
