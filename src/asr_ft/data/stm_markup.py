"""Parse SCTK markup: alternations such as `{ a / b / @ }`, optional words such as `(uh)`, and ignored regions."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from asr_ft.data.recording import Recording, Segment
from asr_ft.text.sound_tags import is_sound_description

# Nested alternations are flattened into one list.
MAX_NESTED_ALTERNATIVES = 256
MAX_NESTING_DEPTH = 16

_MARKUP_CHARACTER = re.compile(r"[{}(%]")
_TOKEN = re.compile(r"[{}/]|[^\s{}/]+|\s+")
_OPTIONAL_WORD = re.compile(r"\(+([^()]+)\)+")
_HESITATION = re.compile(r"%[A-Za-z]+")
_FILLERS = ("uh", "um", "er", "ah", "eh", "hmm", "mm")

type TimeRange = tuple[float, float]


class Alternative(NamedTuple):
    text: str
    omitted_text: str = ""
    """The optional words that `text` omits. SCTK counts them as correct."""


type Choice = tuple[Alternative, ...]
"""The accepted transcriptions of consecutive words. The first one is used for training."""


@dataclass(frozen=True, slots=True)
class StmSegment(Segment):
    """A segment with information for scoring. Its `text` is free of markup."""

    choices: tuple[Choice, ...] = ()
    """Empty if `text` is the only accepted transcription."""
    ignored_ranges_s: tuple[TimeRange, ...] = field(default=(), repr=False)
    """All ignored regions of the audio file, in the file's time."""


def parse_markup(text: str) -> tuple[str, tuple[Choice, ...]]:
    """Return `text` without markup, and its choices if it has any. Raises ValueError for unbalanced braces."""
    if not _MARKUP_CHARACTER.search(text):
        return text, ()
    choices, _ = _parse_sequence(iter(_TOKEN.findall(text)), depth=0)
    plain_text = join_alternatives(choice[0] for choice in choices).text
    if any(len(choice) > 1 for choice in choices):
        return plain_text, tuple(choices)
    if plain_text.split() == text.split():
        return text, ()
    return plain_text, ()


def join_alternatives(alternatives: Iterable[Alternative]) -> Alternative:
    """Concatenate the texts and the omitted texts of consecutive `alternatives`."""
    texts = []
    omitted_texts = []
    for alternative in alternatives:
        if alternative.text:
            texts.append(alternative.text)
        if alternative.omitted_text:
            omitted_texts.append(alternative.omitted_text)
    return Alternative(" ".join(texts), " ".join(omitted_texts))


def _parse_sequence(tokens: Iterator[str], depth: int) -> tuple[list[Choice], str]:
    """Parse up to the end of the text or of one alternative. Also returns the delimiter that ended it."""
    choices = []
    word = ""
    for token in itertools.chain(tokens, [""]):
        # Outside braces, a slash is part of a word such as `and/or`.
        if token.strip() and token not in ("{", "}") and (token != "/" or depth == 0):
            word += token
            continue
        if word and (word != "@" or depth == 0):
            choices.append(_parse_word(word))
        word = ""
        if token == "{":
            choices.append(_parse_alternation(tokens, depth + 1))
        elif not token.isspace():
            break
    is_unclosed = depth > 0 and token == ""
    is_unopened = depth == 0 and token == "}"
    if is_unclosed or is_unopened:
        raise ValueError("its braces are unbalanced")
    return choices, token


def _parse_alternation(tokens: Iterator[str], depth: int) -> Choice:
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(f"its braces exceed the maximum nesting depth of {MAX_NESTING_DEPTH}")
    alternatives: list[Alternative] = []
    delimiter = "/"
    while delimiter == "/":
        choices, delimiter = _parse_sequence(tokens, depth)
        if math.prod(map(len, choices)) > MAX_NESTED_ALTERNATIVES:
            raise ValueError(f"one alternative expands to more than {MAX_NESTED_ALTERNATIVES} transcriptions")
        alternatives += map(join_alternatives, itertools.product(*choices))
    # Some corpora write sound tags in braces, as in {NOISE}.
    if len(alternatives) == 1 and is_sound_description(alternatives[0].text):
        return (Alternative(""),)
    return tuple(dict.fromkeys(alternatives))


def _parse_word(word: str) -> Choice:
    optional_match = _OPTIONAL_WORD.fullmatch(word)
    content = optional_match[1] if optional_match else word
    if _HESITATION.fullmatch(content):
        return (Alternative("", _FILLERS[0]), *map(Alternative, _FILLERS))
    if not optional_match:
        return (Alternative(word),)
    if is_sound_description(content):
        return (Alternative(""), Alternative(content))
    return (Alternative(content), Alternative("", content))


def subtract_ranges(ranges: Iterable[TimeRange], removed_ranges: Iterable[TimeRange]) -> list[TimeRange]:
    """Return the sorted, disjoint time ranges that are in `ranges` and not in `removed_ranges`."""
    # An edge is a time, the change of the number of open `ranges`, and that of open `removed_ranges`.
    edges = []
    for start_s, end_s in ranges:
        edges += [(start_s, 1, 0), (end_s, -1, 0)]
    for start_s, end_s in removed_ranges:
        edges += [(start_s, 0, 1), (end_s, 0, -1)]
    remaining_ranges: list[TimeRange] = []
    depth = 0
    removed_depth = 0
    for (start_s, depth_delta, removed_depth_delta), (end_s, _, _) in itertools.pairwise(sorted(edges)):
        depth += depth_delta
        removed_depth += removed_depth_delta
        if depth > 0 and removed_depth == 0 and end_s > start_s:
            if remaining_ranges and remaining_ranges[-1][1] == start_s:
                # Merge with the adjacent previous range.
                start_s, _ = remaining_ranges.pop()
            remaining_ranges.append((start_s, end_s))
    return remaining_ranges


def get_ignored_ranges(recording: Recording) -> tuple[TimeRange, ...]:
    """Return the ignored regions of the audio file if `recording` is one of the parts between them."""
    first_segment = recording.segments[0] if recording.segments else None
    return first_segment.ignored_ranges_s if isinstance(first_segment, StmSegment) else ()


def group_parts(recordings: Sequence[Recording]) -> list[list[int]]:
    """Group the indices of `recordings` so that the parts of one STM session are in one group."""

    def get_session_key(index: int) -> object:
        recording = recordings[index]
        if not get_ignored_ranges(recording):
            return index
        return recording.audio_path, recording.id, recording.label_location

    return [list(indices) for _, indices in itertools.groupby(range(len(recordings)), get_session_key)]


def join_parts(parts: Sequence[Recording]) -> Recording:
    """Reassemble the session that the STM reader split into `parts` at its ignored regions."""
    if not get_ignored_ranges(parts[0]):
        return parts[0]
    segments = tuple(segment.shift_times(part.offset_s or 0) for part in parts for segment in part.segments)
    return replace(parts[0], segments=segments, offset_s=None, duration_s=None)
