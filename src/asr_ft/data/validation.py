"""Validate labels against their audio, and detect duplicates and data leakage between splits."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from asr_ft.data.audio_metadata import (
    END_TOLERANCE_S,
    TIME_RANGE_HINT,
    AudioMetadata,
    clamp_to_file_duration,
    format_truncation_error,
)
from asr_ft.data.issues import ValidationIssue, create_warning
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError

# The fastest speech has about 25 letters per second.
MAX_LETTERS_PER_S = 40
# A wide character, such as a Chinese one, represents a syllable.
LETTERS_PER_WIDE_CHARACTER = 3
# This is added to a segment's duration for the speech rate check, because label times can be too tight.
TIMING_TOLERANCE_S = 1.0
# Time ranges of one file with a shorter overlap are treated as adjacent.
MIN_LEAK_OVERLAP_S = 0.25


def validate_recording(
    recording: Recording, probe_result: AudioMetadata | UserError
) -> tuple[Recording, list[ValidationIssue]]:
    """Return `recording`, with its duration if `probe_result` determines one, and its issues."""
    location = recording.label_location
    if isinstance(probe_result, UserError):
        return recording, [ValidationIssue("audio", location, str(probe_result))]
    if message := format_truncation_error(recording.audio_path, probe_result.duration):
        return recording, [ValidationIssue("audio", location, message)]
    try:
        recording = clamp_to_file_duration(recording, probe_result.duration.duration_s)
    except UserError as error:
        return recording, [ValidationIssue("times", location, str(error))]
    return recording, [*_validate_segments(recording), *_check_empty_transcript(recording)]


def _validate_segments(recording: Recording) -> Iterator[ValidationIssue]:
    for index, segment in enumerate(recording.segments):
        start_s, end_s = recording.get_segment_bounds(segment)
        # A text-only label has no list of segments that an index could refer to.
        segment_index = None if segment.start_s is None else index
        if end_s > recording.known_duration_s + END_TOLERANCE_S:
            message = (
                f"ends at {end_s} s, but {recording.audio_path.name} has a duration of "
                f"{recording.known_duration_s:.2f} s. {TIME_RANGE_HINT}"
            )
            yield ValidationIssue("times", recording.label_location, message, segment_index)
        elif _exceeds_speech_rate(segment.text, end_s - start_s):
            message = (
                f"{len(segment.text)} characters from {start_s:g} to {end_s:g} s exceed the maximum speech rate. "
                "Check the times, and that the text belongs to this audio."
            )
            yield ValidationIssue("text", recording.label_location, message, segment_index)


def _exceeds_speech_rate(text: str, duration_s: float) -> bool:
    max_letter_count = MAX_LETTERS_PER_S * (duration_s + TIMING_TOLERANCE_S)
    # This upper bound avoids the per-character lookup for almost all segments.
    if len(text) * LETTERS_PER_WIDE_CHARACTER <= max_letter_count:
        return False
    letter_count = sum(
        LETTERS_PER_WIDE_CHARACTER if unicodedata.east_asian_width(character) == "W" else 1
        for character in text
        if character.isalnum()
    )
    return letter_count > max_letter_count


def _check_empty_transcript(recording: Recording) -> Iterator[ValidationIssue]:
    if any(segment.text.strip() for segment in recording.segments):
        return
    if recording.get_speaker_ids():
        message = "has speaker labels but no text. Add a transcript, such as STM or SRT."
        yield ValidationIssue("text", recording.label_location, message)
    else:
        message = "has no text, so it is treated as silence. Remove it if it contains speech."
        yield create_warning("blank", recording.label_location, message)


def find_duplicates(
    recordings: Sequence[Recording], metadata_by_path: Mapping[Path, AudioMetadata]
) -> Iterator[ValidationIssue]:
    """Yield a warning for each of `recordings` that has the audio content and the time range of an earlier one."""
    first_by_audio: dict[tuple[str, tuple[float, float]], Recording] = {}
    for recording in recordings:
        audio_key = (metadata_by_path[recording.audio_path].content_hash, recording.get_file_range_s())
        first_recording = first_by_audio.setdefault(audio_key, recording)
        if first_recording is not recording:
            comparison = "the same" if first_recording.text == recording.text else "a different"
            message = (
                f"duplicates the audio of {first_recording.label_location}, with {comparison} text. "
                "Both are used; remove one."
            )
            yield create_warning("duplicate", recording.label_location, message)


def find_leaks(
    train: Sequence[Recording], held_out: Sequence[Recording], metadata_by_path: Mapping[Path, AudioMetadata]
) -> dict[int, Recording]:
    """Map the index of each recording in `train` whose audio overlaps a recording in `held_out` to that recording."""
    held_out_by_hash: dict[str, list[Recording]] = {}
    for recording in sorted(held_out, key=Recording.get_file_range_s):
        held_out_by_hash.setdefault(metadata_by_path[recording.audio_path].content_hash, []).append(recording)
    # A prefix maximum: item i is the recording with the latest end among the first i + 1 of the file.
    latest_ending_by_hash = {
        content_hash: list(itertools.accumulate(recordings, _select_later_end))
        for content_hash, recordings in held_out_by_hash.items()
    }
    leaks = {}
    for index, recording in enumerate(train):
        content_hash = metadata_by_path[recording.audio_path].content_hash
        if content_hash not in held_out_by_hash:
            continue
        start_s, end_s = recording.get_file_range_s()
        margin_s = min(MIN_LEAK_OVERLAP_S, recording.known_duration_s / 4)
        candidate_count = bisect.bisect_left(held_out_by_hash[content_hash], end_s - margin_s, key=_get_file_start_s)
        if not candidate_count:
            continue
        candidate = latest_ending_by_hash[content_hash][candidate_count - 1]
        if _get_file_end_s(candidate) > start_s + margin_s:
            leaks[index] = candidate
    return leaks


def _get_file_start_s(recording: Recording) -> float:
    return recording.get_file_range_s()[0]


def _get_file_end_s(recording: Recording) -> float:
    return recording.get_file_range_s()[1]


def _select_later_end(first: Recording, second: Recording) -> Recording:
    return max(first, second, key=_get_file_end_s)


def find_shared_speakers(train: Sequence[Recording], held_out: Sequence[Recording]) -> Iterator[ValidationIssue]:
    """Yield one warning for each speaker who occurs in both `train` and `held_out`."""
    unreported_speakers = {speaker for recording in train for speaker in recording.get_global_speaker_ids()}
    for recording in held_out:
        for speaker in sorted(recording.get_global_speaker_ids() & unreported_speakers):
            unreported_speakers.remove(speaker)
            message = (
                f"speaker {speaker} is also in the training set. To measure accuracy on unseen speakers, hold out "
                "other speakers."
            )
            yield create_warning("shared_speaker", recording.label_location, message)
