"""Probe the durations and content hashes of audio files, for validation, training, evaluation and transcription."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from asr_ft.audio.duration import AudioDuration, probe_duration
from asr_ft.audio.track import translate_errors
from asr_ft.data.audio_loader import count_fork_workers, create_decode_executor
from asr_ft.data.recording import Recording, include_voice_prompts
from asr_ft.errors import UserError, raise_if_errors
from asr_ft.files import hash_file
from asr_ft.progress import track_progress

# Label times are rounded, and codecs add or drop a frame at the end.
END_TOLERANCE_S = 0.5
FILES_PER_TASK = 32
MAX_WORKERS = 16
TRUNCATED_FLAG = "truncated"
TIME_RANGE_HINT = "Check that the times are in seconds and that the audio file is complete."


@dataclass(frozen=True, slots=True)
class AudioMetadata:
    duration: AudioDuration
    content_hash: str


def probe_files(paths: Sequence[Path]) -> list[AudioMetadata | UserError]:
    """Return the metadata of each of `paths`, or the error that prevents reading it."""
    return _map_files(_probe_file, paths)


def _probe_file(path: Path) -> AudioMetadata:
    return AudioMetadata(probe_duration(path), hash_file(path))


def _map_files[Result](function: Callable[[Path], Result], paths: Sequence[Path]) -> list[Result | UserError]:
    """Return the result or the error of `function` for each of `paths`. Many paths are processed in parallel."""
    task = partial(_try_call, function)
    worker_count = min(count_fork_workers(), MAX_WORKERS, len(paths) // FILES_PER_TASK)
    with create_decode_executor(worker_count) as executor:
        results = executor.map(task, paths, chunksize=FILES_PER_TASK) if worker_count > 1 else map(task, paths)
        return list(track_progress(results, "Checking audio", len(paths), "files"))


def _try_call[Result](function: Callable[[Path], Result], path: Path) -> Result | UserError:
    try:
        with translate_errors(path):
            return function(path)
    except UserError as error:
        return error


def format_truncation_error(path: Path, duration: AudioDuration) -> str | None:
    """Return the error message for a truncated file, or None for a complete one."""
    evidence = duration.describe_truncation()
    if evidence is None:
        return None
    return f"{path}: {evidence}. Copy it again, or convert it to WAV or FLAC to use the intact part."


def resolve_durations(recordings: Sequence[Recording], allow_truncated: bool = False) -> list[Recording]:
    """Return `recordings` with their durations.

    Raises one `UserError` that lists all recordings that are unreadable, out of range or, without `allow_truncated`,
    truncated.
    """
    results = try_resolve_durations(recordings, allow_truncated)
    raise_if_errors([str(result) for result in results if isinstance(result, UserError)])
    return [result for result in results if isinstance(result, Recording)]


def try_resolve_durations(recordings: Sequence[Recording], allow_truncated: bool = True) -> list[Recording | UserError]:
    """Return each of `recordings` with its duration, or its error.

    With `allow_truncated`, a truncated file is not an error: its recordings get TRUNCATED_FLAG in their `flaws`.
    """
    paths = list(dict.fromkeys(recording.audio_path for recording in include_voice_prompts(recordings)))
    durations_by_path = dict(zip(paths, _map_files(probe_duration, paths), strict=True))
    results: list[Recording | UserError] = []
    for recording in recordings:
        try:
            results.append(_resolve_duration(recording, durations_by_path, allow_truncated))
        except UserError as error:
            location = recording.label_location
            results.append(UserError(f"{location}: {error}") if location else error)
    return results


def _resolve_duration(
    recording: Recording, durations_by_path: Mapping[Path, AudioDuration | UserError], allow_truncated: bool
) -> Recording:
    duration = durations_by_path[recording.audio_path]
    if isinstance(duration, UserError):
        raise duration
    if message := format_truncation_error(recording.audio_path, duration):
        if not allow_truncated:
            raise UserError(message)
        if TRUNCATED_FLAG not in recording.flaws:
            recording = replace(recording, flaws=(*recording.flaws, TRUNCATED_FLAG))
    if recording.voice_prompt:
        voice_prompt = _resolve_duration(recording.voice_prompt, durations_by_path, allow_truncated=False)
        recording = replace(recording, voice_prompt=voice_prompt)
    if recording.effects:
        # Its duration is already resolved, and refers to the augmented audio.
        return recording
    return clamp_to_file_duration(recording, duration.duration_s)


def clamp_to_file_duration(recording: Recording, file_duration_s: float) -> Recording:
    """Return `recording` with a duration that ends within `file_duration_s`.

    Raises `UserError` if its time range is empty, or exceeds the file by more than END_TOLERANCE_S.
    """
    if recording.offset_s is None:
        return replace(recording, duration_s=file_duration_s)
    end_s = file_duration_s if recording.duration_s is None else recording.offset_s + recording.duration_s
    past_end_message = (
        f"is past the end of {recording.audio_path.name}, which is {file_duration_s:.2f} s long. "
        "Set an earlier time, or check that the audio file is complete."
    )
    if recording.offset_s >= file_duration_s:
        raise UserError(f"The start time, {recording.offset_s:.10g} s, {past_end_message}")
    if end_s > file_duration_s + END_TOLERANCE_S:
        raise UserError(f"The end time, {end_s:.10g} s, {past_end_message}")
    if end_s <= recording.offset_s:
        raise UserError(f"The time range that starts at {recording.offset_s:.10g} s is empty. Set a later end time.")
    return replace(recording, duration_s=min(end_s, file_duration_s) - recording.offset_s)
