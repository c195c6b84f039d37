"""Long-form transcription: recordings of any duration, with recovery from failed generation.

A recording normally takes one request. A further request, past the model's limit or after a failure, starts with a
prefix of already transcribed audio: one turn of each known speaker, then the most recent segments. Their text is forced
as the response prefix, so the model transcribes nothing twice and keeps each speaker's ID.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from asr_ft.audio.decode import Samples
from asr_ft.audio.energy_vad import ActivityMask
from asr_ft.config.schema import Decoding
from asr_ft.data.recording import Recording, Segment, TokenUsage
from asr_ft.models.task import ASRRunner, TaskInput, TranscriptionTask, describe_tokens
from asr_ft.models.vibevoice.generation import RequestInput, SegmentStreamParser, VibeVoiceRequest
from asr_ft.models.vibevoice.prompt import SAMPLE_RATE, parse_segments

# The prefix includes the segments that start within this duration before the cursor.
OVERLAP_S = 30.0
# For a speaker without a recent segment, the prefix includes the turn whose duration is closest to this value.
SPEAKER_EXEMPLAR_S = 10.0
# A failure halves the window of the next request, down to this duration. A success doubles it again.
MIN_WINDOW_S = 120.0
# The minimum duration of speech after the last segment that indicates an early stop of generation.
EARLY_STOP_THRESHOLD_S = 5.0
# The minimum duration of speech between two segments that indicates that generation skipped audio.
SKIP_THRESHOLD_S = 10.0
# A segment that ends within this margin of the end of its window may be truncated.
BOUNDARY_MARGIN_S = 2.0
MIN_PROGRESS_S = 1.0
# The temperatures of the retries of a request that entered a repetition loop without progress.
FALLBACK_TEMPERATURES = (0.3, 0.6)


class _TranscribedRange(NamedTuple):
    start_s: float
    end_s: float
    segments: list[Segment]


@dataclass
class _Prefix:
    """The transcribed audio at the start of a request. The times and speaker IDs of `segments` are the request's."""

    segments: list[Segment] = field(default_factory=list)
    audio_chunks: list[Samples] = field(default_factory=list)
    speaker_by_request_id: dict[int | str, int | str] = field(default_factory=dict)
    """For each speaker ID in the request, the speaker in the recording. The response may add entries."""

    @property
    def duration_s(self) -> float:
        return sum(map(len, self.audio_chunks)) / SAMPLE_RATE


@dataclass(frozen=True)
class _Window:
    """The time range of the recording that a request transcribes after its `prefix`."""

    start_s: float = 0.0
    end_s: float = 0.0
    prefix: _Prefix = field(default_factory=_Prefix)

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def can_shrink(self) -> bool:
        return self.duration_s > MIN_WINDOW_S + MIN_PROGRESS_S


class VibeVoiceTask(TranscriptionTask[VibeVoiceRequest]):
    """Transcribes one recording. Activity outside its spans of confident speech never causes a further request."""

    _parser: SegmentStreamParser

    def __init__(self, runner: ASRRunner, task_input: TaskInput) -> None:
        self.runner = runner
        self.input = task_input
        self.recording = task_input.recording
        self.samples = task_input.samples
        self.max_request_s = runner.model.spec.max_window_s
        """The audio duration of a request, including its prefix."""
        self.segments: list[Segment] = []
        self.quality_flags = list(self.recording.flaws)
        self.raw_texts: list[str] = []
        self.usage = TokenUsage()
        self.window = _Window()
        self.next_window_s = self.max_request_s
        self.retry_count = 0
        self.is_done = len(self.samples) == 0

    @cached_property
    def activity_mask(self) -> ActivityMask:
        speech_spans = map(self.recording.get_segment_bounds, self.recording.segments)
        return ActivityMask.from_waveform(self.samples, SAMPLE_RATE).restrict_to_spans(speech_spans)

    def build_next_request(self) -> VibeVoiceRequest | None:
        if self.is_done:
            return None
        prefix = self._build_prefix()
        window_s = min(self.next_window_s, self.max_request_s - prefix.duration_s)
        end_s = min(self.recording.known_duration_s, self.cursor_s + window_s)
        self.window = _Window(self.cursor_s, end_s, prefix)
        samples = self._slice_audio(self.cursor_s, end_s)
        if prefix.audio_chunks:
            samples = np.concatenate([*prefix.audio_chunks, samples])
        draft_segments = [
            segment.shift_times(prefix.duration_s - self.cursor_s)
            for segment in self.input.draft_segments
            if (segment.end_s or 0) > self.cursor_s and (segment.start_s or 0) < end_s
        ]
        request_input = RequestInput(samples, self.recording.context, prefix.segments, draft_segments)
        request = VibeVoiceRequest(self.runner, _select_decoding(self.input.decoding, self.retry_count), request_input)
        self._parser = SegmentStreamParser(request)
        return request

    def consume_output(self, request: VibeVoiceRequest) -> list[Segment]:
        segment_count = len(self.segments)
        failure_reason = self._parse_new_tokens(request)
        if failure_reason or request.is_done:
            request.stop()
            self._advance_after_request(request, failure_reason)
        return self.segments[segment_count:]

    def _parse_new_tokens(self, request: VibeVoiceRequest) -> str | None:
        """Add the new segments of `request`, and return "loop", "unparsed" or "skipped" if it has failed."""
        parser = self._parser
        for token_id in request.output.tokens[len(parser.tokens) :]:
            if not self._accept_segments(parser.feed_token(token_id)):
                return "skipped"
            if parser.has_loop:
                return "loop"
        if not request.is_done:
            return None
        if not self._accept_segments(parser.flush_segments()):
            return "skipped"
        _, is_complete = parse_segments(parser.raw_text)
        return None if is_complete else "unparsed"

    def _advance_after_request(self, request: VibeVoiceRequest, failure_reason: str | None) -> None:
        """Record the outcome of `request`, and select the start and the duration of the next window."""
        self.raw_texts.append(self._parser.raw_text)
        self.usage += TokenUsage(len(request.prompt_ids), len(self._parser.tokens))
        has_failed = failure_reason in ("loop", "unparsed")
        if has_failed:
            self.quality_flags.append(str(failure_reason))
        window = self.window
        if self._is_window_complete(failure_reason, has_failed):
            self._seek_to_next_window()
        elif self._has_progressed():
            self._seek_to_time(self.cursor_s)
            if has_failed:
                self.next_window_s = max(window.duration_s / 2, MIN_WINDOW_S)
        elif window.can_shrink:
            self.next_window_s = MIN_WINDOW_S
        elif failure_reason == "loop" and self.retry_count < len(FALLBACK_TEMPERATURES):
            self.retry_count += 1
        else:
            self._skip_window(request, failure_reason)

    def shorten_requests(self) -> bool:
        if not self.window.can_shrink:
            return False
        self.max_request_s = max(self.window.duration_s / 2, MIN_WINDOW_S)
        self.next_window_s = self.max_request_s
        self._seek_to_time(self.cursor_s)
        return True

    def build_result(self) -> Recording:
        return replace(
            self.recording,
            segments=tuple(self.segments),
            flaws=tuple(dict.fromkeys(self.quality_flags)),
            raw_text="\n".join(self.raw_texts),
            usage=self.usage,
        )

    def _slice_audio(self, start_s: float, end_s: float) -> Samples:
        return self.samples[round(start_s * SAMPLE_RATE) : round(end_s * SAMPLE_RATE)]

    def _build_prefix(self) -> _Prefix:
        """Concatenate the selected ranges, except those that would extend the prefix past half of `max_request_s`."""
        prefix = _Prefix()
        request_id_by_speaker: dict[int | str, int] = {}
        prefix_s = 0.0
        for start_s, end_s, segments in self._select_prefix_ranges():
            if prefix_s + end_s - start_s > self.max_request_s / 2:
                continue
            for segment in segments:
                request_id = None
                if segment.speaker is not None:
                    request_id = request_id_by_speaker.setdefault(segment.speaker, len(request_id_by_speaker))
                    prefix.speaker_by_request_id[request_id] = segment.speaker
                prefix.segments.append(replace(segment.shift_times(prefix_s - start_s), speaker=request_id))
            prefix.audio_chunks.append(self._slice_audio(start_s, end_s))
            prefix_s += end_s - start_s
        return prefix

    def _select_prefix_ranges(self) -> list[_TranscribedRange]:
        """Return one exemplar turn of each speaker who has no recent segment, followed by the recent segments."""
        get_bounds = self.recording.get_segment_bounds

        def compute_exemplar_distance_s(segment: Segment) -> float:
            start_s, end_s = get_bounds(segment)
            return abs(end_s - start_s - SPEAKER_EXEMPLAR_S)

        recent_segments = [segment for segment in self.segments if get_bounds(segment)[0] >= self.cursor_s - OVERLAP_S]
        recent_speakers = {segment.speaker for segment in recent_segments}
        # The best exemplar of each speaker is sorted last, so it overwrites the others.
        ranked_segments = sorted(self.segments, key=compute_exemplar_distance_s, reverse=True)
        exemplar_by_speaker = {segment.speaker: segment for segment in ranked_segments}
        ranges = [
            _TranscribedRange(*get_bounds(exemplar), [exemplar])
            for speaker, exemplar in exemplar_by_speaker.items()
            if speaker is not None and speaker not in recent_speakers
        ]
        if recent_segments:
            recent_start_s = min(get_bounds(segment)[0] for segment in recent_segments)
            ranges.append(_TranscribedRange(recent_start_s, self.cursor_s, recent_segments))
        return ranges

    def _accept_segments(self, request_segments: Iterable[Segment]) -> bool:
        return all(map(self._accept_segment, request_segments))

    def _accept_segment(self, request_segment: Segment) -> bool:
        """Add `request_segment`, whose times are relative to its request, and return whether to continue generating."""
        window = self.window
        duration_s = self.recording.known_duration_s
        segment = request_segment.shift_times(window.start_s - window.prefix.duration_s)
        start_s, end_s = self.recording.get_segment_bounds(segment)
        may_be_truncated = window.end_s < duration_s and end_s > window.end_s - BOUNDARY_MARGIN_S
        has_skipped = self.activity_mask.get_active_duration_s(self.cursor_s, max(start_s, 0)) >= SKIP_THRESHOLD_S
        if start_s > window.end_s + BOUNDARY_MARGIN_S:
            return False
        # Without progress, the next request would repeat this one, so the segment is accepted.
        if self._has_progressed() and (may_be_truncated or has_skipped):
            return False
        is_inside_prefix = window.start_s > 0 and end_s <= window.start_s
        if is_inside_prefix:
            return True
        if has_skipped:
            self.quality_flags.append("incomplete")
        start_s = min(max(start_s, 0.0), duration_s)
        end_s = min(max(end_s, start_s), duration_s)
        self._add_segment(
            replace(segment, start_s=start_s, end_s=end_s, speaker=self._resolve_speaker(segment.speaker))
        )
        return True

    def _resolve_speaker(self, request_id: int | str | None) -> int | str | None:
        """Return the recording's speaker for the speaker ID `request_id`. A new speaker gets the lowest unused ID."""
        if request_id is None or not self.segments or self.window.start_s == 0:
            return request_id
        known_speakers = {segment.speaker for segment in self.segments}
        unused_id = next(speaker_id for speaker_id in itertools.count() if speaker_id not in known_speakers)
        return self.window.prefix.speaker_by_request_id.setdefault(request_id, unused_id)

    def _add_segment(self, segment: Segment) -> None:
        self.segments.append(segment)
        _, end_s = self.recording.get_segment_bounds(segment)
        self.cursor_s = max(self.cursor_s, end_s)

    def _has_progressed(self) -> bool:
        return self.cursor_s >= self.window.start_s + MIN_PROGRESS_S

    def _is_last_window(self) -> bool:
        return self.window.end_s == self.recording.known_duration_s

    def _is_window_complete(self, failure_reason: str | None, has_failed: bool) -> bool:
        window = self.window
        if window.end_s - self.cursor_s < min(MIN_PROGRESS_S, window.duration_s / 2):
            return True
        has_ended_normally = failure_reason is None or (self._is_last_window() and not has_failed)
        untranscribed_s = self.activity_mask.get_active_duration_s(self.cursor_s, window.end_s)
        return has_ended_normally and untranscribed_s < EARLY_STOP_THRESHOLD_S

    def _seek_to_next_window(self) -> None:
        if self._is_last_window():
            self._seek_to_time(self.window.end_s)
        else:
            # Activity at the end of the window may be the start of a word, so the next window includes it.
            overlap_s = min(EARLY_STOP_THRESHOLD_S, self.window.duration_s / 2)
            self._seek_to_time(max(self.cursor_s, self.window.end_s - overlap_s))
        self.next_window_s = min(2 * self.next_window_s, self.max_request_s)

    def _skip_window(self, request: VibeVoiceRequest, failure_reason: str | None) -> None:
        """Flag the window as incomplete and seek past it. Plain text output of `request` becomes its only segment."""
        self.quality_flags.append("incomplete")
        raw_text = self._parser.raw_text
        if failure_reason == "unparsed" and raw_text and "{" not in raw_text:
            details = describe_tokens(request, slice(None))
            self._add_segment(Segment(raw_text, self.window.start_s, self.window.end_s, generation=details))
        self._seek_to_time(self.window.end_s)

    def _seek_to_time(self, time_s: float) -> None:
        self.cursor_s = time_s
        self.retry_count = 0
        self.is_done = time_s >= self.recording.known_duration_s


def _select_decoding(decoding: Decoding, retry_count: int) -> Decoding:
    """Return `decoding` for a first attempt, and sampling at a fallback temperature for a retry."""
    if retry_count == 0:
        return decoding
    return replace(decoding, temperature=FALLBACK_TEMPERATURES[retry_count - 1], num_beams=1, seed=retry_count)
