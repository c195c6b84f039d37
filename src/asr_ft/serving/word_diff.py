"""Find the words in which two transcripts of the same audio differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex
from rapidfuzz.distance import Indel

from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN

_UNSPACED = UNSPACED_SCRIPT_PATTERN.pattern
_SPACED_WORD = rf"(?:(?!{_UNSPACED})\w)+"
# A word is one grapheme of an unspaced script, such as Chinese, or a run of other letters and digits.
_WORD_PATTERN = regex.compile(rf"(?={_UNSPACED})(?=\w)\X|{_SPACED_WORD}(?:['’]{_SPACED_WORD})*")


@dataclass(frozen=True)
class TextSpan:
    text: str
    is_different: bool = False


@dataclass(frozen=True)
class _Word:
    text_index: int
    start: int
    end: int
    normalized_text: str


def diff_words(
    first_texts: Sequence[str], second_texts: Sequence[str]
) -> tuple[list[list[TextSpan]], list[list[TextSpan]]]:
    """Split each segment text of two transcripts into spans, and flag the words that the other transcript lacks.

    Case, punctuation and segment boundaries are ignored.
    """
    first_words = _find_words(first_texts)
    second_words = _find_words(second_texts)
    edits = Indel.editops(
        [word.normalized_text for word in first_words], [word.normalized_text for word in second_words]
    )
    deleted_words = [first_words[edit.src_pos] for edit in edits if edit.tag == "delete"]
    inserted_words = [second_words[edit.dest_pos] for edit in edits if edit.tag == "insert"]
    return _split_texts(first_texts, deleted_words), _split_texts(second_texts, inserted_words)


def _find_words(texts: Sequence[str]) -> list[_Word]:
    return [
        _Word(text_index, match.start(), match.end(), match[0].casefold().replace("’", "'"))
        for text_index, text in enumerate(texts)
        for match in _WORD_PATTERN.finditer(text)
    ]


def _split_texts(texts: Sequence[str], different_words: Sequence[_Word]) -> list[list[TextSpan]]:
    words_by_text: list[list[_Word]] = [[] for _ in texts]
    for word in different_words:
        words_by_text[word.text_index].append(word)
    return [_split_text(text, words) for text, words in zip(texts, words_by_text, strict=True)]


def _split_text(text: str, different_words: Sequence[_Word]) -> list[TextSpan]:
    """Split `text` at `different_words`. Words with only whitespace between them share one span."""
    spans: list[TextSpan] = []
    position = 0
    for word in different_words:
        gap = text[position : word.start]
        if spans and not gap.strip():
            spans[-1] = TextSpan(spans[-1].text + text[position : word.end], is_different=True)
        else:
            spans += [TextSpan(gap), TextSpan(text[word.start : word.end], is_different=True)]
        position = word.end
    return [span for span in [*spans, TextSpan(text[position:])] if span.text]
