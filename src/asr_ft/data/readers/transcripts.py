"""Read plain-text transcripts, with or without timestamps, each of which labels the audio file with the same stem."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from asr_ft.data.issues import SourceLocation, ValidationIssue
from asr_ft.data.readers.label_schema import Entries, Turn, build_timed_label, parse_seconds
from asr_ft.data.readers.speakers import (
    find_speaker_names,
    is_generic_speaker,
    is_personal_name,
    normalize_speaker,
    split_turns,
)
from asr_ft.data.readers.subtitles import parse_subtitles
from asr_ft.data.readers.text_io import TextFile
from asr_ft.text.scripts import join_texts

_DIGIT = re.compile(r"\d")
_CLOCK = r"\d+(?::\d\d){1,2}(?:[.,]\d+)?"
_TIME = r"\d[\d:]*(?:[.,]\d+)?s?"
_DECIMAL = r"\d+[.,]\d+"
_SEPARATOR = r"\s*(?:-{1,2}>|[-–—→~])\s*"
_NAME = r"(?P<name>[^\W\d][^:：\[\]\t]{0,47}?)"
_TEXT = r"(?:\s*[-–:：|](?=\s|$))?\s*(?P<text>.*)"

# Layouts with the start and the end of each line. The text may also follow on the next lines.
# `asr-ft transcribe`, Whisper, whisper.cpp and faster-whisper write the first, and Audacity the second.
_BRACKETED_RANGE = re.compile(rf"\[\s*(?P<start>{_TIME}){_SEPARATOR}(?P<end>{_TIME})\s*\]:?\s*(?P<text>.*)")
_TAB_RANGE = re.compile(rf"(?P<start>{_TIME}) *\t *(?P<end>{_TIME})(?: *\t(?P<text>.*))?")
_NAMED_RANGE = re.compile(rf"(?:{_NAME}\s*)?[\[(](?P<start>{_CLOCK}){_SEPARATOR}(?P<end>{_CLOCK})[\])]{_TEXT}")
_CLOCK_RANGE = re.compile(rf"(?P<start>{_CLOCK})(?:{_SEPARATOR}|\s+)(?P<end>{_CLOCK})(?![\d:]){_TEXT}")
_DECIMAL_RANGE = re.compile(rf"(?P<start>{_DECIMAL}|0)\s+(?P<end>{_DECIMAL})\s+(?P<text>.*)")
_RANGE_LAYOUTS = (_BRACKETED_RANGE, _TAB_RANGE, _NAMED_RANGE, _CLOCK_RANGE, _DECIMAL_RANGE)
# Layouts with only the start of each turn, as in meeting software, transcription services and LRC files.
_BRACKETED_START = re.compile(rf"(?:{_NAME}:?\s*)?[\[(](?P<start>{_CLOCK})[\])]{_TEXT}")
_NAMED_START = re.compile(rf"{_NAME}(?:\s+[-–|])?:?\s+(?P<start>{_CLOCK}):?")
_LEADING_START = re.compile(rf"(?P<start>{_CLOCK})(?![\d:.,]\d){_TEXT}")
_START_LAYOUTS = (_BRACKETED_START, _NAMED_START, _LEADING_START)
# A time that cannot be transcribed speech: `10:30` may be spoken, `00:10:30`, `0:03` and `[10:30]` are not.
_TIMESTAMP = re.compile(
    r"(?<![\d:])0?0:\d\d:\d\d|\d:\d\d[.,]\d{3}\b|[\[<{]\d+:\d\d[\d:.,]*[\]>}]|\(0?0:\d\d\)|\d\s*-->\s*\d"
    r"|<\|?\d+\.\d+\|?>|\[\s*\d+\.\d+s?\s*(?:[-,]\s*\d+\.\d+s?\s*)?\]"
)
_TIMESTAMP_IN_CONTEXT = re.compile(r"(?<![\d:])0?0:\d\d|\d:\d\d[:.,]\d|\S(?: {2,}|\t)\d+:\d\d$")
_NUMERIC_RANGE = re.compile(r"(?<![\w.])\d+\.\d+s?[\s,;|–-]+\d+\.\d+|(?:^|\t)\d[\d.]*\t\d[\d.]*(?:\t|$)")
# HTK counts in units of 100 ns, and TIMIT in samples.
_INTEGER_RANGE = re.compile(r"(?P<start>\d+) +(?P<end>\d{4,}) +\S")
# Audacity's frequency range below a label, LRC's tags and Otter's footer.
_METADATA_LINE = re.compile(r"\\\t[-\d.,]+\t[-\d.,]+|\[(?:ar|ti|al|by|length):.*\]|Transcribed by https://otter\.ai")
# Transcription services add the time to tags, as in [inaudible 00:01:02].
_TIMED_SOUND_TAG = re.compile(rf"\[([a-z ]+) {_CLOCK}\]", re.IGNORECASE)
_PADDED_HEADER_TIME = re.compile(r"(?: {2,}|\t)[\d:]+$")
_SUBTITLE_TIMING = re.compile(rf"{_CLOCK}\s*-->\s*{_CLOCK}(?:\s+\w+:\S+)*")


@dataclass(slots=True)
class _Block:
    """A line with timestamps, and the text that belongs to it."""

    location: SourceLocation
    start: str | float
    end: str | float | None
    speaker: str | None
    lines: list[str] = field(default_factory=list)


def read_plain_text(text_file: TextFile, probe_duration_s: Callable[[], float | None]) -> Entries:
    """Yield the label of `text_file`. If its turns have only start times, the last ends at `probe_duration_s()`."""
    file_name = str(text_file.path)
    raw_lines = text_file.read_visible_lines()
    numbered_lines = enumerate((_TIMED_SOUND_TAG.sub(r"[\1]", line.strip()) for line in raw_lines), 1)
    lines = {line_number: line for line_number, line in numbered_lines if line and not _METADATA_LINE.fullmatch(line)}
    if not any(map(_DIGIT.search, lines.values())):
        return _read_untimed_lines(file_name, lines)
    if any(_SUBTITLE_TIMING.fullmatch(line) for line in lines.values()):
        return parse_subtitles(file_name, raw_lines)
    for layout in (*_RANGE_LAYOUTS, *_START_LAYOUTS):
        matches = {line_number: match for line_number, line in lines.items() if (match := _match_layout(layout, line))}
        if matches and _is_timed_layout(layout, list(matches.values()), len(lines)):
            return _read_timed_lines(file_name, lines, _remove_spoken_times(layout, matches), probe_duration_s)
    if (line_number := _find_unknown_layout_line(lines)) is not None:
        return iter([_create_unknown_layout_issue(SourceLocation(file_name, line_number), lines[line_number])])
    return _read_untimed_lines(file_name, lines)


def _match_layout(layout: re.Pattern[str], line: str) -> re.Match[str] | None:
    match = layout.fullmatch(line)
    name = match and match.groupdict().get("name")
    if match and name and not is_generic_speaker(name) and not is_personal_name(name):
        # A display name is arbitrary text. A time after several spaces or a tab still identifies a header.
        return match if _PADDED_HEADER_TIME.search(line) else None
    return match


def _is_timed_layout(layout: re.Pattern[str], matches: list[re.Match[str]], line_count: int) -> bool:
    """Return whether lines that match `layout` are timed lines, rather than speech such as `10:30 works for me`."""
    if any(map(_is_unambiguous_timestamp, matches)):
        return True
    if layout is _BRACKETED_RANGE:
        return len(matches) == line_count or any(not match["start"].isdigit() for match in matches)
    if layout is _TAB_RANGE:
        return True
    if layout is _DECIMAL_RANGE:
        return len(matches) >= max(2, line_count / 2)
    if any(_TIMESTAMP_IN_CONTEXT.search(match[0][: match.end("start")]) for match in matches):
        return len(matches) > 1 or not matches[0].groupdict().get("text") or layout in _RANGE_LAYOUTS
    starts = [[int(part) for part in re.findall(r"\d+", match["start"])] for match in matches]
    return len(matches) >= max(3, line_count / 3) and starts == sorted(starts)


def _remove_spoken_times(layout: re.Pattern[str], matches: dict[int, re.Match[str]]) -> dict[int, re.Match[str]]:
    """Remove lines such as `At 10:30` and `10:30 works`, which differ in form from most headers of their file."""
    if layout is _NAMED_START:
        headers = {line_number: match for line_number, match in matches.items() if _PADDED_HEADER_TIME.search(match[0])}
    elif layout is _LEADING_START:
        headers = {line_number: match for line_number, match in matches.items() if not match["text"]}
    else:
        return matches
    if len(headers) <= len(matches) / 2:
        return matches
    return {
        line_number: match
        for line_number, match in matches.items()
        if line_number in headers or _is_unambiguous_timestamp(match)
    }


def _is_unambiguous_timestamp(match: re.Match[str]) -> bool:
    return bool(_TIMESTAMP.search(match[0])) or is_generic_speaker(match.groupdict().get("name") or "")


def _read_timed_lines(
    file_name: str,
    lines: dict[int, str],
    matches: dict[int, re.Match[str]],
    probe_duration_s: Callable[[], float | None],
) -> Entries:
    has_end_times = "end" in next(iter(matches.values())).groupdict()
    has_inline_text = has_end_times and sum(bool(match["text"]) for match in matches.values()) > len(matches) / 2
    blocks: list[_Block] = []
    issues = []
    for line_number, line in lines.items():
        location = SourceLocation(file_name, line_number)
        groups = matches[line_number].groupdict() if line_number in matches else {}
        text = (groups.get("text") or "").strip() if groups else line
        if _TIMESTAMP.search(text) or (groups and "\t" in text):
            issues.append(_create_unknown_layout_issue(location, line))
        elif groups:
            speaker = groups.get("name") and normalize_speaker(groups["name"])
            blocks.append(_Block(location, groups["start"], groups.get("end"), speaker, [text] if text else []))
        elif blocks and not has_inline_text:
            blocks[-1].lines.append(line)
        else:
            message = "has no timestamps, unlike other lines. Add them, merge it into the previous line, or remove it."
            issues.append(ValidationIssue("format", location, message))
    if issues:
        yield from issues
        return
    if not has_end_times:
        _infer_end_times(blocks, probe_duration_s())
    yield from build_timed_label(file_name, _build_turns(blocks))


def _infer_end_times(blocks: list[_Block], duration_s: float | None) -> None:
    """End each block at the start of the next. Without audio, as in scoring, the last one has zero duration."""
    for block, next_block in itertools.pairwise(blocks):
        block.end = next_block.start
    try:
        blocks[-1].end = max(parse_seconds(blocks[-1].start), round(duration_s or 0, 3))
    except ValueError:
        # `build_timed_label` reports the invalid start.
        blocks[-1].end = blocks[-1].start


def _build_turns(blocks: list[_Block]) -> list[Turn]:
    # In `00:00:03 Mia Chen`, with the speech on the next line, the text of the timed line is the speaker.
    if all(not block.speaker and len(block.lines) > 1 and _is_speaker_name(block.lines[0]) for block in blocks):
        for block in blocks:
            block.speaker = normalize_speaker(block.lines.pop(0))
    speaker_names = find_speaker_names([block.lines for block in blocks if not block.speaker])
    turns = []
    for block in blocks:
        speaker_turns = [(block.speaker, block.lines)] if block.speaker else split_turns(block.lines, speaker_names)
        # A block without text still yields a turn, so that its timestamps are validated.
        for speaker, lines in speaker_turns or [(None, [])]:
            turns.append(Turn(block.location, block.start, block.end, join_texts(lines), speaker))
    return turns


def _is_speaker_name(line: str) -> bool:
    return is_generic_speaker(line) or (is_personal_name(line) and line[-1].isalnum() and line[0].isupper())


def _read_untimed_lines(file_name: str, lines: dict[int, str]) -> Entries:
    # A generic speaker label on a separate line is a heading.
    texts = [
        f"{line}:" if is_generic_speaker(line) and line[-1].isdigit() and len(lines) > 1 else line
        for line in lines.values()
    ]
    # The only line of a clip may start with a title, as in `Star Wars: ...`.
    speaker_names = {
        name for name in find_speaker_names([[text] for text in texts]) if len(texts) > 1 or is_generic_speaker(name)
    }
    turns = split_turns(texts, speaker_names)
    speakers = {speaker for speaker, _ in turns}
    text = join_texts(line for _, turn_lines in turns for line in turn_lines)
    yield SourceLocation(file_name), {"text": text, "speaker": speakers.pop() if len(speakers) == 1 else None}


def _find_unknown_layout_line(lines: dict[int, str]) -> int | None:
    """Return the number of the first line that has timestamps in a layout that is not supported."""
    if timestamp_line_numbers := [line_number for line_number, line in lines.items() if _TIMESTAMP.search(line)]:
        return timestamp_line_numbers[0]
    range_line_numbers = [
        line_number
        for line_number, line in lines.items()
        if _NUMERIC_RANGE.search(line) or _TIMESTAMP_IN_CONTEXT.search(line)
    ]
    if len(range_line_numbers) >= max(2, len(lines) / 2):
        return range_line_numbers[0]
    matches = [_INTEGER_RANGE.match(line) for line in lines.values()]
    if matches and all(matches) and (len(matches) > 1 or (matches[0] and matches[0]["start"] == "0")):
        return next(iter(lines))
    return None


def _create_unknown_layout_issue(location: SourceLocation, line: str) -> ValidationIssue:
    remedy = "Write each line as `[00:01.50 - 00:03.00] text`, use SRT, or remove the times."
    return ValidationIssue("format", location, f"{line[:60]!r} has times in an unknown layout. {remedy}")
