"""The wiring of the training kernels. Liger needs a GPU, so recording functions take the role of its kernels."""

import inspect
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel

from asr_ft import UserError
from asr_ft.models.speech_llm import kernels
from asr_ft.models.speech_llm.attention import build_varlen_kwargs

CPU = torch.device("cpu")
LAYER_COUNT = 2
INPUT_IDS = torch.arange(6)[None]


def create_decoder(model_type="qwen2", **config_overrides):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    token_settings = {"vocab_size": 8, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(
        model_type, num_hidden_layers=LAYER_COUNT, initializer_range=0.3, **sizes, **token_settings, **config_overrides
    )
    torch.manual_seed(0)
    return AutoModel.from_config(config).eval()


def compute_hidden_states(decoder, **options):
    return decoder(INPUT_IDS, use_cache=False, **options).last_hidden_state


def apply_rotate_half_rope(query, key, cos, sin):
    def rotate(states):
        first_half, second_half = states.chunk(2, dim=-1)
        return states * cos[:, None] + torch.cat([-second_half, first_half], dim=-1) * sin[:, None]

    return rotate(query), rotate(key)


@pytest.fixture
def rotary_function():
    return Mock(side_effect=apply_rotate_half_rope)


@pytest.fixture
def silu_multiply():
    return Mock(side_effect=lambda gate, up: F.silu(gate) * up)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "granite"])
def test_patch_rotary_function_replaces_rope_in_every_layer(model_type, rotary_function):
    decoder = create_decoder(model_type)
    expected = compute_hidden_states(decoder)
    with kernels.patch_rotary_function(decoder, rotary_function):
        actual = compute_hidden_states(decoder)
    assert rotary_function.call_count == LAYER_COUNT
    torch.testing.assert_close(actual, expected)


def test_patch_rotary_function_does_not_affect_other_models(rotary_function):
    decoder = create_decoder()
    modeling_module = inspect.getmodule(decoder)
    upstream_function = modeling_module.apply_rotary_pos_emb
    with kernels.patch_rotary_function(decoder, rotary_function):
        compute_hidden_states(create_decoder())
        assert modeling_module.apply_rotary_pos_emb is upstream_function
    rotary_function.assert_not_called()


def test_patch_rotary_function_restores_layers_on_exit(rotary_function):
    decoder = create_decoder()
    with kernels.patch_rotary_function(decoder, rotary_function):
        pass
    compute_hidden_states(decoder)
    rotary_function.assert_not_called()


def test_patch_rotary_function_skips_interleaved_rope(rotary_function):
    decoder = create_decoder("cohere")
    with kernels.patch_rotary_function(decoder, rotary_function):
        compute_hidden_states(decoder)
    rotary_function.assert_not_called()


@pytest.mark.parametrize(("hidden_act", "expected_call_count"), [("silu", LAYER_COUNT), ("gelu", 0)])
def test_patch_swiglu_applies_only_to_silu(hidden_act, expected_call_count, silu_multiply):
    decoder = create_decoder(hidden_act=hidden_act)
    expected = compute_hidden_states(decoder)
    with kernels.patch_swiglu(decoder, silu_multiply):
        actual = compute_hidden_states(decoder)
    assert silu_multiply.call_count == expected_call_count
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "granite"])
def test_packed_attention_builds_no_mask(model_type):
    decoder = create_decoder(model_type)
    masks = []
    decoder.layers[0].self_attn.register_forward_pre_hook(
        lambda _module, _arguments, options: masks.append(options["attention_mask"]), with_kwargs=True
    )
    position_ids = torch.tensor([[0, 1, 0, 1, 2, 3]])
    with kernels.patch_training_kernels(decoder, CPU):
        compute_hidden_states(decoder, position_ids=position_ids, **build_varlen_kwargs([2, 4], CPU))
    assert masks == [None]


def test_packed_attention_rejects_sliding_window():
    decoder = create_decoder(use_sliding_window=True, sliding_window=4, max_window_layers=0)
    with kernels.patch_training_kernels(decoder, CPU), pytest.raises(UserError, match="sliding_window=4"):
        compute_hidden_states(decoder, **build_varlen_kwargs([6], CPU))
