"""The training kernels of a decoder: packed attention, fused RMS norm, and Liger's RoPE and SwiGLU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from asr_ft.models.speech_llm.attention import PACKED_ATTENTION, packed_attention_forward, use_attention_function
from asr_ft.runtime.compat import copy_forward_with_rotary_function, get_attention_implementation, get_rotary_function
from asr_ft.runtime.device import is_package_available
from asr_ft.runtime.patching import patch_forward, patch_rms_norms

type RotaryFunction = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Applies rotary position embedding (RoPE): it maps query, key, cos and sin to the rotated query and key."""

_SILU_NAMES = ("silu", "swish")
_GATED_MLP_LAYERS = {"gate_proj", "up_proj", "down_proj"}


def has_liger(device: torch.device) -> bool:
    return device.type == "cuda" and is_package_available("liger_kernel")


def is_swiglu(text_config: Any, mlp: Any) -> bool:
    """Return whether `mlp` computes down_proj(silu(gate_proj(hidden_states)) * up_proj(hidden_states))."""
    layer_names = {name for name, _ in mlp.named_children()} - {"act_fn"}
    return getattr(text_config, "hidden_act", None) in _SILU_NAMES and layer_names == _GATED_MLP_LAYERS


@contextmanager
def patch_training_kernels(language_model: Any, device: torch.device) -> Iterator[None]:
    """Make `language_model` accept packed sequences, with the fastest kernels that `device` supports."""
    config = language_model.config
    with ExitStack() as stack:
        # FlashAttention 2 reads the sequence boundaries itself.
        if get_attention_implementation(config) != "flash_attention_2":
            stack.enter_context(use_attention_function(config, PACKED_ATTENTION, packed_attention_forward))
        stack.enter_context(patch_rms_norms(language_model))
        if has_liger(device):
            from liger_kernel.ops import LigerRopeFunction, LigerSiLUMulFunction

            stack.enter_context(patch_rotary_function(language_model, LigerRopeFunction.apply))
            stack.enter_context(patch_swiglu(language_model, LigerSiLUMulFunction.apply))
        yield


@contextmanager
def patch_swiglu(language_model: Any, silu_multiply: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Make each SwiGLU MLP of `language_model` call `silu_multiply(gate, up)`. Other MLPs are not changed."""
    with ExitStack() as stack:
        for layer in language_model.layers:
            if is_swiglu(language_model.config, layer.mlp):
                stack.enter_context(patch_forward(layer.mlp, partial(_swiglu_forward, layer.mlp, silu_multiply)))
        yield


def _swiglu_forward(mlp: Any, silu_multiply: Callable[[Tensor, Tensor], Tensor], hidden_states: Tensor) -> Tensor:
    return mlp.down_proj(silu_multiply(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)))


@contextmanager
def patch_rotary_function(language_model: Any, rotary_function: RotaryFunction) -> Iterator[None]:
    """Make the attention layers of `language_model` call `rotary_function`, which implements rotate-half RoPE.

    Layers with another kind of RoPE are not changed, and neither is any other model in the process.
    """
    with ExitStack() as stack:
        for layer in language_model.layers:
            attention = layer.self_attn
            attention_class: Any = type(attention)
            if _is_rotate_half_rope(get_rotary_function(attention_class)):
                patched_forward = copy_forward_with_rotary_function(attention_class, rotary_function)
                stack.enter_context(patch_forward(attention, MethodType(patched_forward, attention)))
        yield


@cache
def _is_rotate_half_rope(rotary_function: RotaryFunction | None) -> bool:
    """Return whether `rotary_function` pairs dimension i with i + head_dim / 2, as Liger's kernel does."""
    if rotary_function is None:
        return False
    states = torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]], device="cpu")
    cos = torch.zeros(1, 1, 4, device="cpu")
    sin = torch.ones(1, 1, 4, device="cpu")
    rotated_query, _ = rotary_function(states, states, cos, sin)
    return rotated_query.flatten().tolist() == [-3.0, -4.0, 1.0, 2.0]
