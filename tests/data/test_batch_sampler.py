"""Assigning examples to batches."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.data.batch_sampler import BatchLimits, plan_epochs

LENGTHS = st.lists(st.integers(1, 500), min_size=1, max_size=80)
LIMITS = st.builds(BatchLimits, st.integers(1, 4), st.integers(1, 8), st.none() | st.integers(100, 900))


@given(LENGTHS, LIMITS)
def test_plan_epochs_uses_each_example_once_in_equally_long_epochs(lengths, limits):
    plans = plan_epochs([lengths] * 3, limits, seed=0)
    assert len({len(plan) for plan in plans}) == 1
    for plan in plans:
        assert sorted(index for step in plan for batch in step for index in batch) == list(range(len(lengths)))


@given(LENGTHS, LIMITS)
def test_plan_epochs_respects_batch_limits(lengths, limits):
    steps = [step for plan in plan_epochs([lengths] * 3, limits, seed=0) for step in plan]
    for step in steps:
        assert len(step) == limits.batches_per_step
        assert any(step)
        for batch in step:
            assert len(batch) <= limits.max_examples
            assert len(batch) <= 1 or sum(lengths[index] for index in batch) <= (limits.max_tokens or math.inf)


@pytest.fixture
def random_lengths():
    return np.random.default_rng(0).integers(400, 7600, 1000).tolist()


def test_plan_epochs_balances_tokens_across_processes(random_lengths):
    (plan,) = plan_epochs([random_lengths], BatchLimits(4, 32, 8192), seed=0)
    token_counts = np.array([[sum(random_lengths[index] for index in batch) for batch in step] for step in plan])
    assert token_counts.mean() > 0.9 * token_counts.max(axis=1).mean()


def test_plan_epochs_reshuffles_each_epoch(random_lengths):
    first_plan, second_plan = plan_epochs([random_lengths] * 2, BatchLimits(4, 32, 8192), seed=0)
    assert first_plan != second_plan
