"""Custom attention functions for a transformers decoder, and causal attention over packed sequences."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from asr_ft.errors import UserError
from asr_ft.runtime.compat import use_attention_implementation
from asr_ft.runtime.device import disable_cudnn_attention

PACKED_ATTENTION = "asr_ft_packed"
AMPERE_MAJOR_VERSION = 8
HOPPER_MAJOR_VERSION = 9
# On Hopper and later GPUs, cuDNN's attention is nearly twice as fast as other backends, but compiles a kernel per
# shape. Padding long sequences to CUDNN_LENGTH_MULTIPLE limits the number of distinct shapes.
CUDNN_MIN_SEQUENCE_LENGTH = 2048
CUDNN_LENGTH_MULTIPLE = 512
_UNSUPPORTED_ATTENTION_OPTIONS = ("sliding_window", "softcap")


def use_attention_function(config: Any, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Return a context in which the attention layers of `config` call `function`, which is registered as `name`.

    No mask function is registered for `name`, so transformers builds no mask for any architecture. A mask for one hour
    of audio would take 2 GB. `function` must therefore apply causal masking itself.
    """
    AttentionInterface.register(name, function)
    return use_attention_implementation(config, name)


def require_full_attention(attention_options: Mapping[str, Any]) -> None:
    """Raise UserError if a layer passes `attention_options` that the custom attention functions do not implement."""
    for name in _UNSUPPORTED_ATTENTION_OPTIONS:
        if (value := attention_options.get(name)) is not None:
            raise UserError(f"The model's attention has {name}={value}. Use a model with full causal attention.")


def build_varlen_kwargs(sequence_lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    """Return the sequence boundaries of a packed row, for both `packed_attention_forward` and FlashAttention 2."""
    cu_seqlens = torch.tensor([0, *sequence_lengths]).cumsum(0).to(device, torch.int32, non_blocking=True)
    max_length = max(sequence_lengths)
    return {
        "packed_lengths": list(sequence_lengths),
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": max_length,
        "max_length_k": max_length,
    }


def packed_attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_lengths: list[int], **options: Any
) -> tuple[Tensor, None]:
    """Compute causal attention within each sequence of a packed row, in the signature of `AttentionInterface`."""
    require_full_attention(options)
    queries, keys, values = (states.transpose(1, 2).split(packed_lengths, dim=1) for states in (query, key, value))
    outputs = [
        _compute_causal_attention(*sequence_states, scale=module.scaling)
        for sequence_states in zip(queries, keys, values, strict=True)
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
    return output, None


def _compute_causal_attention(query: Tensor, key: Tensor, value: Tensor, *, scale: float) -> Tensor:
    """Attend within one sequence. The arguments and the result have the shape [1, positions, heads, head_dim]."""
    length = query.shape[1]
    backend_context: AbstractContextManager[None] = disable_cudnn_attention()
    if query.is_cuda:
        major_version, _ = torch.cuda.get_device_capability(query.device)
        if major_version < AMPERE_MAJOR_VERSION or query.dtype == torch.float32:
            # The only kernel with linear memory in this case does not support grouped-query attention.
            group_size = query.shape[2] // key.shape[2]
            key, value = (states.repeat_interleave(group_size, dim=2) for states in (key, value))
        elif major_version >= HOPPER_MAJOR_VERSION and length >= CUDNN_MIN_SEQUENCE_LENGTH:
            # Under a causal mask, right padding does not affect the unpadded positions.
            padding = (0, 0, 0, 0, 0, -length % CUDNN_LENGTH_MULTIPLE)
            query, key, value = (F.pad(states, padding) for states in (query, key, value))
            backend_context = nullcontext()
    with backend_context:
        query, key, value = (states.transpose(1, 2) for states in (query, key, value))
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)[:, :length]
