"""Whisper's runner and KV caches, compared with the upstream decoder over complete sequences."""

from dataclasses import replace

import pytest
import torch

from asr_ft import Decoding
from asr_ft.models.whisper.request import WhisperRequest, Window
from tests.support.audio import generate_sine
from tests.support.generation import prefill_requests

# Each step maps the index of a request to the parents of its hypotheses. A missing request is paused or has left.
STEPS = [{0: [0, 0, 0], 1: [0], 2: [0]}, {2: [0, 0], 0: [2, 0]}, {1: [0]}, "free 0", "add 3", {3: [0], 2: [1], 1: [0]}]


@pytest.fixture(params=["ragged", "padded"])
def runner(request, whisper_model, monkeypatch):
    if request.param == "padded":
        monkeypatch.setattr("asr_ft.models.whisper.cached_decoder.RAGGED_DEVICE_TYPES", ())
    runner = whisper_model.create_runner()
    monkeypatch.setattr(runner.timestamp_rules, "apply", lambda *_: None)
    return runner


def compute_uncached_logits(runner, request, prompt_ids):
    module = runner.model.module
    states, key_bias = runner.window_encoder.encode_mels([request.mel])
    rows = []
    for hypothesis in request.hypotheses:
        input_ids = torch.tensor([prompt_ids + hypothesis.tokens])
        output = module.model.decoder(input_ids, encoder_hidden_states=states, key_bias=key_bias, use_cache=False)
        rows.append(module.proj_out(output.last_hidden_state[0, -1]))
    return torch.stack(rows).index_fill(1, runner.suppressed_ids, -torch.inf)


def assert_matches_uncached_logits(runner, requests, logits):
    expected = [compute_uncached_logits(runner, request, request.prompts[0]) for request in requests]
    torch.testing.assert_close(logits, torch.cat(expected))
    for request in requests:
        if request.rescorer:
            expected_logits = compute_uncached_logits(runner, request, request.prompts[1])
            torch.testing.assert_close(request.unbiased_logits, expected_logits)


@torch.inference_mode()
def test_runner_matches_uncached_decoding(runner):
    """Windows differ in width and in their prompts, beams fork, and requests pause, leave and join."""
    contexts_by_duration_s = {1: ["valve"], 2: [], 30: ["friday", "review"], 3: []}
    requests = [
        WhisperRequest(runner, Decoding(), Window(generate_sine(duration_s, 300 * duration_s), context, "en"))
        for duration_s, context in contexts_by_duration_s.items()
    ]
    assert_matches_uncached_logits(runner, requests[:2], prefill_requests(runner, requests[:2]))
    prefill_requests(runner, [requests[2]])
    for step in STEPS:
        if step == "free 0":
            runner.free(requests[0])
        elif step == "add 3":
            # A preempted request has tokens.
            requests[3].hypotheses[0].tokens += [30, 31]
            assert_matches_uncached_logits(runner, requests[3:], prefill_requests(runner, requests[3:]))
        else:
            for index, parent_indices in step.items():
                request = requests[index]
                parents = enumerate(request.hypotheses[parent_index] for parent_index in parent_indices)
                request.hypotheses = [replace(parent, tokens=[*parent.tokens, 20 + row]) for row, parent in parents]
                request.parent_indices = parent_indices
            batch = [requests[index] for index in step]
            assert_matches_uncached_logits(runner, batch, runner.decode(batch))
