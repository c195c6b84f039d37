"""Decode each chunk to its end. After an early stop or a repetition loop, seek to the last timestamp and continue."""

from dataclasses import replace

from asr_ft.audio.energy_vad import is_silent
from asr_ft.data.recording import Recording, Segment, TokenUsage
from asr_ft.models.task import ASRRunner, TaskInput, TranscriptionTask, describe_tokens
from asr_ft.models.whisper.features import measure_activity_after_s
from asr_ft.models.whisper.label_length import WINDOW_S
from asr_ft.models.whisper.request import WhisperRequest, Window

# A shorter remainder is not decoded: it would cost a full pass and tends to cause hallucinations.
MIN_WINDOW_S = 0.5
# A model fine-tuned on single sentences may stop early. Decoding resumes if this duration of activity remains.
EARLY_STOP_THRESHOLD_S = 1.5
# A window whose first segment has no end timestamp is halved and retried, down to this duration.
MIN_RETRY_WINDOW_S = 6.0


class WhisperTask(TranscriptionTask[WhisperRequest]):
    """Transcribes one chunk of at most 30 s. Each request decodes the window that starts at `cursor_s`."""

    def __init__(self, runner: ASRRunner, task_input: TaskInput) -> None:
        self.runner = runner
        self.input = task_input
        self.sample_rate = runner.model.spec.sample_rate
        self.recording = replace(task_input.recording, segments=())
        self.max_window_s = WINDOW_S
        self._request: WhisperRequest | None = None
        self._streamed_segments: list[Segment] = []
        """The segments of the current request that `consume_output` has returned."""
        self._streamed_token_count = 0

    @property
    def window_s(self) -> float:
        return min(self.max_window_s, self.recording.known_duration_s - self.cursor_s)

    def build_next_request(self) -> WhisperRequest | None:
        samples = self.input.samples
        if self._request is None and (not len(samples) or is_silent(samples, self.sample_rate)):
            return None
        if self._request is not None and self.window_s < MIN_WINDOW_S:
            return None
        start = round(self.cursor_s * self.sample_rate)
        end = round((self.cursor_s + self.window_s) * self.sample_rate)
        has_confident_speech = any((span.end_s or 0) > self.cursor_s for span in self.input.recording.segments)
        window = Window(samples[start:end], self.recording.context, self.get_language(), has_confident_speech)
        self._request = WhisperRequest(self.runner, self.input.decoding, window)
        self._streamed_segments = []
        self._streamed_token_count = 0
        return self._request

    def consume_output(self, request: WhisperRequest) -> list[Segment]:
        offset_s = self.cursor_s
        window_segments = self._finish_window(request) if request.is_done else self._find_final_segments(request)
        new_segments = window_segments[len(self._streamed_segments) :]
        if not new_segments:
            return []
        self._streamed_segments += new_segments
        self._streamed_token_count = len(request.output.tokens)
        new_segments = [_offset_segment(segment, offset_s, self.recording.known_duration_s) for segment in new_segments]
        self.recording = replace(self.recording, segments=(*self.recording.segments, *new_segments))
        return new_segments

    def build_result(self) -> Recording:
        return replace(self.recording, language=self.get_language())

    def get_language(self) -> str | None:
        return self._request.language if self._request else self.recording.language

    def _find_final_segments(self, request: WhisperRequest) -> list[Segment]:
        """Return the leading segments of the running `request` that no later token can remove."""
        token_ids = request.output.tokens
        if request.may_be_silent or not token_ids or token_ids[-1] < request.prompt_builder.timestamp_begin:
            return []
        segments = _parse_segments(request, len(token_ids))
        if not segments or segments[-1].end_s is None:
            return []
        # A repeated text may be the start of a loop.
        if any(segment.text == segments[-1].text for segment in segments[:-1]):
            return []
        final_segments, _ = finalize_segments(segments, self.window_s)
        return final_segments

    def _finish_window(self, request: WhisperRequest) -> list[Segment]:
        """Return the final segments of the completed `request`, and advance `cursor_s` past them."""
        output = request.output
        repeated_count = 0 if request.is_hallucination else request.count_repeated_tokens(output)
        # A repetition loop is trimmed to its first cycle.
        token_count = max(len(output.tokens) - repeated_count, self._streamed_token_count)
        segments = [] if request.is_hallucination else _parse_segments(request, token_count)
        has_reached_eot = output.tokens[-1] == request.prompt_builder.eot_id
        is_unterminated = not has_reached_eot and len(segments) == 1 and segments[0].end_s is None
        window_s = self.window_s
        quality_flags = [*self.recording.flaws, "loop"] if repeated_count else list(self.recording.flaws)
        if is_unterminated and window_s >= 2 * MIN_RETRY_WINDOW_S:
            self.max_window_s = window_s / 2
            segments = []
        else:
            activity_s = measure_activity_after_s(request.mel, segments[-1].end_s or WINDOW_S) if segments else 0.0
            segments, advance_s = finalize_segments(segments, window_s, activity_s)
            self.cursor_s += advance_s
            if is_unterminated and not repeated_count:
                quality_flags.append("incomplete")
        usage = self.recording.usage + TokenUsage(request.prompt_length, len(output.tokens))
        self.recording = replace(self.recording, flaws=tuple(dict.fromkeys(quality_flags)), usage=usage)
        return segments


def _parse_segments(request: WhisperRequest, token_count: int) -> list[Segment]:
    """Return the segments in the first `token_count` output tokens of `request`."""
    return [
        replace(segment, generation=describe_tokens(request, span, request.no_speech_prob))
        for segment, span in request.prompt_builder.parse_segments(request.output.tokens[:token_count])
    ]


def finalize_segments(
    segments: list[Segment], window_s: float, remaining_activity_s: float = 0.0
) -> tuple[list[Segment], float]:
    """Return the `segments` to retain from a window of `window_s`, and the number of seconds to seek forward.

    `remaining_activity_s` is the duration of the active audio after the last segment.
    """
    # The model may hallucinate further segments in the padding.
    segments = segments[:1] + [segment for segment in segments[1:] if (segment.start_s or 0) < window_s]
    is_unterminated = bool(segments) and segments[-1].end_s is None
    # The next window decodes the unterminated segment again, if enough audio remains.
    if is_unterminated and len(segments) > 1 and (segments[-2].end_s or 0) <= window_s - MIN_WINDOW_S:
        segments = segments[:-1]
    segments = [segment for segment in segments if segment.text]
    advance_s = window_s
    should_resume = is_unterminated or remaining_activity_s >= EARLY_STOP_THRESHOLD_S
    if should_resume and segments and segments[-1].end_s:
        advance_s = max(segments[-1].end_s, MIN_WINDOW_S)
    final_segments = [replace(segment, end_s=window_s) if segment.end_s is None else segment for segment in segments]
    return final_segments, advance_s


def _offset_segment(segment: Segment, offset_s: float, max_time_s: float) -> Segment:
    """Add `offset_s` to the times of `segment`, and clamp them to `max_time_s`."""
    start_s = round(min(offset_s + (segment.start_s or 0), max_time_s), 2)
    end_s = round(min(offset_s + (segment.end_s or 0), max_time_s), 2)
    return replace(segment, start_s=start_s, end_s=end_s)
