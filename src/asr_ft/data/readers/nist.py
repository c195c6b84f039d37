"""Read STM, RTTM and SegLST files, in which each entry is one speaker turn with the ID of its recording."""

import math
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from asr_ft.data.issues import SourceLocation, ValidationIssue
from asr_ft.data.readers.label_schema import Entries, SegmentLabel, convert_validation_errors
from asr_ft.data.readers.text_io import read_lines
from asr_ft.data.recording import Segment
from asr_ft.data.stm_markup import StmSegment, TimeRange, parse_markup, subtract_ranges

# The optional sixth field, such as <o,f0,male>. It does not match a word such as <unk>.
_STM_LABEL_FIELD = re.compile(r"<(o|NA|[^\s<>]*,[^\s<>]*)?>\s*", re.IGNORECASE)
_STM_FIELD_NAMES = ("session_id", "channel", "speaker", "start", "end", "text")
_STM_GAP_SPEAKER = "inter_segment_gap"
_STM_IGNORED_TEXT = "ignore_time_segment_in_scoring"


class _StmSegmentLabel(SegmentLabel):
    """A segment whose text may have SCTK markup."""

    ignored_ranges_s: Any = ()

    def to_segment(self) -> Segment:
        text, choices = parse_markup(self.text)
        if not choices and not self.ignored_ranges_s:
            return Segment(text, self.start, self.end, self.speaker)
        return StmSegment(text, self.start, self.end, self.speaker, choices, self.ignored_ranges_s)


def is_seglst_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and "session_id" in entry and "words" in entry


def group_turns_by_recording(turns: Iterable[tuple[SourceLocation, Any]]) -> Entries:
    """Yield a label for each `session_id` in `turns`. A session with an invalid turn yields only its issues."""
    sessions_by_id: dict[str, tuple[SourceLocation, list[SegmentLabel]]] = {}
    invalid_session_ids = set()
    for location, turn in turns:
        if not isinstance(turn, dict) or "session_id" not in turn:
            yield ValidationIssue("label", location, "has no session_id. Add one.")
            continue
        session_id = str(turn["session_id"])
        _, segments = sessions_by_id.setdefault(session_id, (location, []))
        try:
            segments.append(SegmentLabel.model_validate(turn))
        except ValidationError as error:
            invalid_session_ids.add(session_id)
            yield from convert_validation_errors(error, location)
    for session_id, (location, segments) in sessions_by_id.items():
        if session_id not in invalid_session_ids:
            yield location, {"id": session_id, "segments": segments}


def read_stm(path: Path) -> Entries:
    """Yield a label for each session in `path`, or for each part between the session's ignored regions."""
    turns = []
    invalid_session_ids = set()
    for location, line in _iter_lines(path):
        turn = {"text": ""} | dict(zip(_STM_FIELD_NAMES, line.split(maxsplit=5), strict=False))
        if label_field := _STM_LABEL_FIELD.match(turn["text"]):
            turn["text"] = turn["text"][label_field.end() :]
        try:
            parse_markup(turn["text"])
        except ValueError as error:
            invalid_session_ids.add(turn["session_id"])
            message = f"text {reprlib.repr(turn['text'])}: {error}. Write an alternation as {{ a / b / @ }}."
            yield ValidationIssue("format", location, message)
        if turn.get("speaker", "").lower() != _STM_GAP_SPEAKER or _STM_IGNORED_TEXT in turn["text"].lower():
            turns.append((location, turn))
    for entry in group_turns_by_recording(turns):
        if isinstance(entry, ValidationIssue):
            yield entry
            continue
        location, session = entry
        if session["id"] not in invalid_session_ids:
            for part_fields in _split_at_ignored_regions(session["segments"]):
                yield location, session | part_fields


def _split_at_ignored_regions(labels: list[SegmentLabel]) -> Iterator[dict[str, Any]]:
    """Yield the fields of each transcribed part of a session's `labels`. The audio between parts is excluded."""
    segments = [label for label in labels if _STM_IGNORED_TEXT not in label.text.lower()]
    # A region may overlap transcribed speech, for example on the other channel of a call. That speech is retained.
    ignored_ranges_s = tuple(
        subtract_ranges(
            [(label.start, label.end) for label in labels if _STM_IGNORED_TEXT in label.text.lower()],
            [(segment.start, segment.end) for segment in segments],
        )
    )
    if not ignored_ranges_s:
        yield {"segments": [_StmSegmentLabel.model_construct(**dict(segment)) for segment in segments]}
        return
    for start_s, end_s in subtract_ranges([(0, math.inf)], ignored_ranges_s):
        part_segments = [segment for segment in segments if start_s <= segment.start and segment.end <= end_s]
        if any(segment.text for segment in part_segments):
            shifted_segments = [_shift_into_part(segment, start_s, ignored_ranges_s) for segment in part_segments]
            yield {"start": start_s, "end": None if end_s == math.inf else end_s, "segments": shifted_segments}


def _shift_into_part(segment: SegmentLabel, offset_s: float, ignored_ranges_s: tuple[TimeRange, ...]) -> SegmentLabel:
    return _StmSegmentLabel.model_construct(
        text=segment.text,
        start=round(segment.start - offset_s, 6),
        end=round(segment.end - offset_s, 6),
        speaker=segment.speaker,
        ignored_ranges_s=ignored_ranges_s,
    )


def read_rttm(path: Path) -> Entries:
    """Yield a label for each recording in `path`, with speaker turns that have no text."""
    turns = []
    for location, line in _iter_lines(path):
        fields = line.split()
        if fields[0].upper() != "SPEAKER":
            continue
        try:
            start_s = float(fields[3])
            end_s = round(start_s + float(fields[4]), 6)
            turn = {"session_id": fields[1], "start": start_s, "end": end_s, "speaker": fields[7], "text": ""}
        except IndexError, ValueError:
            message = "expected SPEAKER FILE CHANNEL START DURATION <NA> <NA> NAME. Correct the line."
            yield ValidationIssue("format", location, message)
        else:
            turns.append((location, turn))
    yield from group_turns_by_recording(turns)


def _iter_lines(path: Path) -> Iterable[tuple[SourceLocation, str]]:
    for line_number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if line and not line.startswith(";"):
            yield SourceLocation(str(path), line_number), line
