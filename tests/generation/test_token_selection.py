"""Greedy decoding, sampling and beam search over scripted distributions."""

import pytest

from asr_ft import Decoding, UserError
from asr_ft.generation.engine import Engine
from tests.generation.helpers import FakeRequest, FakeRunner
from tests.support.generation import run_to_completion


def generate_sequences(prompt_count=1, **options):
    engine = Engine(batch_size=8)
    runner = FakeRunner()
    requests = [FakeRequest(runner, **options) for _ in range(prompt_count)]
    for request in requests:
        engine.add_request(request)
    run_to_completion(engine)
    return [request.output.tokens for request in requests]


def test_greedy_decoding_selects_the_most_probable_tokens():
    assert generate_sequences() == [[0, 2]]


def test_small_top_p_equals_greedy_decoding():
    assert generate_sequences(temperature=1, top_p=0.1) == [[0, 2]]


@pytest.mark.parametrize("temperature", [1e-6, 1e-40, 1e-300])
def test_tiny_temperature_equals_greedy_decoding(temperature):
    assert generate_sequences(temperature=temperature) == [[0, 2]]


def test_beam_search_finds_the_most_probable_sequence():
    assert generate_sequences(2, num_beams=2) == [[1, 2], [1, 2]]


def test_max_new_tokens_limits_the_length():
    assert generate_sequences(max_new_tokens=1) == [[0]]


def test_repetition_penalty_below_one_favors_repeated_tokens():
    assert generate_sequences(repetition_penalty=0.5, max_new_tokens=2) == [[0, 0]]


def test_sampling_follows_the_distribution():
    first_tokens = [generate_sequences(temperature=1, seed=seed)[0][0] for seed in range(300)]
    assert 100 < first_tokens.count(1) < 140


def test_sampling_does_not_depend_on_the_batch():
    assert generate_sequences(3, temperature=1, seed=5) == 3 * generate_sequences(temperature=1, seed=5)


def test_top_p_without_a_temperature_is_rejected():
    with pytest.raises(UserError, match="top_p"):
        Decoding(top_p=0.5)
