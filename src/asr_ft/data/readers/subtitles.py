"""Read SRT and WebVTT files, each of which labels the audio file with the same stem.

No subtitle library is used, because they silently skip a cue with a malformed time, and drop WebVTT's speakers.
"""

import html
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from asr_ft.data.issues import SourceLocation, ValidationIssue
from asr_ft.data.readers.label_schema import Entries, Turn, build_timed_label, parse_seconds
from asr_ft.data.readers.speakers import find_speaker_names, split_turns
from asr_ft.data.readers.suffixes import VTT_SUFFIX
from asr_ft.data.readers.text_io import TextFile
from asr_ft.text.scripts import join_texts

# A hold cue is at most this long, and contains no new speech. It only keeps the previous line on the screen.
MAX_HOLD_CUE_S = 0.05
# Cues that are closer than this are displayed without interruption.
MAX_CUE_GAP_S = 0.5
# In rolling captions, at least this fraction of the multi-line cues repeats a line of the cue before.
MIN_ROLLING_FRACTION = 0.6

_TIMING_PATTERN = re.compile(r"\s*(?P<start>\d[\d:.,]*\S*?)\s*-->\s*(?P<end>\S*)")
_MALFORMED_TIMING_PATTERN = re.compile(
    r"\s*\d+:\d\d\S*\s*[-–—>→]+\s*\d+:\d\d[.,:]\d|\s*\d+:\d\d:\d\d[.,]\d{3}|\s*-->\s*\d"
)
_VTT_METADATA_PATTERN = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)\b|[\w-]+[:=]\s*\S+$")
_VOICE_TAG_PATTERN = re.compile(r"<v(?:\.\S+)?\s+([^>]+)>")
_MARKUP_PATTERN = re.compile(
    r"</?(?:[biucv]|font|lang|ruby)(?:[.\s][^>]*)?>|<rt>.*?</rt>|<[\d:.]+>|\{\\[^}]*\}", re.IGNORECASE
)
_HIGHLIGHT_PATTERN = re.compile(r"<(?:u|b|font)[\s>]", re.IGNORECASE)
_MISSING_TIMES_MESSAGE = "a cue has no times. Add a line such as 00:00:01,000 --> 00:00:02,500 above its text."


@dataclass(frozen=True, slots=True)
class _Cue:
    location: SourceLocation
    start_s: float
    end_s: float
    lines: list[str]
    """The text lines, including markup."""
    has_blank_first_row: bool

    def get_plain_lines(self) -> list[str]:
        return [plain_line for line in self.lines if (plain_line := _MARKUP_PATTERN.sub("", line).strip())]

    def get_text(self) -> str:
        return join_texts(self.get_plain_lines())

    def is_contiguous_with(self, previous: _Cue) -> bool:
        return self.start_s - previous.end_s < MAX_CUE_GAP_S

    def has_word_times(self) -> bool:
        return any("><c>" in line for line in self.lines)

    def is_hold(self) -> bool:
        return self.end_s - self.start_s <= MAX_HOLD_CUE_S


def read_subtitles(text_file: TextFile) -> Entries:
    return parse_subtitles(str(text_file.path), text_file.read_visible_lines())


def parse_subtitles(file_name: str, lines: list[str]) -> Entries:
    is_vtt = file_name.lower().endswith(VTT_SUFFIX) or lines[0].startswith("WEBVTT")
    results = list(_parse_cues(file_name, lines, is_vtt))
    if issues := [result for result in results if isinstance(result, ValidationIssue)]:
        yield from issues
        return
    cues = _remove_repeated_captions([result for result in results if isinstance(result, _Cue)])
    untagged_cues = (cue for cue in cues if not _VOICE_TAG_PATTERN.search(" ".join(cue.lines)))
    speaker_names = find_speaker_names([cue.get_plain_lines() for cue in untagged_cues])
    turns = [turn for cue in cues for turn in _parse_turns(cue, speaker_names, is_vtt)]
    yield from build_timed_label(file_name, turns)


def _parse_cues(file_name: str, lines: list[str], is_vtt: bool) -> Iterator[_Cue | ValidationIssue]:
    # A second conversion of Windows line endings puts an empty line after every line.
    line_stride = 2 if len(lines) > 4 and not any(lines[1::2]) else 1
    lines = lines[::line_stride]

    def get_location(index: int) -> SourceLocation:
        return SourceLocation(file_name, index * line_stride + 1)

    timing_indices = [
        index
        for index, line in enumerate(lines)
        if _TIMING_PATTERN.match(line) or _MALFORMED_TIMING_PATTERN.match(line)
    ]
    if not timing_indices:
        if "".join(lines).strip() not in ("", "WEBVTT"):
            yield ValidationIssue(
                "format",
                SourceLocation(file_name),
                "contains no times such as 00:00:01,000 --> 00:00:02,500. Add them.",
            )
        return
    for index in range(timing_indices[0] - 1):
        if lines[index].strip().isdigit() and any(line.strip() for line in lines[index + 1 : timing_indices[0]]):
            yield ValidationIssue("format", get_location(index), _MISSING_TIMES_MESSAGE)
    split_body = _split_vtt_body if is_vtt else _split_srt_body
    for index, next_index in zip(timing_indices, [*timing_indices[1:], len(lines)], strict=True):
        if not (timing_match := _TIMING_PATTERN.match(lines[index])):
            yield ValidationIssue(
                "format", get_location(index), "a cue's times need `-->` between them. Correct the line."
            )
            continue
        text_lines, untimed_index = split_body(lines, index, next_index)
        if untimed_index is not None:
            yield ValidationIssue("format", get_location(untimed_index), _MISSING_TIMES_MESSAGE)
        try:
            start_s, end_s = map(parse_seconds, timing_match.group("start", "end"))
        except ValueError as error:
            yield ValidationIssue("label", get_location(index), f"{timing_match[0].strip()}: {error}.")
        else:
            has_blank_first_row = bool(text_lines) and not lines[index + 1].strip()
            yield _Cue(get_location(index), start_s, end_s, text_lines, has_blank_first_row)


def _split_srt_body(lines: list[str], timing_index: int, next_index: int) -> tuple[list[str], int | None]:
    """Return the text lines of a cue, and the index of any line after it that starts a cue without times."""
    indices = [index for index in range(timing_index + 1, next_index) if lines[index].strip()]
    cue_number = _find_cue_number(lines, timing_index)
    next_number = None
    if indices and lines[indices[-1]].strip().isdecimal():
        precedes_timing = next_index < len(lines) and (cue_number is not None or indices[-1] == next_index - 1)
        if precedes_timing or (len(indices) > 1 and not lines[indices[-1] - 1].strip()):
            next_number = int(lines[indices.pop()])
    is_consecutive = cue_number is not None and next_number == cue_number + 1
    for index in indices:
        line = lines[index].strip()
        starts_block = index != indices[0] and not lines[index - 1].strip()
        is_skipped_number = cue_number is not None and line == str(cue_number + 1) and next_number is not None
        # If no cue number is missing, a blank line is part of the cue's text.
        if not is_consecutive and (starts_block or (is_skipped_number and index != indices[-1])):
            return [], index
        if starts_block and line.isdecimal() and index != indices[-1]:
            return [], index
    return [lines[index].strip() for index in indices], None


def _find_cue_number(lines: list[str], timing_index: int) -> int | None:
    line = "".join(lines[max(0, timing_index - 1) : timing_index]).strip()
    return int(line) if line.isdecimal() else None


def _split_vtt_body(lines: list[str], timing_index: int, next_index: int) -> tuple[list[str], int | None]:
    """Split a cue as `_split_srt_body` does. Only an empty line ends it: YouTube writes a space for a blank row."""
    last_index = next_index - 1
    if next_index < len(lines) and last_index > timing_index + 1 and lines[last_index].strip():
        is_identifier = not lines[last_index - 1].strip() or lines[last_index].strip().isdecimal()
        if is_identifier:
            next_index -= 1
    end_index = next((index for index in range(timing_index + 1, next_index) if not lines[index]), next_index)
    for index in range(end_index + 1, next_index):
        if lines[index].strip() and not lines[index - 1] and not _VTT_METADATA_PATTERN.match(lines[index]):
            return [], index
    return [line.strip() for line in lines[timing_index + 1 : end_index] if line.strip()], None


def _remove_repeated_captions(cues: list[_Cue]) -> list[_Cue]:
    """Deduplicate the text that consecutive `cues` redisplay. Text that is repeated in the speech is retained."""
    cues = cues[:1] + [cue for previous, cue in itertools.pairwise(cues) if not _is_duplicate(previous, cue)]
    cues = cues[:1] + [_restore_line_break(*pair) for pair in itertools.pairwise(cues)]
    highlighted_cues = [cue for cue in cues if _find_highlight(cue) is not None]
    if sum(_has_moved_highlight(*pair) for pair in itertools.pairwise(highlighted_cues)) >= 2:
        return _merge_cues(cues, _is_karaoke_continuation)
    if sum(_is_text_extension(*pair) for pair in itertools.pairwise(cues)) >= max(3, (len(cues) - 1) / 2):
        cues = _merge_cues(cues, _is_text_extension)
    is_rolling = _is_rolling(cues)
    deduplicated_cues = cues[:1]
    for previous, cue in itertools.pairwise(cues):
        carried_count = _count_carried_lines(previous, cue) if is_rolling or cue.is_hold() else 0
        lines = [line for line in cue.lines if _MARKUP_PATTERN.sub("", line).strip()]
        deduplicated_cues.append(replace(cue, lines=lines[carried_count:]) if carried_count else cue)
    return deduplicated_cues


def _is_duplicate(previous: _Cue, cue: _Cue) -> bool:
    return (cue.start_s, cue.end_s, cue.lines) == (previous.start_s, previous.end_s, previous.lines)


def _restore_line_break(previous: _Cue, cue: _Cue) -> _Cue:
    """Split the line of `cue` if a converter joined it with the line carried over from the hold cue `previous`."""
    if not previous.is_hold() or len(previous.lines) != 1 or len(cue.lines) != 1:
        return cue
    new_line = cue.lines[0].removeprefix(f"{previous.lines[0]} ")
    return cue if new_line == cue.lines[0] else replace(cue, lines=[previous.lines[0], new_line])


def _is_rolling(cues: list[_Cue]) -> bool:
    """Return whether `cues` are roll-up captions, in which each cue repeats the last line of the previous one."""
    if any(cue.has_word_times() for cue in cues):
        return True
    repeating_cues = [cue for previous, cue in itertools.pairwise(cues) if _count_carried_lines(previous, cue)]
    # One repeated line may be repeated speech, unless the file also has the hold cues of automatic captions.
    min_count = 1 if any(cue.is_hold() for cue in repeating_cues) else 2
    multiline_count = sum(len(cue.lines) > 1 for cue in cues)
    return sum(len(cue.lines) > 1 for cue in repeating_cues) >= max(min_count, MIN_ROLLING_FRACTION * multiline_count)


def _count_carried_lines(previous: _Cue, cue: _Cue) -> int:
    """Count the first lines of `cue` that were the last lines of `previous`."""
    previous_lines = previous.get_plain_lines()
    lines = cue.get_plain_lines()
    # A cue that displays the same lines again has scrolled by one, so its last line was spoken again.
    has_new_line = not cue.is_hold() and (len(lines) > 1 or cue.has_blank_first_row or cue.has_word_times())
    max_count = len(lines) - 1 if lines == previous_lines and has_new_line else len(lines)
    return next((count for count in range(max_count, 0, -1) if previous_lines[-count:] == lines[:count]), 0)


def _find_highlight(cue: _Cue) -> int | None:
    match = _HIGHLIGHT_PATTERN.search(" ".join(cue.lines))
    return match.start() if match else None


def _is_karaoke_continuation(previous: _Cue, cue: _Cue) -> bool:
    """Return whether `cue` redisplays `previous`, as karaoke subtitles do for each word and each pause."""
    if not cue.is_contiguous_with(previous) or cue.get_text() != previous.get_text():
        return False
    return _find_highlight(cue) != 0 or _find_highlight(previous) is None


def _has_moved_highlight(previous: _Cue, cue: _Cue) -> bool:
    return _find_highlight(previous) != _find_highlight(cue) and cue.get_text() == previous.get_text()


def _is_text_extension(previous: _Cue, cue: _Cue) -> bool:
    """Return whether `cue` appends to the text of `previous`, as paint-on captions do for each word."""
    previous_text = previous.get_text()
    is_prefix = previous_text not in ("", cue.get_text()) and cue.get_text().startswith(previous_text)
    return is_prefix and cue.is_contiguous_with(previous) and previous.lines[-1] not in cue.lines


def _merge_cues(cues: list[_Cue], is_continuation: Callable[[_Cue, _Cue], bool]) -> list[_Cue]:
    """Merge each run of `cues` that `is_continuation` links into one cue with the text of the last."""
    merged_cues = cues[:1]
    for previous, cue in itertools.pairwise(cues):
        if is_continuation(previous, cue):
            merged_cues[-1] = replace(merged_cues[-1], end_s=cue.end_s, lines=cue.lines)
        else:
            merged_cues.append(cue)
    return merged_cues


def _parse_turns(cue: _Cue, speaker_names: set[str], is_escaped: bool) -> Iterator[Turn]:
    spans = [None, *_VOICE_TAG_PATTERN.split("\n".join(cue.lines))]
    for voice, span in zip(spans[::2], spans[1::2], strict=True):
        lines = [line.strip() for line in _MARKUP_PATTERN.sub("", span or "").split("\n") if line.strip()]
        turns = [(voice, lines)] if voice else split_turns(lines, speaker_names)
        for speaker, turn_lines in turns:
            if text := join_texts(turn_lines):
                speaker_name = speaker and html.unescape(speaker)
                yield Turn(
                    cue.location, cue.start_s, cue.end_s, html.unescape(text) if is_escaped else text, speaker_name
                )
