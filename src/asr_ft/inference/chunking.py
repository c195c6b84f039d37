"""Read recordings as chunks for the model, and merge the results of each recording's chunks."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import soxr

from asr_ft.audio.decode import Samples
from asr_ft.audio.energy_vad import split_at_pauses
from asr_ft.audio.track import EMPTY_AUDIO_MESSAGE
from asr_ft.audio.vad import select_language_sample
from asr_ft.data.audio_loader import stream_waveform, try_load_waveforms
from asr_ft.data.recording import Recording, TokenUsage
from asr_ft.errors import UserError
from asr_ft.models.asr import AnyASRModel, ASRSpec
from asr_ft.models.protocols import SupportsLanguageDetection


@dataclass(frozen=True)
class AudioChunk:
    recording_index: int
    recording: Recording
    """The request, with the duration of `samples`."""
    samples: Samples
    start_s: float = 0.0
    is_last: bool = True
    is_draft: bool = False
    """Whether the draft model transcribes this chunk. It then precedes the chunk that it is a part of."""


@dataclass(frozen=True)
class ReadFailure:
    recording_index: int
    error: UserError


def iter_chunks(
    spec: ASRSpec, recordings: Mapping[int, Recording], draft_spec: ASRSpec | None = None
) -> Generator[AudioChunk | ReadFailure]:
    """Yield the chunks of `recordings`, which are keyed by index, with the longest recordings first."""
    for chunk in _read_chunks(spec, recordings):
        if draft_spec and isinstance(chunk, AudioChunk):
            yield from _split_for_draft_model(chunk, spec.sample_rate, draft_spec)
        yield chunk


def _read_chunks(spec: ASRSpec, recordings: Mapping[int, Recording]) -> Iterator[AudioChunk | ReadFailure]:
    short_indices = []
    for index in _sort_for_decoding(recordings):
        if recordings[index].known_duration_s <= spec.max_chunk_s:
            short_indices.append(index)
            continue
        try:
            yield from _split_recording(spec, index, recordings[index])
        except UserError as error:
            yield ReadFailure(index, error)
    waveforms = try_load_waveforms([recordings[index] for index in short_indices], spec.sample_rate)
    for index, waveform in zip(short_indices, waveforms, strict=True):
        if isinstance(waveform, UserError):
            yield ReadFailure(index, waveform)
        else:
            yield AudioChunk(index, replace(recordings[index], duration_s=len(waveform) / spec.sample_rate), waveform)


def _sort_for_decoding(recordings: Mapping[int, Recording]) -> list[int]:
    """Return the indices by decreasing duration. Ranges of one file stay adjacent, so that it is decoded once."""
    max_durations_s = dict.fromkeys((recording.audio_path for recording in recordings.values()), 0.0)
    for recording in recordings.values():
        max_durations_s[recording.audio_path] = max(max_durations_s[recording.audio_path], recording.known_duration_s)

    def get_sort_key(index: int) -> tuple[object, ...]:
        recording = recordings[index]
        return -max_durations_s[recording.audio_path], recording.audio_path, -recording.known_duration_s

    return sorted(recordings, key=get_sort_key)


def _split_recording(spec: ASRSpec, index: int, recording: Recording) -> Iterator[AudioChunk]:
    start_sample = 0
    # A chunk is yielded once the next one exists, which shows whether it is the last.
    pending_chunk = None
    for samples in _stream_chunks(spec, recording):
        if pending_chunk:
            yield pending_chunk
        chunk_recording = replace(recording, duration_s=len(samples) / spec.sample_rate)
        pending_chunk = AudioChunk(index, chunk_recording, samples, start_sample / spec.sample_rate, is_last=False)
        start_sample += len(samples)
    if pending_chunk is None:
        raise UserError(f"{recording.audio_path}: {EMPTY_AUDIO_MESSAGE}")
    yield replace(pending_chunk, is_last=True)


def _stream_chunks(spec: ASRSpec, recording: Recording) -> Iterator[Samples]:
    return split_at_pauses(stream_waveform(recording, spec.sample_rate), spec.sample_rate, spec.max_chunk_s)


def _split_for_draft_model(chunk: AudioChunk, sample_rate: int, draft_spec: ASRSpec) -> Iterator[AudioChunk]:
    """Yield the parts of `chunk`, with times relative to it. They have no context, which would slow the draft model."""
    start_s = 0.0
    for samples in split_at_pauses([chunk.samples], sample_rate, draft_spec.max_chunk_s):
        draft_samples = soxr.resample(samples, sample_rate, draft_spec.sample_rate)
        recording = Recording(chunk.recording.audio_path, duration_s=len(draft_samples) / draft_spec.sample_rate)
        yield AudioChunk(chunk.recording_index, recording, draft_samples, start_s, is_last=False, is_draft=True)
        start_s += len(samples) / sample_rate


def needs_shared_language(model: AnyASRModel, recording: Recording) -> bool:
    """Return whether `model` must detect one language for all chunks of `recording`."""
    if recording.language or recording.known_duration_s <= model.spec.max_chunk_s:
        return False
    return isinstance(model, SupportsLanguageDetection) and model.needs_language_detection


def read_language_sample(model: AnyASRModel, recording: Recording) -> Samples | None:
    """Return the speech for language detection. This separate read does not buffer the leading non-speech."""
    spec = model.spec
    return select_language_sample(_stream_chunks(spec, recording), spec.sample_rate, model.model_config.vad)


def merge_chunk_results(results: Sequence[Recording]) -> Recording:
    """Merge the `results` of one recording's chunks, whose timestamps are already relative to the recording."""
    if len(results) == 1:
        return results[0]
    return replace(
        results[-1],
        duration_s=round(sum(result.known_duration_s for result in results), 6),
        segments=tuple(segment for result in results for segment in result.segments),
        flaws=tuple(dict.fromkeys(flag for result in results for flag in result.flaws)),
        usage=sum((result.usage for result in results), TokenUsage()),
    )
