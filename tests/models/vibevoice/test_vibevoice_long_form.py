"""VibeVoice's recovery from each known failure of long-form generation.

Only the network is replaced: scripted logits drive the real engine, drafter, parser and long-form logic.
"""

import json
import logging
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler

import numpy as np
import pytest
import torch

from asr_ft import Recording, Segment, Transcriber
from asr_ft.audio import vad
from asr_ft.data.writers import format_json
from asr_ft.generation.request import PrefillOutput
from asr_ft.models.speech_llm.runner import MAX_DRAFT_TOKENS, SpeechLLMRunner
from asr_ft.models.vibevoice.prompt import SAMPLE_RATE, serialize_segments
from asr_ft.testing import synthetic
from tests.support.audio import generate_sine
from tests.support.generation import compute_scripted_logits
from tests.support.mock_vad import accept_all_frames

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vibevoice-long-form")]

# Turn i is a tone of BASE_FREQUENCY_HZ + i * FREQUENCY_STEP_HZ, after a pause of one second.
BASE_FREQUENCY_HZ = 200
FREQUENCY_STEP_HZ = 10
TURN_DURATION_S = 2
FRAMES_PER_S = 100
# Speaker 2 has one turn near the start and one near the end.
SPEAKERS = [0, 1, 2, *[1, 0] * 45, 3, 2, 0]
EXPECTED_SEGMENTS = tuple(
    Segment(f"turn {'ab'[index % 2] * min(index + 1, 4)}{index}", 3 * index + 1, 3 * index + 3, speaker)
    for index, speaker in enumerate(SPEAKERS)
)


def transcribe_tones(samples):
    """Return the segments of a perfect model: timed from the start of `samples`, with speaker IDs by first turn."""
    frame_samples = SAMPLE_RATE // FRAMES_PER_S
    turn_frames = TURN_DURATION_S * FRAMES_PER_S
    frames = samples[: len(samples) // frame_samples * frame_samples].reshape(-1, frame_samples)
    is_active = np.abs(frames).max(axis=1) > 0.1
    active_ranges = np.flatnonzero(np.diff(is_active, prepend=False, append=False)).reshape(-1, 2)
    segments = []
    speaker_ids = {}
    for range_start, range_end in active_ranges.tolist():
        # The turns of a prefix follow each other without a pause. A short remainder is ignored.
        for start in range(range_start, range_end - turn_frames // 10, turn_frames):
            end = min(start + turn_frames, range_end)
            spectrum = np.abs(np.fft.rfft(frames[start:end].ravel(), TURN_DURATION_S * SAMPLE_RATE))
            frequency_hz = spectrum.argmax() / TURN_DURATION_S
            turn = EXPECTED_SEGMENTS[round((frequency_hz - BASE_FREQUENCY_HZ) / FREQUENCY_STEP_HZ)]
            speaker_id = speaker_ids.setdefault(turn.speaker, len(speaker_ids))
            segments.append(Segment(turn.text, start / FRAMES_PER_S, end / FRAMES_PER_S, speaker_id))
    return segments


@dataclass
class ScriptedRun:
    """One transcription, in which `format_output` maps the correct segments of each request to the model's text."""

    format_output: object
    format_first_output: object
    """It replaces `format_output` for the first request."""
    request_durations_s: list[float] = field(default_factory=list)
    temperatures: list[float] = field(default_factory=list)
    result: Recording | None = None

    def patch_network(self, patch, spec):
        token_ids = []

        def prefill(_runner, requests):
            (request,) = requests
            token_ids[:] = self._encode_output(request)
            return PrefillOutput(requests, compute_scripted_logits(request, token_ids, spec.text_config.vocab_size))

        def decode(_runner, requests):
            (request,) = requests
            request.draft_ids = request.propose_tokens(MAX_DRAFT_TOKENS) if request.is_greedy else []
            return compute_scripted_logits(request, token_ids, spec.text_config.vocab_size)

        patch.setattr(SpeechLLMRunner, "prefill", prefill)
        patch.setattr(SpeechLLMRunner, "decode", decode)

    def _encode_output(self, request):
        format_output = self.format_output if self.request_durations_s else self.format_first_output
        self.request_durations_s.append(len(request.samples) / SAMPLE_RATE)
        self.temperatures.append(request.decoding.temperature)
        segments = transcribe_tones(request.samples)
        prefix_segments = request.input.prefix_segments
        assert segments[: len(prefix_segments)] == list(prefix_segments)
        return request.prompt_builder.encode_response(format_output(segments))[len(request.prefix_ids) :]


@pytest.fixture(scope="module")
def meeting_path(tmp_path_factory):
    pause = np.random.default_rng(0).normal(0, 1e-3, SAMPLE_RATE)
    chunks = [pause]
    for index in range(len(EXPECTED_SEGMENTS)):
        chunks += [generate_sine(TURN_DURATION_S, BASE_FREQUENCY_HZ + index * FREQUENCY_STEP_HZ, SAMPLE_RATE), pause]
    path = tmp_path_factory.mktemp("meeting") / "meeting.wav"
    synthetic.write_wav(path, np.concatenate(chunks), SAMPLE_RATE)
    return path


@pytest.fixture(scope="module")
def transcribe_meeting(vibevoice, meeting_path):
    """A function that returns a finished ScriptedRun, after asserting that the streamed segments are its result's."""
    transcriber = Transcriber(vibevoice, device="cpu")
    spec = transcriber.model.spec

    def run_scripted(format_output=serialize_segments, format_first_output=None, max_window_s=spec.max_window_s):
        run = ScriptedRun(format_output, format_first_output or format_output)
        streamed_segments = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vad, "compute_speech_probabilities", accept_all_frames)
            patch.setattr(spec, "max_window_s", max_window_s)
            run.patch_network(patch, spec)
            run.result = transcriber.transcribe(meeting_path, on_segment=streamed_segments.append)
        assert tuple(streamed_segments) == run.result.segments
        return run

    return run_scripted


def format_word_loop(segments):
    return serialize_segments([*segments[:20], replace(segments[20], text="and so " * 999)])


def format_segment_loop(segments, period):
    loop = [replace(segments[19 - index % period], start_s=100.0 + index, end_s=100.5 + index) for index in range(200)]
    return serialize_segments(segments[:20] + loop)


# For each failure, the output of the first request and the expected `flaws`.
FAILURES = {
    "word_loop": (format_word_loop, ("loop",)),
    "one_segment_loop": (lambda segments: format_segment_loop(segments, period=1), ("loop",)),
    "nine_segment_loop": (lambda segments: format_segment_loop(segments, period=9), ("loop",)),
    "truncated_json": (lambda segments: serialize_segments(segments)[:1500], ("unparsed",)),
    "plain_text": (lambda _: "I cannot", ("unparsed",)),
    "early_stop": (lambda segments: serialize_segments(segments[:30]), ()),
    "empty_list": (lambda _: "[]", ()),
    "skipped_segments": (lambda segments: serialize_segments(segments[:10] + segments[60:]), ()),
}


@pytest.mark.parametrize(("format_first_output", "expected_flags"), FAILURES.values(), ids=FAILURES)
def test_long_form_resumes_after_last_valid_segment(transcribe_meeting, format_first_output, expected_flags):
    result = transcribe_meeting(format_first_output=format_first_output).result
    assert result.segments == EXPECTED_SEGMENTS
    assert result.flaws == expected_flags
    assert result.raw_text[0] == format_first_output(list(EXPECTED_SEGMENTS))[0]


def test_long_form_needs_one_request_without_failure(transcribe_meeting):
    run = transcribe_meeting()
    assert run.result.segments == EXPECTED_SEGMENTS
    assert len(run.request_durations_s) == 1


def test_long_form_preserves_speaker_ids_across_windows(transcribe_meeting):
    run = transcribe_meeting(max_window_s=101)
    assert run.result.segments == EXPECTED_SEGMENTS
    assert len(run.request_durations_s) > 3
    assert max(run.request_durations_s) <= 101


def test_long_form_shortens_requests_after_out_of_memory(transcribe_meeting):
    def format_with_memory_limit(segments):
        if len(segments) > 60:
            raise torch.OutOfMemoryError
        return serialize_segments(segments)

    assert transcribe_meeting(format_with_memory_limit).result.segments == EXPECTED_SEGMENTS


@pytest.fixture(scope="module")
def log_handler():
    """A module-scoped replacement for `caplog`."""
    handler = BufferingHandler(capacity=1000)
    logging.getLogger("asr_ft").addHandler(handler)
    yield handler
    logging.getLogger("asr_ft").removeHandler(handler)


@pytest.fixture(scope="module")
def unrecoverable_run(transcribe_meeting, log_handler):
    """A run in which every request enters a repetition loop at segment 20."""

    def corrupt_segment(segment):
        return replace(segment, text="and so " * 99) if segment.text == EXPECTED_SEGMENTS[20].text else segment

    log_handler.flush()
    return transcribe_meeting(lambda segments: serialize_segments(list(map(corrupt_segment, segments))))


def test_long_form_retries_loop_with_temperature(unrecoverable_run):
    assert any(unrecoverable_run.temperatures)


def test_long_form_flags_incomplete_after_retries_are_exhausted(unrecoverable_run):
    assert set(unrecoverable_run.result.flaws) == {"loop", "incomplete"}


def test_long_form_logs_incomplete_transcript(unrecoverable_run, log_handler):
    assert any("incomplete" in record.getMessage() for record in log_handler.buffer)


def test_long_form_keeps_segments_outside_failed_range(unrecoverable_run):
    segments = unrecoverable_run.result.segments
    assert segments[:20] == EXPECTED_SEGMENTS[:20]
    assert [segment.text for segment in segments[-20:]] == [segment.text for segment in EXPECTED_SEGMENTS[-20:]]


def test_json_output_contains_raw_text_of_failed_requests(unrecoverable_run):
    assert "and so and so" in json.loads(format_json([unrecoverable_run.result]))["raw_text"]
