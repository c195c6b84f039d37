"""Decode audio and run the VAD in background threads, so that the engine's thread only runs the model."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from asr_ft.audio.decode import Samples
from asr_ft.audio.energy_vad import is_silent
from asr_ft.audio.vad import LANGUAGE_SPEECH_S
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.inference.chunking import AudioChunk, ReadFailure, iter_chunks, needs_shared_language, read_language_sample
from asr_ft.inference.speech_filter import FilteredAudio
from asr_ft.models.asr import AnyASRModel, ASRSpec


@dataclass(frozen=True)
class LoadedChunk:
    chunk: AudioChunk
    audio: FilteredAudio
    language_sample: Samples | None = None
    """For the first of several chunks, the audio that determines their language, unless this chunk itself does."""


class ChunkLoader:
    """Loads the chunks of `recordings` in order. `on_loaded` is called from another thread after each of them."""

    def __init__(
        self,
        model: AnyASRModel,
        draft_spec: ASRSpec | None,
        recordings: Mapping[int, Recording],
        on_loaded: Callable[[], None],
    ) -> None:
        self.model = model
        self.recordings = recordings
        self.on_loaded = on_loaded
        self.is_exhausted = False
        self._chunks = iter_chunks(model.spec, recordings, draft_spec)
        self._reader = ThreadPoolExecutor(1)
        self._vad_pool = ThreadPoolExecutor(torch.get_num_threads())
        self._futures: deque[Future[LoadedChunk | ReadFailure | None]] = deque()

    def prefetch(self, chunk_count: int) -> None:
        """Start loading, until `chunk_count` chunks are loading or loaded."""
        while len(self._futures) < chunk_count and not self.is_exhausted:
            future = self._vad_pool.submit(self._filter_chunk, self._reader.submit(next, self._chunks, None))
            future.add_done_callback(lambda _: self.on_loaded())
            self._futures.append(future)

    def wait_for_chunk(self, timeout_s: float) -> None:
        self.prefetch(1)
        wait(itertools.islice(self._futures, 1), timeout_s)

    def take_chunk(self, should_wait: bool) -> LoadedChunk | ReadFailure | None:
        """Return the next chunk, or None if there are no more, or if it is still loading and `should_wait` is false."""
        self.prefetch(1)
        if self.is_exhausted or not (should_wait or self._futures[0].done()):
            return None
        loaded_chunk = self._futures.popleft().result()
        self.is_exhausted = loaded_chunk is None
        return loaded_chunk

    def close(self) -> None:
        """Cancel the pending work, without waiting for the chunks that are being loaded."""
        self._vad_pool.shutdown(wait=False, cancel_futures=True)
        self._reader.shutdown(wait=False, cancel_futures=True)
        self._futures.clear()

    def _filter_chunk(self, future: Future[AudioChunk | ReadFailure | None]) -> LoadedChunk | ReadFailure | None:
        chunk = future.result()
        if not isinstance(chunk, AudioChunk):
            return chunk
        if chunk.is_draft or not self.model.model_config.vad:
            audio = FilteredAudio.from_unfiltered(chunk.recording, chunk.samples)
        else:
            audio = FilteredAudio.from_vad(self.model.spec, chunk.recording, chunk.samples)
        recording = self.recordings[chunk.recording_index]
        is_first_chunk = chunk.start_s == 0 and not chunk.is_draft
        if not (is_first_chunk and needs_shared_language(self.model, recording)) or self._has_enough_speech(audio):
            return LoadedChunk(chunk, audio)
        try:
            return LoadedChunk(chunk, audio, read_language_sample(self.model, recording))
        except UserError:
            # The reader reports the same error when it reaches that part of the file.
            return LoadedChunk(chunk, audio)

    def _has_enough_speech(self, audio: FilteredAudio) -> bool:
        """Return whether `read_language_sample` would select `audio`, whose own request then detects the language."""
        bounds = map(audio.recording.get_segment_bounds, audio.recording.segments)
        has_long_speech = sum(end_s - start_s for start_s, end_s in bounds) >= LANGUAGE_SPEECH_S
        return has_long_speech and not is_silent(audio.samples, self.model.spec.sample_rate)
