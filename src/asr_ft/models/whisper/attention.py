"""Whisper's attention with an additive bias on the encoder positions, which padding subsampling requires."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.whisper.modeling_whisper import WhisperAttention

from asr_ft.models.whisper.padding_subsampling import MAX_SOURCE_POSITIONS
from asr_ft.runtime.device import disable_cudnn_attention
from asr_ft.runtime.patching import patch_forward

BIASED_ATTENTION = "whisper_biased"
# For a clip of up to this many positions, CPU training materializes the attention weights instead of calling SDPA.
MAX_MATERIALIZED_LENGTH = 768
# CPU inference splits a batch so that it materializes at most this many attention scores, or those of one row.
MAX_SCORE_ELEMENTS = 1 << 22


def register_biased_attention() -> None:
    """Make BIASED_ATTENTION a valid `attn_implementation` in transformers."""
    AttentionInterface.register(BIASED_ATTENTION, _compute_biased_attention)
    AttentionMaskInterface.register(BIASED_ATTENTION, sdpa_mask)


@contextmanager
def patch_training_attention(model: nn.Module) -> Iterator[None]:
    """Replace the attention modules' forward pass in `model` with one that does not copy the query, key and value.

    It is valid only for training, which has no KV cache and pads on the right.
    """
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, WhisperAttention):
                stack.enter_context(patch_forward(module, partial(_run_training_attention, module)))
        yield


def _compute_biased_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Compute SDPA. In non-causal modules, whose keys are encoder positions, add `key_bias` to the scores."""
    key_bias = kwargs.pop("key_bias", None)
    if key_bias is not None and not module.is_causal:
        mask = key_bias.to(query.dtype)
    if query.is_cpu and query.dtype != torch.float32 and not module.is_causal and not torch.is_grad_enabled():
        return _compute_chunked_attention(query, key, value, mask, kwargs["scaling"]), None
    # cuDNN builds a kernel for each new shape, which is amortized only with the constant shape of full padding.
    has_constant_shape = mask is None and query.shape[2] == MAX_SOURCE_POSITIONS
    with nullcontext() if has_constant_shape or not query.is_cuda else disable_cudnn_attention():
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


def _compute_chunked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Apply `_compute_matmul_attention` to chunks of the batch, and return [batch, positions, heads, head_dim]."""
    chunk_size = max(1, MAX_SCORE_ELEMENTS // (query.shape[1] * query.shape[2] * key.shape[2]))
    biases = itertools.repeat(None) if bias is None else bias.split(chunk_size)
    chunks = zip(query.split(chunk_size), key.split(chunk_size), value.split(chunk_size), biases, strict=False)
    return torch.cat([_compute_matmul_attention(*chunk, scale).transpose(1, 2) for chunk in chunks])


def _compute_matmul_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Compute attention with explicit scores. In bfloat16 it is twice as fast as SDPA if they fit the CPU cache."""
    if scale != 1:
        query = query * scale
    scores = query @ key.mT
    if bias is not None:
        scores.add_(bias)
    return scores.softmax(dim=-1) @ value


def _run_training_attention(
    module: Any,
    hidden_states: Tensor,
    key_value_states: Tensor | None = None,
    key_bias: Tensor | tuple[Tensor, ...] | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Run the attention `module`. If `key_bias` is a tuple, `hidden_states` is a packed row with one clip per bias."""
    source_states = hidden_states if key_value_states is None else key_value_states
    projections = module.q_proj(hidden_states), module.k_proj(source_states), module.v_proj(source_states)
    query, key, value = (tensor.unflatten(-1, (module.num_heads, -1)).transpose(1, 2) for tensor in projections)
    dropout = module.dropout if module.training else 0.0
    if isinstance(key_bias, tuple):
        lengths = [bias.shape[-1] for bias in key_bias]
        queries, keys, values = (tensor[0].transpose(0, 1).split(lengths) for tensor in (query, key, value))
        clips = zip(queries, keys, values, key_bias, strict=True)
        output = torch.cat([_attend_single_clip(*clip, dropout) for clip in clips])[None]
    else:
        output = _compute_biased_attention(
            module, query, key, value, None, key_bias=key_bias, dropout=dropout, scaling=module.scaling
        )[0]
    return module.out_proj(output.flatten(2)), None


def _attend_single_clip(query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor, dropout: float) -> Tensor:
    """Compute one clip's attention. `query`, `key`, `value` and the result are [positions, heads, head_dim]."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    if query.shape[2] > MAX_MATERIALIZED_LENGTH or dropout:
        output = F.scaled_dot_product_attention(query, key, value, key_bias.to(query.dtype), dropout)
    else:
        output = _compute_matmul_attention(query, key, value, key_bias.to(query.dtype), query.shape[-1] ** -0.5)
    return output[0].transpose(0, 1)
