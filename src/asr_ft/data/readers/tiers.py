"""Read Praat TextGrid and ELAN files, whose tiers contain speech, phones, translations and notes."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from asr_ft.data.issues import SourceLocation, ValidationIssue, create_warning
from asr_ft.data.readers.label_schema import Entries, Turn, build_timed_label
from asr_ft.data.readers.text_io import TextFile, validate_document_size
from asr_ft.errors import UserError
from asr_ft.text.scripts import join_texts

# The words of a word tier are joined into segments, which end at a pause or at this duration.
MIN_PAUSE_S = 0.3
MAX_SEGMENT_S = 20.0
# Two speakers do not talk simultaneously for this fraction of their time, but a translation tier does.
MAX_OVERLAP_FRACTION = 0.9

_REGEX_BY_KIND = {
    "utterance": (
        r"utt(erances?)?|sentences?|phrases?|ipus?|transcript(ion)?s?|te?xt|tx|orth?o?(graphy|graphic)?|speech"
        r"|default|文本|内容"
    ),
    "word": r"words?|wrd|tokens?",
    "other": (
        r"phones?|phn|phon(emes?|etics?|emic)|ipa|syll(ables?)?|tones?|notes?|comments?|translations?|ft|gloss(es)?"
        r"|ge|mb|pos|morph(emes?)?|gestures?|gaze|noises?|events?|ref|silences"
    ),
}
_TIER_NAME = re.compile(
    rf"(?<![^\W_])(?:{'|'.join(f'(?P<{kind}>{regex})' for kind, regex in _REGEX_BY_KIND.items())})(?![^\W_])",
    re.IGNORECASE,
)
_SILENCE_LABELS = {"", "sil", "sp", "<sil>", "<eps>", "<p:>", "#"}
# The number of intervals that a tier declares, in the long and the short text format.
_DECLARED_INTERVAL_COUNT = re.compile(r'"IntervalTier"\s*\n(?:.*\n){3}\D*(\d+)')


class _Interval(NamedTuple):
    start_s: float
    end_s: float
    text: str


@dataclass(frozen=True, slots=True)
class _Tier:
    name: str
    kind: str
    """A key of _REGEX_BY_KIND, or `speaker` for a tier that is only named after its speaker."""
    speaker: str | None
    intervals: list[_Interval]


def read_textgrid(text_file: TextFile) -> Entries:
    from praatio.utilities import errors, textgrid_io

    # praatio needs a final newline, and does not detect a truncated file.
    content = text_file.read().strip() + "\n"
    try:
        parsed_tiers = textgrid_io.parseTextgridStr(content, includeEmptyIntervals=True)["tiers"]
        interval_tiers = [
            (tier["name"], [_Interval(float(start), float(end), text) for start, end, text in tier["entries"]])
            for tier in parsed_tiers
            if tier["class"] == "IntervalTier"
        ]
    except (errors.PraatioException, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"not a valid TextGrid ({error}). Save it from Praat as a text file.") from error
    for (name, intervals), declared_count in zip(
        interval_tiers, _DECLARED_INTERVAL_COUNT.findall(content), strict=False
    ):
        if len(intervals) < int(declared_count):
            raise UserError(
                f"tier {name!r} has {len(intervals)} of its {declared_count} intervals. Copy or save the file again."
            )
    if not interval_tiers:
        raise UserError("has no interval tier. Add one with the transcript.")
    yield from _read_tiers(str(text_file.path), [_build_tier(name, intervals) for name, intervals in interval_tiers])


def read_elan(path: Path) -> Entries:
    from pympi.Elan import Eaf

    validate_document_size(path)
    try:
        document = Eaf(str(path), suppress_version_warning=True)
        annotations = {name: document.get_annotation_data_for_tier(name) for name in document.get_tier_names()}
        origin_ms = int(document.media_descriptors[0].get("TIME_ORIGIN", 0)) if document.media_descriptors else 0
    except Exception as error:  # pympi raises Exception itself.
        raise UserError(f"not a valid ELAN file ({error}). Save it again from ELAN.") from error
    tiers_with_parents = []
    for name, rows in annotations.items():
        parameters = document.get_parameters_for_tier(name)
        aligned_rows = [row for row in rows if None not in row[:2]]
        intervals = [
            _Interval((row[0] + origin_ms) / 1000, (row[1] + origin_ms) / 1000, row[2]) for row in aligned_rows
        ]
        tier = _build_tier(name, intervals, parameters.get("PARTICIPANT"))
        # A dependent tier annotates its parent, unless its name identifies it as the transcript.
        if parameters.get("PARENT_REF") and tier.kind != "utterance":
            continue
        if len(aligned_rows) < len(rows) and tier.kind != "other":
            raise UserError(f"tier {name!r} has annotations without times. Align them in ELAN.")
        tiers_with_parents.append((tier, parameters.get("PARENT_REF")))
    parent_names = {parent_name for tier, parent_name in tiers_with_parents if tier.intervals}
    independent_tiers = [
        tier for tier, _ in tiers_with_parents if tier.name not in parent_names or tier.kind == "utterance"
    ]
    yield from _read_tiers(str(path), independent_tiers)


def _build_tier(name: str, intervals: list[_Interval], participant: str | None = None) -> _Tier:
    """Classify a tier by its `name`: a speaker, a kind or both, as in `Mia`, `words`, `Mia - words` or `tx@Mia`."""
    kinds = {match.lastgroup for match in _TIER_NAME.finditer(name)}
    kind = next((kind for kind in ("other", "word", "utterance") if kind in kinds), "speaker")
    speaker = participant or _TIER_NAME.sub("", name).strip(" -_@.:")
    speech_intervals = [interval for interval in intervals if interval.text.strip() not in _SILENCE_LABELS]
    return _Tier(name, kind, speaker or None, sorted(speech_intervals))


def _read_tiers(file_name: str, tiers: list[_Tier]) -> Entries:
    location = SourceLocation(file_name)
    tiers = [tier for tier in tiers if tier.intervals]
    selected_tiers = yield from _select_tiers(location, tiers)
    if tiers and not selected_tiers:
        names = ", ".join(repr(tier.name) for tier in tiers)
        raise UserError(f"none of its tiers ({names}) is a transcript. Rename the transcript tier to 'transcript'.")
    turns = [
        Turn(location, interval.start_s, interval.end_s, join_texts(interval.text.splitlines()), tier.speaker)
        for tier in selected_tiers
        for interval in (_join_words(tier.intervals) if tier.kind == "word" else tier.intervals)
    ]
    yield from build_timed_label(file_name, sorted(turns, key=lambda turn: turn.start))


def _select_tiers(location: SourceLocation, tiers: list[_Tier]) -> Generator[ValidationIssue, None, list[_Tier]]:
    """Return one of each set of parallel `tiers`, in the order of preference `utterance`, `word`, `speaker`."""
    selected_tiers: list[_Tier] = []
    candidate_tiers = [tier for kind in ("utterance", "word", "speaker") for tier in tiers if tier.kind == kind]
    for tier in candidate_tiers:
        if tier.kind == "word" and any(selected_tier.speaker == tier.speaker for selected_tier in selected_tiers):
            continue
        parallel_tier = next(
            (selected_tier for selected_tier in selected_tiers if _is_parallel(selected_tier, tier)), None
        )
        if parallel_tier is None or (
            tier.kind != "speaker" and tier.speaker and parallel_tier.speaker not in (None, tier.speaker)
        ):
            selected_tiers.append(tier)
        elif parallel_tier.kind == tier.kind:
            raise UserError(
                f"tiers {parallel_tier.name!r} and {tier.name!r} annotate the same times. "
                "Rename the tier that is not speech to 'notes' or 'translation'."
            )
        elif tier.kind == "speaker":
            message = f"tier {tier.name!r} has the times of {parallel_tier.name!r}, and is skipped."
            yield create_warning("unused", location, message)
    return selected_tiers


def _is_parallel(first: _Tier, second: _Tier) -> bool:
    """Return whether `first` and `second` cover nearly the same time, unlike a backchannel and its main speaker."""
    overlap_s = sum(_iter_overlaps(first.intervals, second.intervals))
    durations_s = [sum(interval.end_s - interval.start_s for interval in tier.intervals) for tier in (first, second)]
    return overlap_s > MAX_OVERLAP_FRACTION * min(durations_s) and overlap_s > max(durations_s) / 2


def _iter_overlaps(first: list[_Interval], second: list[_Interval]) -> Iterator[float]:
    first_index = 0
    second_index = 0
    while first_index < len(first) and second_index < len(second):
        first_interval = first[first_index]
        second_interval = second[second_index]
        yield max(
            0, min(first_interval.end_s, second_interval.end_s) - max(first_interval.start_s, second_interval.start_s)
        )
        if first_interval.end_s < second_interval.end_s:
            first_index += 1
        else:
            second_index += 1


def _join_words(words: list[_Interval]) -> list[_Interval]:
    segments = words[:1]
    for word in words[1:]:
        segment = segments[-1]
        if word.start_s - segment.end_s < MIN_PAUSE_S and word.end_s - segment.start_s <= MAX_SEGMENT_S:
            segments[-1] = _Interval(segment.start_s, word.end_s, join_texts([segment.text, word.text]))
        else:
            segments.append(word)
    return segments
