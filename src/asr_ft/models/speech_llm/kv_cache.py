"""The KV cache of a speech LLM, and the eager attention that writes and reads it.

Each sequence has a slot with its own capacity, so a short clip beside an hour of audio takes only the memory it needs.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from asr_ft.runtime.compat import use_attention_implementation

# A slot grows to this multiple of the required positions, plus the margin, so that it is rarely copied.
GROWTH_FACTOR = 1.25
GROWTH_MARGIN_TOKENS = 256
# A free slot is reused only if its capacity is at most this multiple of a new slot's. Otherwise short sequences would
# occupy the largest slots, and each long sequence would add another one to the pool.
MAX_REUSE_FACTOR = 4
# Up to this many queries are folded into the query heads of their group, which then read each key once.
MAX_FOLDED_QUERIES = 32


class CacheSlot:
    """The keys and values of one sequence. Each of `layers` has the shape [2, kv_heads, capacity, head_dim]."""

    def __init__(self, layers: list[Tensor]) -> None:
        self.layers = layers
        self.capacity = 0
        self.addresses: list[int] = []

    def reserve(self, position_count: int) -> None:
        """Make the capacity at least `position_count`. Layers are reallocated one by one, to limit the peak memory."""
        if position_count <= self.capacity:
            return
        capacity = _compute_capacity(position_count)
        for index, layer in enumerate(self.layers):
            self.layers[index] = layer.new_empty(*layer.shape[:2], capacity, layer.shape[3])
            self.layers[index][:, :, : self.capacity] = layer[:, :, : self.capacity]
        self.capacity = capacity
        self.addresses = [layer.data_ptr() for layer in self.layers]

    def copy_from(self, source: CacheSlot, position_count: int) -> None:
        for layer, source_layer in zip(self.layers, source.layers, strict=True):
            layer[:, :, :position_count] = source_layer[:, :, :position_count]


class CacheSpan(NamedTuple):
    """The positions of `slot` that a forward pass writes."""

    slot: CacheSlot
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class KVCache:
    """A pool of slots for the decoder with `config`. A freed slot keeps its memory for a later sequence."""

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._empty_layer = torch.empty(2, config.num_key_value_heads, 0, head_dim, device=device, dtype=dtype)
        self._layer_count = config.num_hidden_layers
        self.free_slots: list[CacheSlot] = []

    def allocate_slot(self, position_count: int) -> CacheSlot:
        """Return the smallest free slot for `position_count` positions, or else replace the largest one."""
        self.free_slots.sort(key=lambda slot: slot.capacity)
        max_capacity = MAX_REUSE_FACTOR * _compute_capacity(position_count)
        if slot := next((slot for slot in self.free_slots if position_count <= slot.capacity <= max_capacity), None):
            self.free_slots.remove(slot)
            return slot
        del self.free_slots[-1:]
        slot = CacheSlot([self._empty_layer] * self._layer_count)
        slot.reserve(position_count)
        return slot


def _compute_capacity(position_count: int) -> int:
    return round(position_count * GROWTH_FACTOR) + GROWTH_MARGIN_TOKENS


def compute_packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *, spans: Sequence[CacheSpan], attn_implementation: str
) -> Tensor:
    """Write `key` and `value` to `spans`, and attend causally within each of their sequences.

    The states are [1, heads, positions, head_dim], and the result is [1, positions, heads, head_dim]. `module` is the
    attention layer. `attn_implementation` names a transformers attention function, or is "auto" for grouped SDPA.
    """
    lengths = [span.length for span in spans]
    new_states = torch.cat([key.to(value.dtype), value]).split(lengths, dim=2)
    outputs = []
    for span, span_query, span_states in zip(spans, query[0].split(lengths, dim=1), new_states, strict=True):
        states = span.slot.layers[module.layer_idx][:, :, : span.end]
        states[:, :, span.start :] = span_states
        inputs = (span_query.to(states.dtype), states[0], states[1])
        if attn_implementation == "auto":
            outputs.append(_compute_grouped_attention(*inputs, module.scaling))
        else:
            outputs.append(_compute_upstream_attention(attn_implementation, module, *inputs))
    return torch.cat(outputs)[None]


def _compute_grouped_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attend causally from the last positions of `keys`, without repeating them for each query head."""
    head_count, query_length, head_dim = query.shape
    kv_head_count, context_length, _ = keys.shape
    group_size = head_count // kv_head_count
    if query_length <= MAX_FOLDED_QUERIES:
        mask = None
        if query_length > 1:
            mask = _build_causal_mask(query, context_length).repeat(group_size, 1)
        folded_query = query.reshape(1, kv_head_count, -1, head_dim)
        output = F.scaled_dot_product_attention(folded_query, keys[None], values[None], mask, scale=scale)
    else:
        # The KV heads form the batch axis.
        keys, values = (states[:, None].expand(-1, group_size, -1, -1) for states in (keys, values))
        causal_bias = causal_lower_right(query_length, context_length)
        grouped_query = query.unflatten(0, (kv_head_count, group_size))
        output = F.scaled_dot_product_attention(grouped_query, keys, values, causal_bias, scale=scale)
    return output.reshape(head_count, query_length, head_dim).transpose(0, 1)


def _compute_upstream_attention(name: str, module: Any, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend causally from the last positions of `keys` with the transformers attention function `name`."""
    # FlashAttention takes no additive mask, and aligns its causal mask to the last position itself.
    mask = None if "flash" in name else _build_causal_mask(query, keys.shape[1])[None, None]
    # Each architecture defines its eager attention in the module of its attention class.
    eager_attention_forward = getattr(inspect.getmodule(module), "eager_attention_forward", None)
    attention_forward = AttentionInterface().get_interface(name, eager_attention_forward)
    # FlashAttention selects its kernel by the name in the config.
    with use_attention_implementation(module.config, name):
        output, _ = attention_forward(module, query[None], keys[None], values[None], mask, scaling=module.scaling)
    return output[0]


def _build_causal_mask(query: Tensor, context_length: int) -> Tensor:
    query_length = query.shape[1]
    return query.new_full((query_length, context_length), -torch.inf).triu(context_length - query_length + 1)
