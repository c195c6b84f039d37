"""Serialize transcripts. The JSON format is the label format, so a corrected transcript is valid training data."""

import html
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from asr_ft.data.recording import Recording, Segment


@dataclass(frozen=True)
class OutputFormat:
    suffix: str
    serialize: Callable[[Sequence[Recording]], str]
    supports_multiple_recordings: bool = True


def format_json(recordings: Sequence[Recording], relative_audio_path: bool = False) -> str:
    """Return a JSON object for one recording, or a JSON array for several.

    With `relative_audio_path`, `audio_path` is only the file name, for a label that is stored in the audio's directory.
    """
    labels = []
    for recording in recordings:
        label = _recording_to_dict(recording)
        if relative_audio_path:
            label["audio_path"] = recording.audio_path.name
        labels.append(label)
    return json.dumps(labels[0] if len(labels) == 1 else labels, ensure_ascii=False, indent=2)


def serialize_held_out(recordings: Sequence[Recording]) -> str:
    """Return JSON Lines labels that include each recording's language, so that a later evaluation reuses it."""
    lines = []
    for recording in recordings:
        label = _recording_to_dict(recording)
        if recording.language:
            label["asr_language"] = recording.language
        lines.append(json.dumps(label, ensure_ascii=False) + "\n")
    return "".join(lines)


def _recording_to_dict(recording: Recording) -> dict[str, object]:
    label: dict[str, object] = {}
    if recording.id:
        label["id"] = recording.id
    label["audio_path"] = str(recording.audio_path.absolute())
    if recording.offset_s is None:
        label["audio_duration"] = round(recording.known_duration_s, 3)
    else:
        label["offset"] = round(recording.offset_s, 6)
        label["duration"] = round(recording.known_duration_s, 6)
    if recording.has_timestamps:
        label["segments"] = [_segment_to_dict(recording, segment) for segment in recording.segments]
    else:
        label["text"] = recording.text
        label["speaker"] = recording.segments[0].speaker
    if recording.voice_prompt:
        label["ref_audio"] = str(recording.voice_prompt.audio_path.absolute())
    if recording.context:
        label["customized_context"] = list(recording.context)
    if recording.flaws:
        label["flaws"] = list(recording.flaws)
        if recording.raw_text:
            label["raw_text"] = recording.raw_text
    return label


def _segment_to_dict(recording: Recording, segment: Segment) -> dict[str, object]:
    start_s, end_s = recording.get_segment_bounds(segment)
    speaker_fields = {} if segment.speaker is None else {"speaker": segment.speaker}
    return {**speaker_fields, "start": round(start_s, 3), "end": round(end_s, 3), "text": segment.text}


def get_absolute_times(recording: Recording, segment: Segment) -> tuple[float, float]:
    """Return the start and the end of `segment` relative to the audio file. Only the JSON format stores an offset."""
    start_s, end_s = recording.get_segment_bounds(segment)
    offset_s = recording.offset_s or 0
    return round(start_s + offset_s, 3), round(end_s + offset_s, 3)


def format_text(recordings: Sequence[Recording]) -> str:
    """Return one line for each segment. With several `recordings`, the audio path precedes the lines of each."""
    lines = []
    for recording in recordings:
        if len(recordings) > 1:
            lines.append(f"# {recording.audio_path}")
        lines.extend(format_text_line(recording, segment) for segment in recording.segments)
    return "\n".join(lines)


def format_text_line(recording: Recording, segment: Segment) -> str:
    start_s, end_s = get_absolute_times(recording, segment)
    return f"[{format_timestamp(start_s)} - {format_timestamp(end_s)}] {_prefix_speaker(segment)}"


def format_timestamp(time_s: float) -> str:
    """Format `time_s` as MM:SS.ss."""
    minutes, centiseconds = divmod(round(time_s * 100), 6000)
    return f"{minutes:02d}:{centiseconds / 100:05.2f}"


def _prefix_speaker(segment: Segment) -> str:
    return _join_lines(segment.text if segment.speaker is None else f"Speaker {segment.speaker}: {segment.text}")


def _join_lines(text: str) -> str:
    return " ".join(text.splitlines())


def format_srt(recordings: Sequence[Recording]) -> str:
    cues = []
    for cue_number, (timing_line, segment) in enumerate(_iter_cues(recordings, ","), start=1):
        # SRT has no escaping, and a parser would read a line with this arrow as a timing line.
        text = _prefix_speaker(segment).replace("-->", "→")
        cues.append(f"{cue_number}\n{timing_line}\n{text}\n")
    return "\n".join(cues)


def format_vtt(recordings: Sequence[Recording]) -> str:
    cues = []
    for timing_line, segment in _iter_cues(recordings, "."):
        voice_tag = "" if segment.speaker is None else f"<v {html.escape(str(segment.speaker), quote=False)}>"
        text = _join_lines(voice_tag + html.escape(segment.text, quote=False))
        cues.append(f"{timing_line}\n{text}\n")
    return "\n".join(["WEBVTT\n", *cues])


def _iter_cues(recordings: Sequence[Recording], decimal_mark: str) -> Iterator[tuple[str, Segment]]:
    """Yield the subtitle timing line of each segment of `recordings`, and the segment."""
    for recording in recordings:
        for segment in recording.segments:
            start_s, end_s = get_absolute_times(recording, segment)
            yield f"{_format_cue_time(start_s, decimal_mark)} --> {_format_cue_time(end_s, decimal_mark)}", segment


def _format_cue_time(time_s: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(time_s * 1000), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}".replace(".", decimal_mark)


def format_rttm(recordings: Sequence[Recording]) -> str:
    """Return RTTM lines. If a recording has speaker IDs, a segment without one is non-speech and is omitted."""
    lines = []
    for recording in recordings:
        recording_id = _format_rttm_field(_get_recording_id(recording))
        speaker_segments = [segment for segment in recording.segments if segment.speaker is not None]
        for segment in speaker_segments or recording.segments:
            start_s, end_s = get_absolute_times(recording, segment)
            speaker = _format_rttm_field(str(segment.speaker or 0))
            lines.append(f"SPEAKER {recording_id} 1 {start_s:.3f} {end_s - start_s:.3f} <NA> <NA> {speaker} <NA> <NA>")
    return "\n".join(lines)


def _format_rttm_field(value: str) -> str:
    """Replace the whitespace in `value`, because it separates the fields of a line."""
    return "_".join(value.split())


def format_seglst(recordings: Sequence[Recording]) -> str:
    turns = []
    for recording in recordings:
        for segment in recording.segments:
            start_s, end_s = get_absolute_times(recording, segment)
            turns.append(
                {
                    "session_id": _get_recording_id(recording),
                    "speaker": str(segment.speaker or 0),
                    "words": segment.text,
                    "start_time": start_s,
                    "end_time": end_s,
                }
            )
    return json.dumps(turns, ensure_ascii=False, indent=2)


def _get_recording_id(recording: Recording) -> str:
    return recording.id or recording.audio_path.stem


FORMATS = {
    "text": OutputFormat(".txt", format_text),
    "json": OutputFormat(".json", format_json),
    "srt": OutputFormat(".srt", format_srt, supports_multiple_recordings=False),
    "vtt": OutputFormat(".vtt", format_vtt, supports_multiple_recordings=False),
    "rttm": OutputFormat(".rttm", format_rttm),
    "seglst": OutputFormat(".seglst.json", format_seglst),
}


def derive_unique_names(audio_paths: Sequence[Path]) -> list[str]:
    """Return `audio_paths` relative to their common directory. A suffix is removed unless uniqueness requires it."""
    absolute_paths = [path.absolute() for path in audio_paths]
    common_directory = os.path.commonpath([path.parent for path in absolute_paths])
    relative_paths = [path.relative_to(common_directory) for path in absolute_paths]
    stem_counts = Counter(path.with_suffix("") for path in set(relative_paths))
    names = []
    for path in relative_paths:
        stem_path = path.with_suffix("")
        names.append(path.as_posix() if stem_counts[stem_path] > 1 else stem_path.as_posix())
    return names
