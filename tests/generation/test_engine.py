"""Continuous batching, fairness and recovery from errors, with a fake runner."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.generation.engine import Engine
from asr_ft.generation.scheduler import PREFILL_INTERVAL_STEPS, RECOVERY_BATCH_COUNT, URGENT_STEP_COUNT, Priority
from tests.generation.helpers import FakeRequest, FakeRunner
from tests.support.generation import run_to_completion

OPTIONS = st.one_of(
    st.fixed_dictionaries({"temperature": st.sampled_from([0, 1]), "seed": st.integers(0, 9)}),
    st.fixed_dictionaries({"num_beams": st.integers(1, 3), "repetition_penalty": st.sampled_from([0.5, 1, 2])}),
)
ARRIVALS = st.tuples(
    st.integers(0, 5),
    st.integers(1, 12),
    OPTIONS,
    st.builds(Priority, st.integers(0, 2), st.integers(0, 2), st.booleans()),
)


@pytest.fixture
def runner():
    return FakeRunner()


def add_request(engine, runner, token_count, priority=None, **options):
    request = FakeRequest(runner, ignores_eos=True, max_new_tokens=token_count, **options)
    engine.add_request(request, priority or Priority())
    return request


def run_steps(engine, step_count):
    for _ in range(step_count):
        engine.step()


@given(st.lists(ARRIVALS, max_size=12), st.integers(1, 6), st.integers(1, 8))
def test_output_is_independent_of_arrivals_priorities_and_memory(arrivals, batch_size, max_cached_count):
    engine = Engine(batch_size)
    runners = [FakeRunner(max_cached_count), FakeRunner(max_cached_count)]
    requests = []
    for index, (delay_steps, token_count, options, priority) in enumerate(arrivals):
        run_steps(engine, delay_steps)
        requests.append(add_request(engine, runners[index % 3 == 0], token_count, priority, **options))
    run_to_completion(engine)
    for request, (_, token_count, options, _) in zip(requests, arrivals, strict=True):
        solo_request = add_request(engine, FakeRunner(), token_count, **options)
        run_to_completion(engine)
        assert request.error is None
        assert request.output.tokens == solo_request.output.tokens
    assert not any(runner.cached_requests for runner in runners)


def test_finished_request_is_not_computed_again(runner):
    engine = Engine(batch_size=4)
    short_request = add_request(engine, runner, 2)
    long_request = add_request(engine, runner, 4)
    run_to_completion(engine)
    assert runner.decode_batches == [[short_request, long_request], [long_request], [long_request]]


def test_waiting_request_takes_a_free_row_while_others_run(runner):
    engine = Engine(batch_size=2)
    long_request, _, waiting_request = (add_request(engine, runner, token_count) for token_count in (99, 2, 2))
    run_steps(engine, PREFILL_INTERVAL_STEPS + 3)
    assert waiting_request.is_done
    assert not long_request.is_done
    assert max(map(len, runner.decode_batches)) == 2


def test_aborted_request_is_freed_before_the_next_step(runner):
    engine = Engine(batch_size=2)
    request = add_request(engine, runner, 99)
    run_steps(engine, 3)
    engine.abort_request(request)
    assert not runner.cached_requests
    assert not engine.step()


def test_urgent_request_pauses_the_read_ahead_of_other_streams(runner):
    engine = Engine(batch_size=4)
    chunks = [add_request(engine, runner, 999, Priority("long", index)) for index in range(4)]
    run_steps(engine, 2)
    clip = add_request(engine, runner, 999, Priority("short", is_urgent=True))
    assert engine.step() == [clip]
    assert engine.step() == [chunks[0], clip]
    run_steps(engine, URGENT_STEP_COUNT)
    assert engine.step() == [chunks[0], clip, chunks[1], chunks[2]]


def test_runners_take_turns(runner):
    engine = Engine(batch_size=4)
    requests = [add_request(engine, request_runner, 999) for request_runner in (runner, FakeRunner(), runner)]
    run_steps(engine, 2 * PREFILL_INTERVAL_STEPS)
    assert {tuple(engine.step()), tuple(engine.step())} == {(requests[0], requests[2]), (requests[1],)}


def test_long_prefill_does_not_block_a_later_request(runner):
    engine = Engine(batch_size=4)
    long_request = add_request(engine, runner, 1, Priority("long"), prefill_step_count=50)
    run_steps(engine, 2)
    clip = add_request(engine, runner, 10, Priority("short"))
    run_steps(engine, 12)
    assert clip.is_done
    run_to_completion(engine)
    assert long_request.is_done


def test_round_of_prefills_does_not_block_another_stream(runner, monkeypatch):
    prefill = runner.prefill
    monkeypatch.setattr(runner, "prefill", lambda requests: prefill(requests[:1]))
    engine = Engine(batch_size=16)
    clip = add_request(engine, runner, 2 * PREFILL_INTERVAL_STEPS, Priority("short"))
    engine.step()
    chunks = [add_request(engine, runner, 999, Priority("long", index)) for index in range(8)]
    while not clip.is_done:
        engine.step()
    assert runner.cached_requests == {chunks[0]}


def test_out_of_memory_shrinks_the_batch():
    engine = Engine(batch_size=8)
    runner = FakeRunner(max_cached_count=3)
    requests = [add_request(engine, runner, 5) for _ in range(8)]
    run_to_completion(engine)
    assert [len(request.output.tokens) for request in requests] == [5] * 8
    assert max(map(len, runner.decode_batches)) == 2


def test_batch_grows_again_after_out_of_memory():
    engine = Engine(batch_size=2)
    runner = FakeRunner(max_cached_count=1)
    for _ in range(RECOVERY_BATCH_COUNT + 2):
        add_request(engine, runner, 2)
    engine.step()
    runner.max_cached_count = 2
    run_to_completion(engine)
    assert list(map(len, runner.decode_batches)) == [1] * RECOVERY_BATCH_COUNT + [2]


def test_out_of_memory_fails_a_request_that_runs_alone():
    engine = Engine(batch_size=8)
    request = add_request(engine, FakeRunner(max_cached_count=0), 5)
    assert not engine.step()
    assert engine.step() == [request]
    assert isinstance(request.error, torch.OutOfMemoryError)


def test_single_request_is_retried_after_retained_memory_is_released(monkeypatch):
    engine = Engine(batch_size=8)
    runner = FakeRunner(max_cached_count=0)
    monkeypatch.setattr(runner, "release_memory", lambda: setattr(runner, "max_cached_count", 1))
    request = add_request(engine, runner, 5)
    run_to_completion(engine)
    assert request.error is None
    assert len(request.output.tokens) == 5


@pytest.mark.parametrize("error_class", [torch.OutOfMemoryError, ValueError])
def test_request_that_finished_before_an_error_in_its_step_is_returned(runner, monkeypatch, error_class):
    engine = Engine(batch_size=8)
    finished_request = add_request(engine, runner, 1)
    faulty_request = add_request(engine, runner, 5, num_beams=2)
    monkeypatch.setattr(faulty_request, "rescore", Mock(side_effect=error_class))
    assert finished_request in engine.step()
    run_to_completion(engine)
    assert finished_request.error is None
    assert len(finished_request.output.tokens) == 1
    assert isinstance(faulty_request.error, error_class)


@pytest.mark.parametrize("method_name", ["prefill", "decode"])
def test_error_of_one_request_does_not_affect_the_rest_of_its_batch(runner, monkeypatch, method_name):
    engine = Engine(batch_size=8)
    first_request, faulty_request, last_request = (add_request(engine, runner, 5) for _ in range(3))
    run_batch = getattr(runner, method_name)
    monkeypatch.setattr(runner, method_name, lambda batch: 1 / 0 if faulty_request in batch else run_batch(batch))
    run_to_completion(engine)
    assert isinstance(faulty_request.error, ZeroDivisionError)
    for request in (first_request, last_request):
        assert request.error is None
        assert len(request.output.tokens) == 5
    assert not runner.cached_requests


def test_beam_search_fails_on_nan_logits(runner, monkeypatch):
    engine = Engine(batch_size=8)
    request = add_request(engine, runner, 5, num_beams=2)
    monkeypatch.setattr(runner, "decode", lambda _: torch.full((request.logit_row_count, 3), torch.nan))
    run_to_completion(engine)
    assert request.error is not None


def test_error_of_one_runner_does_not_affect_another(runner, monkeypatch):
    engine = Engine(batch_size=8)
    faulty_runner = FakeRunner()
    monkeypatch.setattr(faulty_runner, "decode", lambda _: 1 / 0)
    faulty_request = add_request(engine, faulty_runner, 5)
    request = add_request(engine, runner, 5)
    run_to_completion(engine)
    assert isinstance(faulty_request.error, ZeroDivisionError)
    assert len(request.output.tokens) == 5
