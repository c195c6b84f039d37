"""Assign examples to batches by length bucketing. The plan depends only on the lengths, the limits and the seed."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

type BatchIndices = list[int]
type StepBatches = list[BatchIndices]
"""The batches of one optimizer step: one for each process and gradient accumulation step. A batch may be empty."""

# Examples are sorted by length within buckets of this many steps. Larger buckets reduce padding and randomness.
BUCKET_STEPS = 8


@dataclass(frozen=True)
class BatchLimits:
    batches_per_step: int
    max_examples: int
    max_tokens: int | None = None
    """The token budget of a batch. A longer example is neither dropped nor truncated: it forms a batch of one."""


def plan_epochs(epoch_lengths: Iterable[Sequence[int]], limits: BatchLimits, seed: int) -> list[list[StepBatches]]:
    """Return the steps of each epoch, given the lengths of its examples in `epoch_lengths`.

    All epochs get the same number of steps, as the Trainer requires.
    """
    plans = [
        _plan_epoch(lengths, limits, np.random.default_rng([seed, epoch]))
        for epoch, lengths in enumerate(epoch_lengths)
    ]
    step_count = max(map(len, plans))
    for plan in plans:
        while len(plan) < step_count:
            largest_step_index = max(range(len(plan)), key=lambda index: sum(map(len, plan[index])))
            plan[largest_step_index : largest_step_index + 1] = _split_step(plan[largest_step_index])
    return plans


def _plan_epoch(lengths: Sequence[int], limits: BatchLimits, rng: np.random.Generator) -> list[StepBatches]:
    examples_per_batch = limits.max_examples
    if limits.max_tokens:
        examples_per_batch = min(examples_per_batch, math.ceil(limits.max_tokens * len(lengths) / sum(lengths)))
    bucket_size = examples_per_batch * limits.batches_per_step * BUCKET_STEPS
    shuffled_indices = rng.permutation(len(lengths)).tolist()
    steps = []
    for bucket in itertools.batched(shuffled_indices, bucket_size, strict=False):
        steps += _pack_steps(sorted(bucket, key=lambda index: -lengths[index]), lengths, limits)
    return [steps[index] for index in rng.permutation(len(steps))]


def _pack_steps(indices: list[int], lengths: Sequence[int], limits: BatchLimits) -> list[StepBatches]:
    """Pack the examples at `indices`, which are sorted by descending length, into steps.

    An example is added to the batch with the fewest tokens, which balances the load of the processes. If it does
    not fit there, it is deferred to the next step.
    """
    max_tokens = limits.max_tokens or math.inf
    steps = []
    while indices:
        step: StepBatches = [[] for _ in range(limits.batches_per_step)]
        # The token count and the index of each batch that has fewer than `max_examples` examples.
        load_heap = [(0, batch_index) for batch_index in range(len(step))]
        deferred_indices = []
        for index in indices:
            if not load_heap:
                deferred_indices.append(index)
                continue
            token_count, batch_index = load_heap[0]
            if token_count and token_count + lengths[index] > max_tokens:
                deferred_indices.append(index)
                continue
            heapq.heappop(load_heap)
            step[batch_index].append(index)
            if len(step[batch_index]) < limits.max_examples:
                heapq.heappush(load_heap, (token_count + lengths[index], batch_index))
        steps.append(step)
        indices = deferred_indices
    return steps


def _split_step(step: StepBatches) -> list[StepBatches]:
    """Distribute the examples of `step` alternately over two steps."""
    indices = [index for batch in step for index in batch]
    first_indices = set(indices[::2])
    first_step = [[index for index in batch if index in first_indices] for batch in step]
    second_step = [[index for index in batch if index not in first_indices] for batch in step]
    return [first_step, second_step]
