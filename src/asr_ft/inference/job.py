"""One caller's recordings on their way through the engine: chunks become requests, and tokens become segments."""

import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from asr_ft.config.schema import Decoding
from asr_ft.data.recording import Recording, Segment
from asr_ft.errors import UserError
from asr_ft.generation.engine import Engine
from asr_ft.generation.request import GenerationRequest
from asr_ft.generation.scheduler import Priority
from asr_ft.inference.chunk_loader import ChunkLoader, LoadedChunk
from asr_ft.inference.chunking import AudioChunk, ReadFailure, merge_chunk_results, needs_shared_language
from asr_ft.models.protocols import SupportsLanguageDetection
from asr_ft.models.task import ASRRunner, TaskInput, TranscriptionTask

log = logging.getLogger(__name__)

# The duration of the audio that a job transcribes at once. An hour takes 350 MB, and 3 GB of VibeVoice's KV cache.
MAX_ACTIVE_AUDIO_S = 7400.0
# The number of chunks that a shared engine's job loads at once. More would compete with other jobs for the CPU.
SHARED_PREFETCH_COUNT = 2
DRAFT_DECODING = Decoding()


class Runners(NamedTuple):
    main: ASRRunner
    draft: ASRRunner | None = None


class JobEvent(NamedTuple):
    recording_index: int
    value: Segment | Recording | UserError
    """Each segment in order and then the result, or the error that prevented reading the recording."""


@dataclass(eq=False)
class _ChunkState:
    loaded: LoadedChunk
    priority: Priority
    task: TranscriptionTask[Any] | None = None
    request: GenerationRequest | None = None
    segments: list[Segment] = field(default_factory=list)
    """The final segments, with times in the recording."""
    emitted_count: int = 0

    @property
    def chunk(self) -> AudioChunk:
        return self.loaded.chunk

    @property
    def is_done(self) -> bool:
        return self.task is not None and self.request is None


@dataclass
class _RecordingState:
    """The chunks of one recording that are not yet complete, or that follow an incomplete one, in order."""

    chunks: deque[_ChunkState] = field(default_factory=deque)
    results: list[Recording] = field(default_factory=list)
    draft_segments: list[Segment] = field(default_factory=list)
    shares_language: bool = False
    """Whether all chunks use `language`, which is detected once."""
    language: str | None = None


class Job:
    """Transcribes `recordings`, which have durations. The caller alternates `feed_engine`, `Engine.step` and `collect`.

    With `is_interactive`, the first output has priority over throughput. Without `on_loaded`, the job waits for its
    audio, so its batches are reproducible. With it, the job never blocks, and calls it when it has audio to feed.
    """

    def __init__(
        self,
        engine: Engine,
        runners: Runners,
        recordings: Mapping[int, Recording],
        decoding: Decoding,
        is_interactive: bool = False,
        on_loaded: Callable[[], None] | None = None,
    ) -> None:
        self.engine = engine
        self.runners = runners
        self.recordings = recordings
        self.decoding = decoding
        self._needs_urgent_request = is_interactive
        self._should_wait = on_loaded is None
        model = runners.main.model
        draft_spec = runners.draft.model.spec if runners.draft else None
        self._loader = ChunkLoader(model, draft_spec, recordings, on_loaded or (lambda: None))
        self._states = defaultdict[int, _RecordingState](_RecordingState)
        self._events: list[JobEvent] = []
        self._chunk_indices = itertools.count()
        self._merged_s = 0.0
        max_duration_s = max((recording.known_duration_s for recording in recordings.values()), default=0)
        self._chunk_duration_s = min(max_duration_s, model.spec.max_chunk_s)

    @property
    def is_done(self) -> bool:
        return self._loader.is_exhausted and not self._states

    @property
    def transcribed_s(self) -> float:
        chunks = [state for state in self._list_chunks() if state.task and not state.chunk.is_draft]
        return self._merged_s + sum(map(_get_transcribed_s, chunks))

    def wait_for_audio(self, timeout_s: float) -> None:
        """Return when the next chunk is loaded, or after `timeout_s`."""
        self._loader.wait_for_chunk(timeout_s)

    @torch.inference_mode()
    def feed_engine(self) -> None:
        """Add the requests of loaded chunks to the engine, up to one batch of them."""
        while sum(not state.is_done for state in self._list_chunks()) < (max_count := self._get_max_chunk_count()):
            self._loader.prefetch(max_count if self._should_wait else min(max_count, SHARED_PREFETCH_COUNT))
            loaded = self._loader.take_chunk(self._should_wait)
            if loaded is None:
                break
            if isinstance(loaded, ReadFailure):
                self._abort_recording(loaded.recording_index)
                self._events.append(JobEvent(loaded.recording_index, loaded.error))
            else:
                self._add_chunk(loaded)

    @torch.inference_mode()
    def collect(self, advanced_requests: Container[GenerationRequest]) -> list[JobEvent]:
        """Consume the output of an engine step, and return the new events. Raise the error of a failed request."""
        for state in self._list_chunks():
            if state.request in advanced_requests:
                self._consume_output(state)
        for recording_index in list(self._states):
            self._advance_recording(recording_index)
        events = self._events
        self._events = []
        return events

    def close(self) -> None:
        """Remove all requests of this job from the engine, and stop loading."""
        self._loader.close()
        for recording_index in list(self._states):
            self._abort_recording(recording_index)

    def _list_chunks(self) -> list[_ChunkState]:
        return [state for recording_state in self._states.values() for state in recording_state.chunks]

    def _get_max_chunk_count(self) -> int:
        scheduler = self.engine.scheduler
        is_drafting = self.runners.draft is not None
        if scheduler.has_urgent_request or (self._needs_urgent_request and not is_drafting):
            return 1
        memory_limit = int(MAX_ACTIVE_AUDIO_S / max(self._chunk_duration_s, 1))
        return max(1, min(scheduler.batch_size // self.decoding.beam_count, memory_limit))

    def _add_chunk(self, loaded: LoadedChunk) -> None:
        chunk = loaded.chunk
        # Chunks arrive by decreasing duration, so this bounds the next ones.
        self._chunk_duration_s = chunk.recording.known_duration_s
        recording_state = self._states[chunk.recording_index]
        model = self.runners.main.model
        recording_state.shares_language = needs_shared_language(model, self.recordings[chunk.recording_index])
        if loaded.language_sample is not None and isinstance(model, SupportsLanguageDetection):
            recording_state.language = model.detect_language(loaded.language_sample)
        recording_state.chunks.append(_ChunkState(loaded, Priority(self, next(self._chunk_indices))))
        self._advance_recording(chunk.recording_index)

    def _advance_recording(self, recording_index: int) -> None:
        """Start the chunks whose drafts are complete and whose language is known, or is theirs to detect."""
        recording_state = self._states[recording_index]
        is_drafting = False
        is_detecting = False
        for state in list(recording_state.chunks):
            is_draft = state.chunk.is_draft
            if state.task is None and (is_draft or not (is_drafting or is_detecting)):
                self._start_task(state, recording_state)
            if is_draft:
                is_drafting |= not state.is_done
            elif recording_state.shares_language and not recording_state.language:
                is_detecting |= not state.is_done
        self._emit_results(recording_index)

    def _start_task(self, state: _ChunkState, recording_state: _RecordingState) -> None:
        audio = state.loaded.audio
        if state.chunk.is_draft and self.runners.draft:
            runner = self.runners.draft
            task_input = TaskInput(audio.recording, audio.samples, DRAFT_DECODING)
        else:
            runner = self.runners.main
            recording = replace(audio.recording, language=audio.recording.language or recording_state.language)
            self._emit_results(state.chunk.recording_index)
            draft_segments = [segment.shift_times(-audio.offset_s) for segment in recording_state.draft_segments]
            recording_state.draft_segments = []
            task_input = TaskInput(recording, audio.samples, self.decoding, draft_segments)
        state.task = runner.model.create_task(runner, task_input)
        self._submit_next_request(state, state.task)

    def _submit_next_request(self, state: _ChunkState, task: TranscriptionTask[Any]) -> None:
        state.request = task.build_next_request()
        if state.request is None:
            return
        if self._needs_urgent_request and not state.chunk.is_draft:
            self._needs_urgent_request = False
            # The retries and continuations of this chunk are urgent too.
            state.priority = replace(state.priority, is_urgent=True)
        self.engine.add_request(state.request, state.priority)

    def _consume_output(self, state: _ChunkState) -> None:
        task = state.task
        request = state.request
        assert task is not None and request is not None
        if request.error is None:
            segments = state.loaded.audio.filter_segments(task.consume_output(request))
            state.segments += [segment.shift_times(state.chunk.start_s) for segment in segments]
        elif not isinstance(request.error, torch.OutOfMemoryError):
            raise request.error
        elif not task.shorten_requests():
            raise UserError(
                f"{state.chunk.recording.audio_path}: the GPU ran out of memory with a batch of one. "
                "Set `quantization` to 4bit, or lower `num_beams`."
            ) from request.error
        recording_state = self._states[state.chunk.recording_index]
        if recording_state.shares_language:
            recording_state.language = recording_state.language or task.get_language()
        if request.is_done or request.error:
            self.engine.abort_request(request)
            self._submit_next_request(state, task)

    def _emit_results(self, recording_index: int) -> None:
        """Emit the new segments of the recording's leading chunks, and its result after the last chunk."""
        recording_state = self._states[recording_index]
        while recording_state.chunks:
            state = recording_state.chunks[0]
            new_segments = state.segments[state.emitted_count :]
            state.emitted_count = len(state.segments)
            if state.chunk.is_draft:
                recording_state.draft_segments += new_segments
            else:
                self._events += [JobEvent(recording_index, segment) for segment in new_segments]
            if state.task is None or not state.is_done:
                return
            recording_state.chunks.popleft()
            if not state.chunk.is_draft:
                duration_s = state.chunk.recording.known_duration_s
                result = replace(state.task.build_result(), duration_s=duration_s, segments=tuple(state.segments))
                recording_state.results.append(result)
                self._merged_s += duration_s
            if state.chunk.is_last:
                self._finish_recording(recording_index)

    def _finish_recording(self, recording_index: int) -> None:
        result = merge_chunk_results(self._states.pop(recording_index).results)
        if "incomplete" in result.flaws:
            log.warning("%s: the transcript is incomplete. Retries produced no text for part of it.", result.audio_path)
        self._events.append(JobEvent(recording_index, result))

    def _abort_recording(self, recording_index: int) -> None:
        for state in self._states.pop(recording_index, _RecordingState()).chunks:
            if state.request:
                self.engine.abort_request(state.request)


def _get_transcribed_s(state: _ChunkState) -> float:
    if state.task is None or state.is_done:
        return state.chunk.recording.known_duration_s
    end_s = max((segment.end_s or 0 for segment in state.segments[-1:]), default=0)
    return max(state.task.cursor_s, end_s - state.chunk.start_s)
