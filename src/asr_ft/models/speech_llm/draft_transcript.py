"""Align generated text with a small recognizer's transcript, and predict its continuation from that transcript."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from opencc import OpenCC
from rapidfuzz.distance import Indel

from asr_ft.data.recording import Segment
from asr_ft.models.speech_llm.draft_tokens import HitRate, Prediction
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.terms import WORD_CHARACTER_PATTERN

MAX_WORD_LENGTH = 40
# In an unspaced script, each character counts as a word.
_WORD = re.compile(rf"(?:{WORD_CHARACTER_PATTERN.pattern}){{1,{MAX_WORD_LENGTH}}}|\w")
SENTENCE_END_PATTERN = re.compile(r"[.?!。？！]")
MAX_SEPARATOR_LENGTH = 8
# After a mismatch, the last n generated words are searched in the transcript, with these values of n in this order.
# Each entry is n, and how many words before and after the cursor a match may end.
RESYNC_RANGES = ((1, 0, 1), (4, 10_000, 10_000), (3, 60, 60), (2, 12, 12), (1, 1, 3))
MAX_NGRAM_LENGTH = max(length for length, _, _ in RESYNC_RANGES)
# An unmatched word is a substitution if it is this similar to the expected word, and otherwise an insertion.
SUBSTITUTION_SIMILARITY_THRESHOLD = 0.5
# The prior probability that the next word matches, by the number of consecutive matches (positive) or mismatches.
MATCH_PRIORS = {-3: 0.1, -2: 0.3, -1: 0.5, 0: 0.5, 1: 0.7, 2: 0.85}
# A new segment moves the cursor forward if the cursor's word ends this long before the segment starts.
TIME_TOLERANCE_S = 2.0
# The cost of a generated segment's boundary after a word: none at a transcript segment's end, and otherwise these.
SENTENCE_BOUNDARY_COST_S = 0.5
WORD_BOUNDARY_COST_S = 1.5
# The boundary of a generated segment is searched among this many words on each side of its timestamp.
MAX_NEARBY_WORDS = 6
SEGMENT_END_PROBABILITY = 0.6


class _Word(NamedTuple):
    text: str
    key: str
    separator: str
    """The punctuation and whitespace after the word."""
    start_s: float
    end_s: float
    boundary_cost_s: float


class _Alignment(NamedTuple):
    cursor: int
    """The index of the transcript word that is expected next."""
    match_count: int
    """The number of consecutive matches, or the negated number of consecutive mismatches, as in MATCH_PRIORS."""
    recent_keys: tuple[str, ...] = ()


@cache
def _get_simplifier() -> OpenCC:
    return OpenCC("t2s")


@lru_cache(maxsize=1 << 16)
def _normalize_word(word: str) -> str:
    """Return `word` in lower case and in simplified Chinese, with ASCII apostrophes."""
    return _get_simplifier().convert(word) if _is_unspaced(word) else word.lower().replace("’", "'")


@lru_cache(maxsize=1 << 16)
def _is_unspaced(word: str) -> bool:
    return UNSPACED_SCRIPT_PATTERN.match(word) is not None


def _split_segment(segment: Segment) -> Iterator[_Word]:
    """Yield the words of `segment`, with times that are interpolated by character."""
    text = segment.text.strip()
    start_s = segment.start_s or 0
    seconds_per_character = ((segment.end_s or start_s) - start_s) / max(len(text), 1)
    matches = list(_WORD.finditer(text))
    for match, next_match in zip(matches, [*matches[1:], None], strict=False):
        end_index = next_match.start() if next_match else len(text)
        separator = text[match.end() : end_index][:MAX_SEPARATOR_LENGTH]
        cost_s = SENTENCE_BOUNDARY_COST_S if SENTENCE_END_PATTERN.search(separator) else WORD_BOUNDARY_COST_S
        if next_match is None:
            cost_s = 0
            separator += "" if _is_unspaced(match[0]) else " "
        word_start_s = start_s + seconds_per_character * match.start()
        word_end_s = start_s + seconds_per_character * end_index
        yield _Word(match[0], _normalize_word(match[0]), separator, word_start_s, word_end_s, cost_s)


class TranscriptPredictor:
    """Tracks the position of the generated text in `segments`, and learns how the two spell and punctuate."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._words = [word for segment in segments for word in _split_segment(segment)]
        self._start_times_s = [word.start_s for word in self._words]
        self._end_indices_by_ngram: dict[tuple[str, ...], list[int]] = defaultdict(list)
        keys = tuple(word.key for word in self._words)
        for length in range(1, MAX_NGRAM_LENGTH + 1):
            for end_index in range(length, len(keys) + 1):
                self._end_indices_by_ngram[keys[end_index - length : end_index]].append(end_index)
        self._match_rates = {match_count: HitRate(prior) for match_count, prior in MATCH_PRIORS.items()}
        self._alignment = _Alignment(0, 0)
        self._segment_end_index = len(self._words)
        # The generated text after the last complete word is `_separator` plus `_partial_word`.
        self._separator = ""
        self._partial_word = ""
        self._is_segment_start = True
        self._separator_counts: Counter[str] = Counter()
        self._replacement_counts: Counter[tuple[str, str]] = Counter()
        # For each separator of the transcript, its most frequent replacement in the output, with its frequency.
        self._separator_predictions: dict[str, tuple[str, float]] = {}
        self._spellings: dict[str, str] = {}
        self._apostrophe = "'"
        self._is_simplified = True

    def start_segment(self, start_s: float, end_s: float) -> None:
        self._alignment, self._segment_end_index = self._locate_segment(start_s, end_s)
        self._separator = ""
        self._is_segment_start = True

    def append_text(self, text: str) -> None:
        """Align the complete words in `text`. A word at its end stays partial, as the next token may extend it."""
        if not self._words:
            return
        text = self._partial_word + text
        self._partial_word = ""
        offset = 0
        for match in _WORD.finditer(text):
            self._separator = (self._separator + text[offset : match.start()])[-MAX_SEPARATOR_LENGTH:]
            offset = match.end()
            if offset == len(text) and not _is_unspaced(match[0]):
                self._partial_word = match[0]
            else:
                self._append_word(match[0])
        self._separator = (self._separator + text[offset:])[-MAX_SEPARATOR_LENGTH:]

    def predict_segment(self, start_s: float, end_s: float) -> Iterator[Prediction]:
        """Predict the text of a segment that has not been started."""
        return self._predict_words(*self._locate_segment(start_s, end_s), None)

    def predict_continuation(self) -> Iterator[Prediction]:
        alignment = self._alignment
        separator = None if self._is_segment_start else self._separator
        if self._partial_word:
            key = _normalize_word(self._partial_word)
            if alignment.cursor < len(self._words):
                expected_word = self._spell_word(self._words[alignment.cursor])
                if len(expected_word) > len(key) and _normalize_word(expected_word).startswith(key):
                    yield Prediction(expected_word[len(key) :], self._match_rates[1].probability)
                    key = self._words[alignment.cursor].key
            alignment = self._advance_alignment(alignment, key)
            separator = ""
        yield from self._predict_words(alignment, self._segment_end_index, separator)

    def _append_word(self, word: str) -> None:
        key = _normalize_word(word)
        previous = self._alignment
        self._alignment = self._advance_alignment(previous, key)
        is_next_word = self._alignment.cursor == previous.cursor + 1
        is_match = is_next_word and self._alignment.match_count > 0
        self._match_rates[previous.match_count].record_outcome(is_match)
        if is_match and previous.match_count > 0 and not self._is_segment_start:
            self._record_separator(self._words[previous.cursor - 1])
        if _is_unspaced(word):
            self._is_simplified = self._is_simplified and key == word
        elif is_next_word and not self._is_segment_start and not SENTENCE_END_PATTERN.search(self._separator):
            self._record_spelling(self._words[previous.cursor], word, is_match)
        if "'" in key:
            self._apostrophe = "’" if "’" in word else "'"
        self._separator = ""
        self._is_segment_start = False

    def _record_separator(self, word: _Word) -> None:
        """Count the generated separator as a replacement of the one after `word`, which starts with one count."""
        self._separator_counts[word.separator] += 1
        self._replacement_counts[word.separator, self._separator] += 1
        previous_best, _ = self._separator_predictions.get(word.separator, (word.separator, 1.0))
        count, separator = max(
            (self._replacement_counts[word.separator, candidate] + (candidate == word.separator), candidate)
            for candidate in (previous_best, self._separator)
        )
        self._separator_predictions[word.separator] = (separator, count / (self._separator_counts[word.separator] + 1))

    def _record_spelling(self, transcript_word: _Word, generated_word: str, is_match: bool) -> None:
        """Remember the case of a word inside a sentence, and the spelling of a name that the transcript misspells."""
        if is_match or generated_word[0].isupper():
            self._spellings[transcript_word.key] = generated_word

    def _advance_alignment(self, alignment: _Alignment, key: str) -> _Alignment:
        """Return the alignment after one more generated word, whose normalized form is `key`."""
        cursor, match_count, recent_keys = alignment
        recent_keys = (*recent_keys[1 - MAX_NGRAM_LENGTH :], key)
        expected_key = self._words[cursor].key if cursor < len(self._words) else ""
        if key == expected_key:
            return _Alignment(cursor + 1, min(max(match_count, 0) + 1, max(MATCH_PRIORS)), recent_keys)
        for length, backward_count, forward_count in RESYNC_RANGES:
            end_indices = self._end_indices_by_ngram.get(recent_keys[-length:], ())
            if end_indices and len(recent_keys) >= length:
                index = bisect_left(end_indices, cursor + 1)
                nearest = min(end_indices[max(index - 1, 0) : index + 1], key=lambda end: abs(end - cursor - 1.5))
                if -backward_count <= nearest - cursor - 1 <= forward_count:
                    return _Alignment(nearest, 1, recent_keys)
        # Most errors in an unspaced script are homophones, which share no characters.
        is_substitution = _is_unspaced(key) and _is_unspaced(expected_key)
        if is_substitution or Indel.normalized_similarity(key, expected_key) >= SUBSTITUTION_SIMILARITY_THRESHOLD:
            cursor += 1
        return _Alignment(cursor, max(min(match_count, 0) - 1, min(MATCH_PRIORS)), recent_keys)

    def _locate_segment(self, start_s: float, end_s: float) -> tuple[_Alignment, int]:
        """Return the alignment at the start of a generated segment, and the index after its last transcript word."""
        words = self._words
        cursor = self._alignment.cursor
        if cursor < len(words) and words[cursor].end_s < start_s - TIME_TOLERANCE_S:
            start_indices = self._find_nearby_indices(start_s)
            cursor = min(
                start_indices,
                key=lambda index: abs(words[index].start_s - start_s) + words[index - 1].boundary_cost_s,
            )
        last_index = min(
            self._find_nearby_indices(end_s),
            key=lambda index: abs(words[index].end_s - end_s) + words[index].boundary_cost_s,
            default=0,
        )
        return _Alignment(cursor, 0, self._alignment.recent_keys), last_index + 1

    def _find_nearby_indices(self, time_s: float) -> range:
        """Return the indices of the words around `time_s`. The range is empty only if the transcript is."""
        index = bisect_left(self._start_times_s, time_s)
        return range(max(index - MAX_NEARBY_WORDS, 0), min(index + MAX_NEARBY_WORDS, len(self._words)))

    def _predict_words(self, alignment: _Alignment, end_index: int, generated: str | None) -> Iterator[Prediction]:
        """Predict the words from `alignment` to the segment's end.

        `generated` is the part of the next separator that the model has generated, or None at a segment's start.
        """
        match_count = alignment.match_count
        for index in range(alignment.cursor, len(self._words) + 1):
            is_sentence_start = True
            remainder = ""
            probability = self._match_rates[match_count].probability
            if generated is not None and index > 0:
                previous_word = self._words[index - 1]
                separator, separator_probability = self._predict_separator(previous_word, match_count, generated)
                remainder = separator[len(generated) :]
                is_sentence_start = SENTENCE_END_PATTERN.search(separator) is not None
                is_boundary = index == end_index or previous_word.boundary_cost_s < WORD_BOUNDARY_COST_S
                if index >= end_index and is_boundary and match_count > 0:
                    yield Prediction(remainder.rstrip(), SEGMENT_END_PROBABILITY, is_segment_end=True)
                    return
                probability *= separator_probability
            if index == len(self._words):
                return
            text = self._spell_word(self._words[index])
            if is_sentence_start:
                text = text[0].upper() + text[1:]
            elif self._is_capitalized_by_position(index):
                text = text.lower()
            yield Prediction(remainder + text, probability)
            generated = ""
            match_count = max(MATCH_PRIORS)

    def _predict_separator(self, word: _Word, match_count: int, generated: str) -> tuple[str, float]:
        """Return the separator after `word`, which starts with `generated`, and its probability."""
        separator, probability = self._separator_predictions.get(word.separator, (word.separator, 1.0))
        if match_count > 0 and separator.startswith(generated):
            return separator, 1.0 if generated else probability
        needs_space = not _is_unspaced(word.text) and not generated.endswith((" ", "-", "—"))
        return generated + " " * needs_space, 1.0

    def _spell_word(self, word: _Word) -> str:
        if _is_unspaced(word.text):
            return word.key if self._is_simplified else word.text
        return self._spellings.get(word.key) or word.text.replace("'", self._apostrophe)

    def _is_capitalized_by_position(self, index: int) -> bool:
        """Return whether the word at `index` starts a sentence, and has no known spelling inside a sentence."""
        word = self._words[index]
        is_sentence_start = index == 0 or self._words[index - 1].boundary_cost_s < WORD_BOUNDARY_COST_S
        is_pronoun_i = word.key == "i" or word.key.startswith("i'")
        return is_sentence_start and word.text[1:].islower() and not is_pronoun_i and word.key not in self._spellings
