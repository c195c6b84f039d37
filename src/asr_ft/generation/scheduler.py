"""Select the requests of each step. No decision reads a clock, so equal inputs give equal batches."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from asr_ft.generation.request import GenerationRequest, ModelRunner

# An urgent request has priority for this many decode steps, which suffice for a short clip or a first segment.
URGENT_STEP_COUNT = 32
# The number of decode steps between rounds of prefill. Requests that arrive in between are prefilled as one batch.
PREFILL_INTERVAL_STEPS = 6
# Paused requests keep their KV caches, until the requests that have one exceed this multiple of the batch size.
MAX_CACHED_BATCHES = 2
# The limit that an out-of-memory error sets doubles after this many batches, since later requests may be shorter.
RECOVERY_BATCH_COUNT = 8


@dataclass(frozen=True)
class Priority:
    stream: Hashable = None
    """The caller. Streams share the batch equally."""
    index: int = 0
    """Within a stream, a lower index runs first."""
    is_urgent: bool = False
    """Whether a user waits for the first output. Until then, every stream runs only its first request."""


class ScheduledStep(NamedTuple):
    runner: ModelRunner[Any]
    requests: list[GenerationRequest]
    is_prefill: bool


@dataclass(eq=False)
class _Entry:
    request: GenerationRequest
    priority: Priority
    is_prefilled: bool = False
    prefill_step_count: int = 0
    decode_step_count: int = 0
    last_step_index: int = -1
    is_isolated: bool = False
    """Whether the request runs in steps of its own, because a batch that included it raised an exception."""
    has_exhausted_memory: bool = False
    """Whether the request has run out of memory while no other request had a KV cache."""

    @property
    def has_cache(self) -> bool:
        return self.is_prefilled or self.prefill_step_count > 0

    @property
    def is_urgent(self) -> bool:
        return self.priority.is_urgent and self.decode_step_count < URGENT_STEP_COUNT


class Scheduler:
    """Fills batches of up to `batch_size` rows. Each beam of `Decoding.num_beams` counts as a row."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._entries: dict[GenerationRequest, _Entry] = {}
        self._max_request_count: int | None = None
        """The limit after an out-of-memory error."""
        self._removed_count = 0
        """The number of requests that have left since `_max_request_count` changed."""
        self._step_index = 0
        self._steps_until_prefill = 0

    @property
    def requests(self) -> list[GenerationRequest]:
        return list(self._entries)

    @property
    def has_urgent_request(self) -> bool:
        return any(entry.is_urgent for entry in self._entries.values())

    def add_request(self, request: GenerationRequest, priority: Priority) -> None:
        self._entries[request] = _Entry(request, priority)

    def remove_request(self, request: GenerationRequest) -> None:
        if not self._entries.pop(request, None):
            return
        request.runner.free(request)
        self._removed_count += 1
        if self._max_request_count and self._removed_count >= RECOVERY_BATCH_COUNT * self._max_request_count:
            self._limit_requests(2 * self._max_request_count)

    def schedule_step(self) -> ScheduledStep | None:
        """Return the next step, or None if there is no request. A step serves one runner, and runners take turns."""
        if not self._entries:
            self._max_request_count = None
            return None
        batch = self._select_batch()
        running_entries = [entry for entry in batch if entry.is_prefilled]
        waiting_entries = [entry for entry in batch if not entry.is_prefilled]
        has_urgent_arrival = any(entry.is_urgent and not entry.has_cache for entry in waiting_entries)
        is_prefill_due = has_urgent_arrival or not running_entries or self._steps_until_prefill <= 0
        if waiting_entries and is_prefill_due:
            # A prompt that has taken several steps yields to new ones.
            entries = sorted(waiting_entries, key=lambda entry: (entry.prefill_step_count, not entry.is_urgent))
            entries[0].prefill_step_count += 1
            return self._build_step(entries, entries[0], is_prefill=True)
        least_recent_entry = min(running_entries, key=lambda entry: entry.last_step_index)
        return self._build_step(running_entries, least_recent_entry, is_prefill=False)

    def record_step(self, step: ScheduledStep, advanced_requests: Sequence[GenerationRequest]) -> None:
        """Record that `step` produced logits for `advanced_requests`."""
        self._step_index += 1
        for request in advanced_requests:
            entry = self._entries[request]
            entry.is_prefilled = True
            entry.last_step_index = self._step_index
            entry.decode_step_count += 1
        if not step.is_prefill:
            self._steps_until_prefill -= 1
            return
        # A round of prefill steps can take seconds on a CPU, so it pauses if it blocks another stream.
        prefilled_streams = {entry.priority.stream for entry in self._entries.values() if entry.is_prefilled}
        if len(advanced_requests) in (0, len(step.requests)) or len(prefilled_streams) > 1:
            self._steps_until_prefill = PREFILL_INTERVAL_STEPS

    def shrink_batch(self, requests: Sequence[GenerationRequest]) -> bool:
        """Preempt all requests after `requests` ran out of memory, halve their number, and return whether to retry.

        A request that ran alone is retried once, because the runners may have retained the memory of earlier requests.
        """
        entries = [entry for request, entry in self._entries.items() if entry.has_cache or request in requests]
        for entry in self._entries.values():
            self._preempt(entry)
        if len(entries) != 1:
            self._limit_requests(max(1, len(entries) // 2))
            return True
        can_retry = not entries[0].has_exhausted_memory
        entries[0].has_exhausted_memory = True
        return can_retry

    def isolate_requests(self, requests: Sequence[GenerationRequest]) -> None:
        """Preempt `requests`, and run each of them in steps of its own from now on."""
        for request in requests:
            self._entries[request].is_isolated = True
            self._preempt(self._entries[request])

    def _limit_requests(self, max_count: int) -> None:
        self._max_request_count = max_count if max_count < MAX_CACHED_BATCHES * self.batch_size else None
        self._removed_count = 0

    def _select_batch(self) -> list[_Entry]:
        """Return the entries that run, which are the first of each stream, then the second of each, and so on."""
        stream_lengths = Counter[Hashable]()
        rank_by_entry = {}
        for entry in sorted(self._entries.values(), key=lambda entry: entry.priority.index):
            rank_by_entry[entry] = stream_lengths[entry.priority.stream]
            stream_lengths[entry.priority.stream] += 1
        ranked_entries = sorted(self._entries.values(), key=rank_by_entry.__getitem__)
        has_urgent_request = self.has_urgent_request
        batch: list[_Entry] = []
        row_count = 0
        for entry in ranked_entries[: self._max_request_count]:
            row_count += entry.request.decoding.beam_count
            if batch and (row_count > self.batch_size or (has_urgent_request and rank_by_entry[entry])):
                break
            batch.append(entry)
        paused_entries = [entry for entry in ranked_entries[len(batch) :] if entry.has_cache]
        max_cached_count = self._max_request_count or MAX_CACHED_BATCHES * self.batch_size
        for entry in paused_entries[max_cached_count - len(batch) :]:
            self._preempt(entry)
        return batch

    def _build_step(self, entries: Sequence[_Entry], leading_entry: _Entry, is_prefill: bool) -> ScheduledStep:
        """Return the step of `leading_entry` and of those `entries` that can share a batch with it."""
        runner = leading_entry.request.runner
        if leading_entry.is_isolated:
            return ScheduledStep(runner, [leading_entry.request], is_prefill)
        requests = [entry.request for entry in entries if entry.request.runner is runner and not entry.is_isolated]
        return ScheduledStep(runner, requests, is_prefill)

    def _preempt(self, entry: _Entry) -> None:
        """Free the KV cache of `entry`. A later prefill computes it again."""
        entry.request.runner.free(entry.request)
        entry.request.reset_for_prefill()
        entry.is_prefilled = False
        entry.prefill_step_count = 0
