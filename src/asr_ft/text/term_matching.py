"""Incremental matching of hotword terms in generated text, for contextual biasing."""

from collections.abc import Iterable
from dataclasses import dataclass

from asr_ft.text.terms import WORD_CHARACTER_PATTERN


@dataclass(frozen=True)
class MatchState:
    """The state of a `TermMatcher` after a prefix of the text."""

    matched_terms: frozenset[str] = frozenset()
    """The terms that have occurred and were followed by a word boundary."""
    partial_matches: tuple[str, ...] = ()
    """The suffixes of the text that are a prefix of a term."""
    in_word: bool = False
    """Whether the last character is a word character."""

    @property
    def match_count(self) -> int:
        """The number of distinct matched terms, plus 1 if a partial match may add another."""
        has_new_partial_match = not self.matched_terms.issuperset(self.partial_matches)
        return len(self.matched_terms) + int(has_new_partial_match)


class TermMatcher:
    """Matches `terms` at word boundaries in a text that is generated incrementally.

    It shares WORD_CHARACTER_PATTERN with `compile_term_pattern`, which cannot report partial matches. Unlike that
    pattern, it applies full case folding (ß matches ss), and requires exactly one space between the words of a term.
    """

    def __init__(self, terms: Iterable[str]) -> None:
        self.terms = frozenset(" ".join(term.casefold().split()) for term in terms)
        self.prefixes = {term[: end + 1] for term in self.terms for end in range(len(term))}

    def advance(self, state: MatchState, text: str) -> MatchState:
        """Return the state that follows `state` when `text` is appended."""
        matched_terms = state.matched_terms
        partial_matches = state.partial_matches
        in_word = state.in_word
        for character in text.casefold():
            is_word_character = bool(WORD_CHARACTER_PATTERN.match(character))
            if not (in_word and is_word_character):
                # At a word boundary, a term can end and a new match can start.
                matched_terms |= self.terms.intersection(partial_matches)
                partial_matches = (*partial_matches, "")
            partial_matches = tuple(
                prefix + character for prefix in partial_matches if prefix + character in self.prefixes
            )
            in_word = is_word_character
        return MatchState(matched_terms, partial_matches, in_word)
