"""Whisper's attention implementations give the same results."""

import pytest
import torch
import torch.nn.functional as F
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from asr_ft import Decoding, Transcriber
from asr_ft.generation.engine import Engine
from asr_ft.models.whisper.request import WhisperRequest, Window
from asr_ft.runtime.compat import use_attention_implementation
from tests.support.audio import generate_sine
from tests.support.generation import run_to_completion

FLASH_ATTENTION = "flash_attention_2"


def compute_maskless_attention(module, query, key, value, mask, scaling, **_):
    """Stand in for FlashAttention, which is causal or bidirectional, and cannot apply an arbitrary `mask`."""
    is_causal = module.is_causal and query.shape[2] > 1
    return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scaling).transpose(1, 2), None


@pytest.fixture
def decode_with_hotwords(whisper_model, monkeypatch):
    """Return a function that runs a beam search, whose shared KV cache needs an arbitrary attention mask."""
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, FLASH_ATTENTION, compute_maskless_attention)

    def decode():
        window = Window(generate_sine(1), ("valve",), "en")
        request = WhisperRequest(whisper_model.create_runner(), Decoding(max_new_tokens=4), window)
        request.needs_full_padding = True
        engine = Engine(batch_size=1)
        engine.add_request(request)
        run_to_completion(engine)
        return request.output

    return decode


@torch.inference_mode()
def test_bfloat16_encoder_states_match_float32(whisper_model, whisper):
    bfloat16_model = Transcriber(whisper, device="cpu", precision="bfloat16").model
    mels = whisper_model.window_encoder.compute_mels([generate_sine(1), generate_sine(4, 900)], [0, 0])
    expected = whisper_model.window_encoder.encode_mels(mels).states
    actual = bfloat16_model.window_encoder.encode_mels(mels).states.float()
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_beam_search_with_flash_attention_matches_sdpa(whisper_model, decode_with_hotwords):
    with use_attention_implementation(whisper_model.module.config, "sdpa"):
        expected = decode_with_hotwords()
    with use_attention_implementation(whisper_model.module.config, FLASH_ATTENTION):
        actual = decode_with_hotwords()
    assert actual.tokens == expected.tokens
    assert actual.mean_log_prob == pytest.approx(expected.mean_log_prob, abs=1e-5)
