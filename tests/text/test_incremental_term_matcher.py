"""TermMatcher, which receives a text token by token."""

from functools import reduce

from hypothesis import given
from hypothesis import strategies as st

from asr_ft.text.term_matching import MatchState, TermMatcher
from asr_ft.text.terms import contains_term

TERMS = ["art", "Tea Brew", "tea", "Émile", "梅陇", "梅陇路", "用PyTorch", "it's"]
TOKENS = [*TERMS, " art", " Tea", " brew", "s", "'s", "p", ",", " a", "梅", "陇", "路", "用", "pytorch"]


@given(st.lists(st.sampled_from(TOKENS), max_size=8))
def test_term_matcher_agrees_with_contains_term(tokens):
    state = reduce(TermMatcher(TERMS).advance, [*tokens, "\n"], MatchState())
    assert state.matched_terms == {term.lower() for term in TERMS if contains_term(term, "".join(tokens))}
    assert state.match_count == len(state.matched_terms)
