"""Admission, cancellation, fairness and shutdown of the request queue, with a random Whisper model."""

import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from asr_ft import Decoding, Recording, Segment, Transcriber
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.generation.engine import Engine
from asr_ft.models.whisper.model import WhisperModel
from asr_ft.serving.request_queue import (
    BASE_MODEL_NAME,
    InferenceError,
    QueueFullError,
    RequestQueue,
    ShuttingDownError,
)
from asr_ft.testing import synthetic
from tests.support.adapters import write_adapter
from tests.support.audio import generate_sine
from tests.support.generation import script_outputs
from tests.support.polling import wait_until

TIMEOUT_S = 60
SHORT_DECODING = Decoding(max_new_tokens=4)
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("request-queue")]


class StepGate:
    """Blocks the worker thread before each engine step that has requests, until the test allows it."""

    def __init__(self, monkeypatch):
        self.step_count = 0
        self._allowed_count = 0
        self._is_blocked = False
        self._condition = threading.Condition()
        step = Engine.step

        def run_gated_step(engine):
            if engine.scheduler.requests:
                self._wait_for_permission()
            return step(engine)

        monkeypatch.setattr(Engine, "step", run_gated_step)

    def run_steps(self, step_count):
        """Allow `step_count` steps, and return when the worker is blocked before the next one."""
        with self._condition:
            self._allowed_count += step_count
            self._condition.notify_all()
            assert self._condition.wait_for(
                lambda: self._is_blocked and self.step_count == self._allowed_count, TIMEOUT_S
            )

    def open(self):
        with self._condition:
            self._allowed_count = float("inf")
            self._condition.notify_all()

    def _wait_for_permission(self):
        with self._condition:
            self._is_blocked = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: self.step_count < self._allowed_count)
            self._is_blocked = False
            self.step_count += 1


@pytest.fixture(scope="module")
def transcriber(whisper, tmp_path_factory):
    adapter_directory = tmp_path_factory.mktemp("adapter")
    write_adapter(adapter_directory, whisper)
    transcriber = Transcriber(whisper, language="en", precision="float32", vad=False)
    transcriber.load_lora_weights(adapter_directory, "tuned")
    return transcriber


def write_tone(directory, duration_s):
    synthetic.write_wav(directory / "tone.wav", generate_sine(duration_s))
    return resolve_durations([Recording(directory / "tone.wav")])[0]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_tone(tmp_path_factory.mktemp("clip"), 1)


@pytest.fixture(scope="module")
def long_recording(tmp_path_factory):
    return write_tone(tmp_path_factory.mktemp("long"), 200)


@pytest.fixture
def gate(monkeypatch):
    return StepGate(monkeypatch)


@pytest.fixture
def create_queue(transcriber, gate):
    request_queues = []

    def create(batch_size=4, max_queue=1):
        request_queues.append(RequestQueue(transcriber, batch_size, max_queue))
        return request_queues[-1]

    yield create
    gate.open()
    for request_queue in request_queues:
        request_queue.close(drain_timeout_s=0)


@pytest.fixture
def scripted_segments(transcriber, monkeypatch):
    """Make each window produce one distinct segment for each of its seconds."""
    prompt_builder = transcriber.model.spec.prompt_builder

    def get_token_ids(request):
        duration_s = len(request.window.samples) // synthetic.SAMPLE_RATE
        segments = [Segment(f"item {start_s}", start_s, start_s + 1) for start_s in range(max(duration_s, 1))]
        return prompt_builder.encode_target(segments, timestamps=True)

    script_outputs(monkeypatch, get_token_ids)


def wait_for_result(job):
    return list(job.iter_events())[-1]


def test_full_queue_rejects_a_job(create_queue, gate, clip):
    request_queue = create_queue(batch_size=1)
    running_job, queued_job = (request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING) for _ in range(2))
    gate.run_steps(0)
    assert (running_job.is_started, queued_job.is_started) == (True, False)
    with pytest.raises(QueueFullError):
        request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING)


def test_canceled_job_leaves_the_queue_without_running(create_queue, gate, clip):
    request_queue = create_queue(batch_size=1)
    _, canceled_job = (request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING) for _ in range(2))
    canceled_job.cancel()
    last_job = request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING)
    gate.open()
    assert wait_for_result(last_job).known_duration_s == 1
    assert not canceled_job.is_started


@pytest.mark.usefixtures("scripted_segments")
def test_cancel_frees_the_engine_within_one_step(create_queue, gate, transcriber, long_recording):
    request_queue = create_queue()
    job = request_queue.submit(BASE_MODEL_NAME, long_recording, Decoding())
    gate.run_steps(50)
    job.cancel()
    gate.open()
    request_queue.close(TIMEOUT_S)
    assert gate.step_count == 51
    assert not transcriber.get_runners().main.decoder.keys


@pytest.mark.usefixtures("scripted_segments")
def test_segments_and_progress_arrive_while_the_job_runs(create_queue, gate, long_recording):
    job = create_queue().submit(BASE_MODEL_NAME, long_recording, Decoding())
    gate.run_steps(12)
    assert job.events.get_nowait() == Segment("item 0", 0, 1)
    assert 0 < job.transcribed_s < 30
    gate.open()
    *later_segments, result = filter(None, job.iter_events())
    assert tuple(later_segments) == result.segments[1:]
    assert job.transcribed_s == pytest.approx(200)


@pytest.mark.usefixtures("scripted_segments")
def test_clip_finishes_before_a_running_long_job(create_queue, gate, clip, long_recording):
    request_queue = create_queue()
    long_job = request_queue.submit(BASE_MODEL_NAME, long_recording, Decoding())
    gate.run_steps(50)
    clip_job = request_queue.submit("tuned", clip, Decoding())
    while not clip_job.is_started or request_queue.get_status().running_count == 2:
        gate.run_steps(1)
    assert wait_for_result(clip_job).text == "item 0"
    assert long_job.transcribed_s < 200


def test_retry_of_a_clip_is_urgent(create_queue, gate, transcriber, tmp_path, monkeypatch):
    """Without an end timestamp, the task retries the first half of its window."""
    prompt_builder = transcriber.model.spec.prompt_builder
    token_ids = prompt_builder.encode_target([Segment("one two three four", 0, 1)], timestamps=True)
    script_outputs(monkeypatch, lambda _: token_ids)
    request_queue = create_queue()
    request_queue.submit(BASE_MODEL_NAME, write_tone(tmp_path, 20), SHORT_DECODING)
    gate.run_steps(0)
    scheduler = request_queue.engine.scheduler
    (first_request,) = scheduler.requests
    while scheduler.requests == [first_request]:
        gate.run_steps(1)
    assert scheduler.has_urgent_request


def test_concurrent_jobs_keep_their_adapters_and_options(create_queue, gate, transcriber, clip):
    gate.open()
    sampling = replace(SHORT_DECODING, temperature=1)
    decodings = [SHORT_DECODING, sampling, replace(sampling, seed=1), replace(SHORT_DECODING, num_beams=2)]
    cases = [(name, decoding) for name in ("tuned", None) for decoding in decodings]
    expected = []
    for name, decoding in cases:
        transcriber.use_lora(name)
        expected += transcriber.transcribe_many([clip], decoding=decoding)
    request_queue = create_queue(batch_size=16)
    jobs = [request_queue.submit(name or BASE_MODEL_NAME, clip, decoding) for name, decoding in cases]
    assert list(map(wait_for_result, jobs)) == expected
    assert len(set(expected)) > 2


def test_failing_job_does_not_affect_the_others(create_queue, gate, clip, monkeypatch):
    create_task = WhisperModel.create_task

    def create_task_without_context(model, runner, task_input):
        assert not task_input.recording.context
        return create_task(model, runner, task_input)

    monkeypatch.setattr(WhisperModel, "create_task", create_task_without_context)
    request_queue = create_queue()
    failing_job = request_queue.submit(BASE_MODEL_NAME, replace(clip, context=("valve",)), SHORT_DECODING)
    job = request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING)
    gate.open()
    with pytest.raises(InferenceError):
        wait_for_result(failing_job)
    assert wait_for_result(job).known_duration_s == 1


def test_fatal_engine_error_ends_all_jobs_and_rejects_new_ones(create_queue, gate, clip, monkeypatch):
    request_queue = create_queue(batch_size=1)
    jobs = [request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING) for _ in range(2)]
    gate.run_steps(1)
    monkeypatch.setattr(request_queue.engine.scheduler, "remove_request", Mock(side_effect=RuntimeError("CUDA error")))
    gate.open()
    wait_until(lambda: not request_queue.get_status().is_accepting)
    for job in jobs:
        with pytest.raises(InferenceError):
            wait_for_result(job)
    with pytest.raises(ShuttingDownError):
        request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING)


def list_started_jobs(vibevoice, gate, clip, durations_s):
    """Submit `clip` to VibeVoice once with each declared duration, and return whether each job starts at once."""
    request_queue = RequestQueue(Transcriber(vibevoice, precision="float32", vad=False), batch_size=8, max_queue=8)
    recordings = [replace(clip, duration_s=duration_s) for duration_s in durations_s]
    jobs = [request_queue.submit(BASE_MODEL_NAME, recording, Decoding()) for recording in recordings]
    gate.run_steps(2)
    started_flags = [job.is_started for job in jobs]
    gate.open()
    request_queue.close(drain_timeout_s=0)
    return started_flags


def test_clip_starts_beside_a_recording_of_several_hours(vibevoice, gate, clip):
    assert list_started_jobs(vibevoice, gate, clip, [3 * 3600, 5]) == [True, True]


def test_only_clips_start_before_a_job_that_waits_for_memory(vibevoice, gate, clip):
    assert list_started_jobs(vibevoice, gate, clip, [3600, 1800, 3600, 1800, 5]) == [True, True, False, False, True]


def test_close_drains_running_jobs_and_rejects_new_ones(create_queue, gate, clip):
    request_queue = create_queue()
    job = request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING)
    gate.open()
    request_queue.close(TIMEOUT_S)
    assert wait_for_result(job).known_duration_s == 1
    with pytest.raises(ShuttingDownError):
        request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING)


def test_close_ends_the_jobs_that_outlast_its_timeout(create_queue, gate, clip):
    request_queue = create_queue()
    job = request_queue.submit(BASE_MODEL_NAME, clip, SHORT_DECODING)
    gate.run_steps(1)
    threading.Thread(target=request_queue.close, args=(0,)).start()
    with pytest.raises(ShuttingDownError):
        wait_for_result(job)
