"""Extract hotword terms from a context, match them in text, and find the rare words of a corpus."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

import regex

from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.sound_tags import strip_sound_tags
from asr_ft.text.term_lists import is_long_list_item, parse_term_list

WORD_CHARACTER_PATTERN = re.compile(rf"(?!{UNSPACED_SCRIPT_PATTERN.pattern})[\w'’]")
"""Matches one character of a word in a script that separates words with spaces."""
# The most frequent words, which together cover this fraction of all occurrences, are not hotword candidates.
COMMON_WORD_COVERAGE = 0.75
_HAN = regex.compile(r"\p{Han}+")
_WORD = regex.compile(r"\p{Han}+|[\p{Katakana}ー]{2,}|(?:[^\W\p{Han}\p{Hiragana}\p{Katakana}_]+['’-]?)+(?<!['’-])")
# In characters. Thai has spaces only between phrases, so a longer token is not a word.
MAX_RARE_WORD_LENGTH = 20


def split_context(context: Iterable[str]) -> tuple[list[str], list[str]]:
    """Split the lines of `context` into distinct terms and background sentences. `a, b, c` is three terms."""
    lines = [line.strip() for line in context]
    parsed_lines = [parse_term_list(line) for line in lines]
    term_count = sum(len(line_terms) for line_terms in parsed_lines if line_terms)
    terms: list[str] = []
    sentences = []
    for line, line_terms in zip(lines, parsed_lines, strict=True):
        if line_terms is not None:
            terms += line_terms
        elif is_long_list_item(line, term_count):
            terms.append(line)
        else:
            sentences.append(line)
    return list(dict.fromkeys(terms)), sentences


@lru_cache(maxsize=1 << 16)
def compile_term_pattern(term: str) -> re.Pattern[str]:
    """Return a case-insensitive pattern that matches `term` at word boundaries. Unspaced scripts need no boundary."""
    left_boundary = "" if UNSPACED_SCRIPT_PATTERN.match(term[0]) else f"(?<!{WORD_CHARACTER_PATTERN.pattern})"
    right_boundary = "" if UNSPACED_SCRIPT_PATTERN.match(term[-1]) else f"(?!{WORD_CHARACTER_PATTERN.pattern})"
    return re.compile(left_boundary + r"\s+".join(map(re.escape, term.split())) + right_boundary, re.IGNORECASE)


def contains_term(term: str, text: str) -> bool:
    """Return whether `term` occurs in `text` at word boundaries, ignoring case."""
    # The substring test avoids compiling a pattern for most absent terms.
    first_word = term.split()[0]
    if first_word.lower() not in text.lower():
        return False
    return bool(compile_term_pattern(term).search(text))


def tokenize_words(text: str) -> Iterator[str]:
    """Yield the words of `text` without sound tags. Chinese is segmented with jieba."""
    for word in _WORD.findall(strip_sound_tags(text)):
        if _HAN.match(word):
            import rjieba  # Imported on demand: loading its dictionary takes half a second.

            yield from rjieba.cut(word)
        else:
            yield word


def find_rare_words(texts: Iterable[str]) -> set[str]:
    """Return the rare words of `texts` in lowercase. Words with equal counts are either all rare or all common."""
    word_counts = Counter(word.lower() for text in texts for word in tokenize_words(text))
    max_count = _compute_max_rare_count(word_counts)
    return {
        word
        for word, count in word_counts.items()
        if count <= max_count and 1 < len(word) <= MAX_RARE_WORD_LENGTH and not word.isdigit()
    }


def _compute_max_rare_count(word_counts: Counter[str]) -> int:
    """Return the highest count at which a word is rare. A word that occurs once is always rare."""
    coverage_limit = COMMON_WORD_COVERAGE * word_counts.total()
    cumulative_count = 0
    for _, count in word_counts.most_common():
        cumulative_count += count
        if cumulative_count > coverage_limit:
            return max(1, count - 1)
    return 1
