"""The runner and its KV cache, compared with the upstream forward pass over the complete sequence."""

from dataclasses import replace

import pytest
import torch

from asr_ft import Decoding, UserError
from asr_ft.config.schema import ModelConfig
from asr_ft.generation.engine import Engine
from asr_ft.models.registry import create_spec
from asr_ft.models.speech_llm import kv_cache
from asr_ft.runtime.device import Placement
from tests.support.constants import DEVICES
from tests.support.generation import compute_forced_logits, create_tone_request, prefill_requests, run_to_completion

DECODE_STEP_COUNT = 10
SHORT_DECODING = Decoding(max_new_tokens=24)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def speech_llm(request, vibevoice, device):
    return create_spec(ModelConfig(path=str(vibevoice))).load(Placement(device, request.param))


@pytest.fixture(scope="module")
def float32_model(vibevoice, device):
    return create_spec(ModelConfig(path=str(vibevoice))).load(Placement(device, torch.float32))


def generate_alone(runner, decoding=SHORT_DECODING, expected_ids=()):
    """Return the tokens of one request with the drafts `expected_ids`, and the number of its steps."""
    request = create_tone_request(runner, 0.5, decoding)
    request.expected_ids = expected_ids
    engine = Engine(batch_size=4)
    engine.add_request(request)
    step_count = run_to_completion(engine)
    return request.output.tokens, step_count


@pytest.mark.parametrize("prefill_tokens", [50, 2048], ids=["chunked", "packed"])
@pytest.mark.parametrize("attn_implementation", ["auto", "sdpa", "eager"])
@torch.inference_mode()
def test_runner_reproduces_upstream_logits(speech_llm, attn_implementation, prefill_tokens, monkeypatch):
    """The sequences differ in length, and their slots grow."""
    monkeypatch.setattr(kv_cache, "GROWTH_FACTOR", 1)
    monkeypatch.setattr(kv_cache, "GROWTH_MARGIN_TOKENS", 3)
    model_config = replace(speech_llm.model_config, attn_implementation=attn_implementation)
    runner = speech_llm.with_module(speech_llm.module, model_config).create_runner()
    runner.prefill_tokens = prefill_tokens
    requests = [create_tone_request(runner, duration_s) for duration_s in (2, 0.5)]
    targets = torch.randint(200, (2, DECODE_STEP_COUNT), generator=torch.manual_seed(0)).tolist()
    expected = []
    for request, target_ids in zip(requests, targets, strict=True):
        input_ids = torch.tensor(request.prompt_ids + target_ids, device=runner.device)
        embeddings = speech_llm.build_input_embeddings(input_ids, *speech_llm.extract_features([request.samples]))
        hidden_states = speech_llm.language_model(inputs_embeds=embeddings[None]).last_hidden_state[0]
        expected.append(speech_llm.get_lm_head()(hidden_states[-DECODE_STEP_COUNT - 1 :]).float())

    tolerance = 2e-3 if speech_llm.placement.dtype == torch.float32 else 0.2
    actual = compute_forced_logits(runner, requests, targets)
    torch.testing.assert_close(actual, torch.stack(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize("corruption_interval", [1, 2, 5, 100])
def test_drafts_do_not_change_the_output(float32_model, corruption_interval):
    runner = float32_model.create_runner()
    expected, plain_step_count = generate_alone(runner)
    draft_ids = [token_id + (index % corruption_interval == 0) for index, token_id in enumerate(expected)]
    actual, step_count = generate_alone(runner, expected_ids=draft_ids)
    assert actual == expected
    assert (step_count < plain_step_count) == (corruption_interval > 1)


@pytest.mark.parametrize("options", [{"temperature": 1}, {"num_beams": 2}, {"repetition_penalty": 1.5}], ids=str)
def test_only_greedy_requests_use_drafts(float32_model, options):
    runner = float32_model.create_runner()
    decoding = replace(SHORT_DECODING, **options)
    expected = generate_alone(runner, decoding)
    assert generate_alone(runner, decoding, expected_ids=expected[0]) == expected


def test_kv_cache_is_reused_between_calls(float32_model):
    runner = float32_model.create_runner()
    generate_alone(runner)
    (slot,) = runner.kv_cache.free_slots
    addresses = slot.addresses
    generate_alone(runner)
    assert runner.kv_cache.free_slots == [slot]
    assert slot.addresses == addresses


@torch.inference_mode()
def test_slot_capacity_does_not_depend_on_other_requests(float32_model):
    runner = float32_model.create_runner()
    requests = [create_tone_request(runner, 0.5), create_tone_request(runner, 0.5, context=["valve " * 999])]
    prefill_requests(runner, requests)
    for request in requests:
        runner.free(request)
    short_slot, long_slot = runner.kv_cache.free_slots
    assert short_slot.capacity < len(requests[1].prompt_ids) <= long_slot.capacity


def test_kv_cache_does_not_accumulate_large_slots(float32_model):
    kv_cache = float32_model.create_runner().kv_cache
    long_length = 5000
    for _ in range(4):
        kv_cache.free_slots.append(kv_cache.allocate_slot(long_length))
        short_slot = kv_cache.allocate_slot(10)
        assert short_slot.capacity < long_length
    assert not kv_cache.free_slots


@torch.inference_mode()
def test_runner_rejects_sliding_window_attention(float32_model, monkeypatch):
    monkeypatch.setattr(float32_model.language_model.layers[0].self_attn, "sliding_window", 4)
    runner = float32_model.create_runner()
    with pytest.raises(UserError, match="sliding_window=4"):
        prefill_requests(runner, [create_tone_request(runner, 0.5)])
