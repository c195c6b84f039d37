"""Whisper's decoder over a KV cache whose windows join and leave independently.

Cross-attention keys and values make up most of the cache, so all hypotheses of a window share its row. Their tokens are
interleaved in the self-attention cache, and a mask restricts each hypothesis to its prompt and its tokens. Forking a
beam therefore copies no keys or values.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_ft.models.whisper.kv_cache import KeysAndValues, PaddedCrossCache, RaggedCrossCache, RowBuffer, swap_items
from asr_ft.models.whisper.window_encoder import EncoderOutput
from asr_ft.runtime.device import get_compute_dtype

RAGGED_DEVICE_TYPES = ("cpu",)


class RowInput(NamedTuple):
    """The new tokens of one window. They are written to the last columns of `mask`."""

    token_ids: Sequence[int]
    positions: Sequence[int]
    mask: np.ndarray
    """The cache columns that each token attends to, [tokens, columns]."""


class CachedDecoder:
    """Runs the modules of the upstream `decoder`. Each window is identified by a key of the caller's choice."""

    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder
        self.device = decoder.device
        self.dtype = get_compute_dtype(decoder.layer_norm.weight)
        self.head_count = decoder.config.decoder_attention_heads
        self.keys: list[Hashable] = []
        """The key of each row."""
        self.self_cache = self._create_buffer()
        is_ragged = self.device.type in RAGGED_DEVICE_TYPES
        self.cross_cache = RaggedCrossCache() if is_ragged else PaddedCrossCache(self._create_buffer())

    def add_windows(self, keys: Sequence[Hashable], encoder_output: EncoderOutput) -> None:
        """Cache the cross-attention keys and values of `encoder_output`, which has one row for each of `keys`."""
        states, key_bias = encoder_output
        if key_bias is None:
            key_bias = states.new_zeros(len(states), 1, 1, states.shape[1])
        self.self_cache.reserve(len(self.keys) + len(keys), 1)
        layer_states = [self._project_keys_and_values(layer.encoder_attn, states) for layer in self.decoder.layers]
        self.cross_cache.append_rows(layer_states, key_bias)
        self.keys += keys

    def remove_window(self, key: Hashable) -> None:
        if key not in self.keys:
            return
        row = self.keys.index(key)
        self.self_cache.remove_row(row, len(self.keys) - 1)
        self.cross_cache.remove_row(row)
        swap_items(self.keys, row, -1)
        self.keys.pop()

    def __call__(self, inputs: Mapping[Any, RowInput]) -> Tensor:
        """Cache the tokens of `inputs`, and return their hidden states in the same order, [tokens, hidden_size]."""
        rows = self._make_rows_adjacent(list(inputs))
        row_keys = self.keys[rows]
        indices, mask = _pad_inputs([inputs[key] for key in row_keys])
        self.self_cache.reserve(len(self.keys), mask.shape[-1])
        token_ids, positions, columns = torch.from_numpy(indices).to(self.device)
        attention_bias = torch.from_numpy(mask).to(self.device, self.dtype).log()
        row_indices = torch.arange(rows.start, rows.stop, device=self.device)[:, None]

        decoder = self.decoder
        hidden_states = decoder.embed_tokens(token_ids) + decoder.embed_positions(token_ids, position_ids=positions)
        for layer_index, (layer, layer_cache) in enumerate(zip(decoder.layers, self.self_cache.layers, strict=True)):
            states = layer.self_attn_layer_norm(hidden_states)
            new_states = torch.stack(self._project_keys_and_values(layer.self_attn, states), dim=2)
            layer_cache[row_indices, :, :, columns] = new_states.to(self.dtype)
            keys, values = layer_cache[rows, :, :, : mask.shape[-1]].unbind(1)
            query = self._project_query(layer.self_attn, states)
            output = F.scaled_dot_product_attention(query, keys, values, attention_bias)
            hidden_states = hidden_states + layer.self_attn.out_proj(output.transpose(1, 2).flatten(2))

            query = self._project_query(layer.encoder_attn, layer.encoder_attn_layer_norm(hidden_states))
            output = self.cross_cache.compute_attention(layer_index, query, rows)
            hidden_states = hidden_states + layer.encoder_attn.out_proj(output.transpose(1, 2).flatten(2))

            states = layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden_states)))
            hidden_states = hidden_states + layer.fc2(states)

        query_length = token_ids.shape[1]
        output_indices = [
            row_keys.index(key) * query_length + index
            for key, row_input in inputs.items()
            for index in range(len(row_input.token_ids))
        ]
        return decoder.layer_norm(hidden_states.flatten(0, 1)[output_indices])

    def _create_buffer(self) -> RowBuffer:
        head_dim = self.decoder.config.d_model // self.head_count
        return RowBuffer(len(self.decoder.layers), self.head_count, head_dim, self.device, self.dtype)

    def _make_rows_adjacent(self, keys: Sequence[Hashable]) -> slice:
        """Return the rows of `keys`. If other rows lie between them, they are moved to the front first."""
        rows = sorted(map(self.keys.index, keys))
        if rows[-1] - rows[0] < len(rows):
            return slice(rows[0], rows[-1] + 1)
        target_rows = [row for row in range(len(rows)) if row not in rows]
        for target_row, row in zip(target_rows, reversed(rows), strict=False):
            self.self_cache.swap_rows(target_row, row)
            self.cross_cache.swap_rows(target_row, row)
            swap_items(self.keys, target_row, row)
        return slice(0, len(rows))

    def _project_query(self, attention: Any, states: Tensor) -> Tensor:
        return attention.q_proj(states).unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def _project_keys_and_values(self, attention: Any, states: Tensor) -> KeysAndValues:
        head_shape = (self.head_count, -1)
        return attention.k_proj(states).unflatten(-1, head_shape), attention.v_proj(states).unflatten(-1, head_shape)


def _pad_inputs(inputs: Sequence[RowInput]) -> tuple[np.ndarray, np.ndarray]:
    """Return the token IDs, positions and cache columns, [3, rows, tokens], and the mask, [rows, 1, tokens, columns].

    A padding token attends to the first column, and is written to a column that the row's next token overwrites.
    """
    query_length = max(len(row_input.token_ids) for row_input in inputs)
    first_columns = [row_input.mask.shape[1] - len(row_input.token_ids) for row_input in inputs]
    indices = np.zeros((3, len(inputs), query_length), np.int64)
    indices[2] = np.add.outer(first_columns, np.arange(query_length))
    mask = np.zeros((len(inputs), 1, query_length, max(first_columns) + query_length), bool)
    for row, (token_ids, positions, row_mask) in enumerate(inputs):
        token_count, column_count = row_mask.shape
        indices[:2, row, :token_count] = token_ids, positions
        mask[row, 0, :token_count, :column_count] = row_mask
        mask[row, 0, token_count:, 0] = True
    return indices, mask
