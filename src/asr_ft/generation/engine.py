"""The generation engine. Requests join and leave between steps, and a finished one takes no further compute."""

import logging
import traceback
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch

from asr_ft.generation.request import GenerationRequest, ModelRunner
from asr_ft.generation.sampler import advance_requests
from asr_ft.generation.scheduler import Priority, ScheduledStep, Scheduler

log = logging.getLogger(__name__)

DEFAULT_PRIORITY = Priority()


class Engine:
    """Generates for up to `batch_size` rows at a time. It is not thread-safe.

    The KV caches and CUDA graphs belong to the requests' runners, so they outlive an engine.
    """

    def __init__(self, batch_size: int) -> None:
        self.scheduler = Scheduler(batch_size)
        self._runners = WeakSet[ModelRunner[Any]]()

    def add_request(self, request: GenerationRequest, priority: Priority = DEFAULT_PRIORITY) -> None:
        self._runners.add(request.runner)
        self.scheduler.add_request(request, priority)

    def abort_request(self, request: GenerationRequest) -> None:
        """Remove `request` and free its KV cache. This does nothing if it has already left the engine."""
        self.scheduler.remove_request(request)

    @torch.inference_mode()
    def step(self) -> Sequence[GenerationRequest]:
        """Run one prefill or decode step, and return the requests that gained tokens or failed.

        A request leaves the engine when it is done or has an `error`. An exception fails only a request that was
        running alone. Other requests are retried: in a smaller batch if memory ran out, and otherwise one by one.
        """
        step = self.scheduler.schedule_step()
        if step is None:
            return []
        try:
            requests = self._run_step(step)
        except Exception as error:
            # The traceback would keep the step's tensors alive.
            traceback.clear_frames(error.__traceback__)
            requests = self._recover_from_error(step, error)
        for request in requests:
            if request.is_done or request.error:
                self.scheduler.remove_request(request)
        return requests

    def _run_step(self, step: ScheduledStep) -> Sequence[GenerationRequest]:
        requests: Sequence[GenerationRequest] = []
        if not step.is_prefill:
            requests = step.requests
            advance_requests(requests, step.runner.decode(requests))
        elif output := step.runner.prefill(step.requests):
            requests = output.requests
            advance_requests(requests, output.logits)
        self.scheduler.record_step(step, requests)
        return requests

    def _recover_from_error(self, step: ScheduledStep, error: Exception) -> Sequence[GenerationRequest]:
        """Return the requests of `step` that finished before `error` or fail with it. The others are retried."""
        finished_requests = [request for request in step.requests if request.is_done]
        unfinished_requests = [request for request in step.requests if not request.is_done]
        for request in finished_requests:
            self.scheduler.remove_request(request)
        if isinstance(error, torch.OutOfMemoryError):
            if self._recover_memory(unfinished_requests):
                return finished_requests
        elif len(unfinished_requests) > 1:
            log.warning("A batch failed with %r. Its requests are retried one by one.", error)
            self.scheduler.isolate_requests(unfinished_requests)
            return finished_requests
        for request in unfinished_requests:
            request.error = error
        return step.requests

    def _recover_memory(self, requests: Sequence[GenerationRequest]) -> bool:
        """Free all KV caches after `requests` ran out of memory, and return whether a retry may succeed."""
        can_retry = self.scheduler.shrink_batch(requests)
        for runner in self._runners:
            runner.release_memory()
        if can_retry:
            log.warning("The device ran out of memory. Transcription continues with fewer KV caches.")
        return can_retry
