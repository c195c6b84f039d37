"""The request queue. One worker thread runs the engine, which all started jobs share."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from asr_ft.config.schema import Decoding
from asr_ft.data.recording import Recording, Segment
from asr_ft.errors import UserError, format_suggestion
from asr_ft.generation.engine import Engine
from asr_ft.generation.request import GenerationRequest
from asr_ft.inference.job import MAX_ACTIVE_AUDIO_S, Job
from asr_ft.inference.transcriber import Transcriber

log = logging.getLogger(__name__)

BASE_MODEL_NAME = "base"
POLL_INTERVAL_S = 0.2
MAX_LOAD_WAIT_S = 0.1
SHUTDOWN_MESSAGE = "The server is shutting down. Retry later."
INTERNAL_FAILURE_MESSAGE = "The request failed with an internal error. See the server log."
# Only a job up to this duration starts before an earlier one that waits for memory. Longer ones could starve that job.
MAX_OUT_OF_ORDER_DURATION_S = 60.0


class QueueFullError(UserError):
    """The queue has reached its maximum number of pending jobs."""


class UnknownModelError(UserError):
    """The request names neither a loaded adapter nor the base model."""


class InferenceError(UserError):
    """The model raised an unexpected exception, whose details are logged but not sent to the client."""


class ShuttingDownError(UserError):
    """The server is shutting down, so it rejects or ends the job."""


@dataclass(frozen=True)
class QueueStatus:
    queued_count: int
    running_count: int
    is_accepting: bool
    """False after `RequestQueue.close`, or if the worker thread has ended."""


@dataclass(eq=False)
class TranscriptionJob:
    """One request. The worker thread puts its segments in `events`, followed by its result or an exception."""

    model_name: str
    recording: Recording
    decoding: Decoding
    events: queue.SimpleQueue[Segment | Recording | Exception] = field(default_factory=queue.SimpleQueue)
    is_canceled: bool = False
    is_started: bool = False
    """False while the job is queued."""
    transcribed_s: float = 0.0
    """The duration of the audio that is transcribed so far."""

    def cancel(self) -> None:
        """Skip the job if it is queued, or remove its requests from the engine before the next step."""
        self.is_canceled = True

    def iter_events(self) -> Iterator[Segment | Recording | None]:
        """Yield each segment and then the result, or raise the job's exception.

        None is yielded after every `POLL_INTERVAL_S` without an event, so that the caller can cancel the job.
        """
        event = None
        while not isinstance(event, Recording):
            try:
                event = self.events.get(timeout=POLL_INTERVAL_S)
            except queue.Empty:
                event = None
            if isinstance(event, Exception):
                raise event
            yield event


class RequestQueue:
    """Run up to `batch_size` jobs on `transcriber` at once, with at most `max_queue` further jobs queued."""

    def __init__(self, transcriber: Transcriber, batch_size: int, max_queue: int) -> None:
        self.transcriber = transcriber
        self.batch_size = batch_size
        self.max_queue = max_queue
        self.model_names = [*transcriber.lora_names, BASE_MODEL_NAME]
        self.engine = Engine(batch_size)
        self._queued_jobs: list[TranscriptionJob] = []
        self._running_jobs: dict[TranscriptionJob, Job] = {}
        self._is_closed = False
        self._condition = threading.Condition()
        """Guards the three attributes above. Only the worker thread changes `_running_jobs`."""
        self._has_work = threading.Event()
        self._worker = threading.Thread(target=self._run_worker, daemon=True)
        self._worker.start()

    def submit(self, model_name: str, recording: Recording, decoding: Decoding) -> TranscriptionJob:
        """Enqueue a job for `recording`, whose duration must already be resolved."""
        if model_name not in self.model_names:
            raise UnknownModelError(f"Model {model_name} is unknown. {format_suggestion(model_name, self.model_names)}")
        if recording.language:
            language = self.transcriber.resolve_language(recording.language, _get_adapter_name(model_name))
            recording = replace(recording, language=language)
        with self._condition:
            if self._is_closed:
                raise ShuttingDownError(SHUTDOWN_MESSAGE)
            # The worker starts jobs only between steps. Until then, those that fit the batch are not queued.
            free_count = self.batch_size - len(self._running_jobs)
            if (queued_count := self.get_status().queued_count) >= self.max_queue + free_count:
                raise QueueFullError(f"The queue is full, with {queued_count} requests. Retry later.")
            job = TranscriptionJob(model_name, recording, decoding)
            self._queued_jobs.append(job)
        self._has_work.set()
        return job

    def get_status(self) -> QueueStatus:
        with self._condition:
            queued_count = sum(not job.is_canceled for job in self._queued_jobs)
            return QueueStatus(queued_count, len(self._running_jobs), self._worker.is_alive() and not self._is_closed)

    def close(self, drain_timeout_s: float) -> None:
        """Reject new jobs, wait up to `drain_timeout_s` for the others, and end the rest with ShuttingDownError.

        This returns when the current engine step has ended. A process that exits during a step would abort.
        """
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: not self._queued_jobs and not self._running_jobs, drain_timeout_s)
            for job in [*self._queued_jobs, *self._running_jobs]:
                job.cancel()
                job.events.put(ShuttingDownError(SHUTDOWN_MESSAGE))
        self._has_work.set()
        self._worker.join()

    def _run_worker(self) -> None:
        """An exception outside any job, as after a fatal CUDA error, ends all jobs and closes the queue."""
        try:
            self._run_worker_loop()
        except Exception:
            log.exception("The engine failed, so the server rejects all further requests. Restart it.")
            with self._condition:
                self._is_closed = True
                for job in [*self._queued_jobs, *self._running_jobs]:
                    job.events.put(InferenceError(INTERNAL_FAILURE_MESSAGE))
                self._queued_jobs.clear()
                self._running_jobs.clear()
                self._condition.notify_all()

    def _run_worker_loop(self) -> None:
        step_duration_s = 0.0
        known_jobs: set[TranscriptionJob] = set()
        while self._update_jobs():
            # A new job would otherwise miss the next step, which on a CPU takes far longer than loading a clip.
            if new_job := next((job for job in self._running_jobs if job not in known_jobs), None):
                self._running_jobs[new_job].wait_for_audio(min(step_duration_s, MAX_LOAD_WAIT_S))
            known_jobs = set(self._running_jobs)
            self._for_each_job(lambda _, engine_job: engine_job.feed_engine())
            start_time = time.monotonic()
            advanced_requests = self.engine.step()
            step_duration_s = time.monotonic() - start_time
            self._for_each_job(partial(_publish_events, advanced_requests))
            has_finished_job = any(engine_job.is_done for engine_job in self._running_jobs.values())
            if not (advanced_requests or self.engine.scheduler.requests or has_finished_job):
                self._has_work.wait(POLL_INTERVAL_S if self._running_jobs else None)

    def _update_jobs(self) -> bool:
        """Remove the jobs that have ended, start queued ones, and return whether the worker should continue."""
        self._has_work.clear()
        with self._condition:
            for job, engine_job in list(self._running_jobs.items()):
                if job.is_canceled or engine_job.is_done:
                    self._running_jobs.pop(job).close()
            self._start_queued_jobs()
            self._condition.notify_all()
            return bool(self._running_jobs) or not self._is_closed

    def _start_queued_jobs(self) -> None:
        waiting_jobs: list[TranscriptionJob] = []
        for job in self._queued_jobs:
            must_wait = bool(waiting_jobs) and job.recording.known_duration_s > MAX_OUT_OF_ORDER_DURATION_S
            if not job.is_canceled and (must_wait or not self._try_start(job)):
                waiting_jobs.append(job)
        self._queued_jobs = waiting_jobs

    def _try_start(self, job: TranscriptionJob) -> bool:
        """Start `job` and return True, unless the batch or the memory for its audio is full."""
        # No request exceeds `max_window_s`, so one recording of several hours still leaves memory for other jobs.
        max_window_s = self.transcriber.model.spec.max_window_s
        loaded_s = sum(
            min(other_job.recording.known_duration_s, max_window_s) for other_job in (job, *self._running_jobs)
        )
        if self._running_jobs and (len(self._running_jobs) >= self.batch_size or loaded_s > MAX_ACTIVE_AUDIO_S):
            return False
        with _report_failure(job):
            self.transcriber.use_lora(_get_adapter_name(job.model_name))
            runners = self.transcriber.get_runners()
            self._running_jobs[job] = Job(
                self.engine,
                runners,
                {0: job.recording},
                job.decoding,
                is_interactive=True,
                on_loaded=self._has_work.set,
            )
        job.is_started = True
        return True

    def _for_each_job(self, action: Callable[[TranscriptionJob, Job], None]) -> None:
        for job, engine_job in self._running_jobs.items():
            if not job.is_canceled:
                with _report_failure(job):
                    action(job, engine_job)


@contextmanager
def _report_failure(job: TranscriptionJob) -> Iterator[None]:
    """End only `job` if the context raises an exception."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError):
            log.exception("A request failed.")
            error = InferenceError(INTERNAL_FAILURE_MESSAGE)
        job.cancel()
        job.events.put(error)


def _publish_events(advanced_requests: Container[GenerationRequest], job: TranscriptionJob, engine_job: Job) -> None:
    events = engine_job.collect(advanced_requests)
    job.transcribed_s = engine_job.transcribed_s
    for event in events:
        job.events.put(event.value)


def _get_adapter_name(model_name: str) -> str | None:
    return None if model_name == BASE_MODEL_NAME else model_name
