"""Decode the audio of many recordings in background workers, with bounded prefetching."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

from asr_ft.audio.decode import AudioReader, Samples
from asr_ft.data.recording import Recording, sum_durations_s
from asr_ft.errors import UserError

MAX_DECODE_WORKERS = 4
# Decoding less audio than this takes less time than starting the worker processes.
MIN_PARALLEL_DECODE_S = 600
# Prefetching is bounded because an hour of decoded audio takes 350 MB.
MAX_PREFETCH_S = 3600
MAX_PREFETCH_FILES = 128


class _DecodeTask(NamedTuple):
    duration_s: float
    future: Future[list[Samples | UserError]]


def load_waveforms(recordings: Sequence[Recording], sample_rate: int) -> Iterator[Samples]:
    """Yield the waveform of each of `recordings`, in order. Only the time range of a recording is decoded."""
    for result in try_load_waveforms(recordings, sample_rate):
        if isinstance(result, UserError):
            raise result
        yield result


def try_load_waveforms(recordings: Sequence[Recording], sample_rate: int) -> Iterator[Samples | UserError]:
    """Yield what `load_waveforms` yields, with an error in place of each waveform that cannot be decoded."""
    groups = list(_group_by_file(recordings))
    # Worker processes are used only if they leave CPU cores for the model.
    use_processes = sum_durations_s(recordings) >= MIN_PARALLEL_DECODE_S and count_fork_workers() > MAX_DECODE_WORKERS
    worker_count = min(MAX_DECODE_WORKERS, len(groups)) if use_processes else 1
    pending_tasks: deque[_DecodeTask] = deque()
    with create_decode_executor(worker_count) as executor:
        for group in groups:
            pending_tasks.append(_DecodeTask(sum_durations_s(group), executor.submit(_read_group, group, sample_rate)))
            while (
                len(pending_tasks) > MAX_PREFETCH_FILES
                or sum(task.duration_s for task in pending_tasks) > MAX_PREFETCH_S
            ):
                yield from pending_tasks.popleft().future.result()
        while pending_tasks:
            yield from pending_tasks.popleft().future.result()


def count_fork_workers() -> int:
    """Return the number of worker processes that can run in parallel.

    Only the `fork` start method is fast enough, and it is safe only on Linux.
    """
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1


def create_decode_executor(worker_count: int) -> Executor:
    """Return a pool of `worker_count` forked processes, or one thread if `worker_count` is at most 1.

    Several threads are slower than one, because they contend for the GIL at every packet.
    """
    if worker_count > 1:
        return ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"))
    return ThreadPoolExecutor(1)


def _group_by_file(recordings: Sequence[Recording]) -> Iterator[list[Recording]]:
    """Group consecutive `recordings` of one audio file, so that it is opened once for each group."""
    group: list[Recording] = []
    group_duration_s = 0.0
    for recording in recordings:
        if group and (recording.audio_path != group[0].audio_path or group_duration_s > MAX_PREFETCH_S / 2):
            yield group
            group = []
            group_duration_s = 0.0
        group.append(recording)
        group_duration_s += recording.known_duration_s
    if group:
        yield group


def stream_waveform(recording: Recording, sample_rate: int) -> Iterator[Samples]:
    """Yield the waveform of `recording` in blocks of a few seconds, or in one block if it has effects."""
    if recording.effects:
        yield from load_waveforms([recording], sample_rate)
        return
    with AudioReader(recording.audio_path, sample_rate) as reader:
        yield from reader.iter_blocks(*_get_sample_range(recording, sample_rate))


def _get_sample_range(recording: Recording, sample_rate: int) -> tuple[int, int | None]:
    if recording.offset_s is None:
        return 0, None
    start_s, end_s = recording.get_file_range_s()
    start = round(start_s * sample_rate)
    return start, start + round((end_s - start_s) * sample_rate)


def _read_group(recordings: list[Recording], sample_rate: int) -> list[Samples | UserError]:
    """Decode `recordings` of one file by ascending start time, and return the results in their original order."""
    results: dict[int, Samples | UserError] = {}
    with AudioReader(recordings[0].audio_path, sample_rate) as reader:
        for index, recording in sorted(enumerate(recordings), key=lambda pair: pair[1].get_file_range_s()):
            try:
                samples = reader.read(*_get_sample_range(recording, sample_rate))
                results[index] = recording.effects.apply(samples, sample_rate) if recording.effects else samples
            except UserError as error:
                results[index] = error
    return [results[index] for index in range(len(recordings))]
