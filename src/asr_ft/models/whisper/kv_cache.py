"""The KV caches of Whisper's decoder, with one row per window. A forward pass reads the leading rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_ft.models.whisper.padding_subsampling import round_up_position_count

ROW_MULTIPLE = 4
# A cache that is too narrow grows to this multiple of the required columns, so that it is rarely copied.
GROWTH_FACTOR = 1.5

type KeysAndValues = tuple[Tensor, Tensor]
"""Both are [rows, positions, heads, head_dim]."""


class RowBuffer:
    """A tensor of shape [rows, 2, heads, columns, head_dim] for each layer. Unused entries are zero."""

    def __init__(self, layer_count: int, head_count: int, head_dim: int, device: torch.device, dtype: torch.dtype):
        self.layers = [torch.zeros(0, 2, head_count, 0, head_dim, device=device, dtype=dtype)] * layer_count

    def reserve(self, row_count: int, column_count: int, growth_factor: float = GROWTH_FACTOR) -> None:
        row_capacity, _, _, column_capacity, _ = self.layers[-1].shape
        if row_count <= row_capacity and column_count <= column_capacity:
            return
        row_capacity = max(row_capacity, row_count + -row_count % ROW_MULTIPLE)
        if column_count > column_capacity:
            column_capacity = round(column_count * growth_factor)
        for index, layer in enumerate(self.layers):
            padding = (0, 0, 0, column_capacity - layer.shape[3], 0, 0, 0, 0, 0, row_capacity - len(layer))
            self.layers[index] = F.pad(layer, padding)

    def swap_rows(self, first_row: int, second_row: int) -> None:
        for layer in self.layers:
            layer[[first_row, second_row]] = layer[[second_row, first_row]]

    def remove_row(self, row: int, last_row: int) -> None:
        """Replace `row` with `last_row`. That is cleared, because no mask hides a stale infinity from attention."""
        for layer in self.layers:
            layer[row] = layer[last_row]
            layer[last_row] = 0


class PaddedCrossCache:
    """Cross-attention keys and values that are padded to one width, so that a GPU attends with one kernel."""

    def __init__(self, buffer: RowBuffer) -> None:
        self.buffer = buffer
        self.key_biases: list[Tensor] = []
        self._padded_bias: Tensor | None = None

    def append_rows(self, layer_states: Sequence[KeysAndValues], key_bias: Tensor) -> None:
        """Add rows with `layer_states` and `key_bias`, which is [rows, 1, 1, positions]."""
        rows = slice(len(self.key_biases), len(self.key_biases) + len(key_bias))
        width = key_bias.shape[-1]
        self.buffer.reserve(rows.stop, width, growth_factor=1)
        for layer, states in zip(self.buffer.layers, layer_states, strict=True):
            layer[rows, :, :, :width] = torch.stack(states, dim=1).transpose(2, 3)
        self.key_biases += key_bias.flatten(1)

    def swap_rows(self, first_row: int, second_row: int) -> None:
        self.buffer.swap_rows(first_row, second_row)
        swap_items(self.key_biases, first_row, second_row)

    def remove_row(self, row: int) -> None:
        self.buffer.remove_row(row, len(self.key_biases) - 1)
        swap_items(self.key_biases, row, -1)
        self.key_biases.pop()

    def compute_attention(self, layer_index: int, query: Tensor, rows: slice) -> Tensor:
        """Attend from `query`, [rows, heads, queries, head_dim]. A forward pass must start with layer 0."""
        if layer_index == 0 or self._padded_bias is None:
            biases = torch.nn.utils.rnn.pad_sequence(self.key_biases[rows], batch_first=True, padding_value=-torch.inf)
            self._padded_bias = biases[:, None, None].to(query.dtype)
        keys, values = self.buffer.layers[layer_index][rows, :, :, : self._padded_bias.shape[-1]].unbind(1)
        return F.scaled_dot_product_attention(query, keys, values, self._padded_bias)


class _RaggedRow(NamedTuple):
    transposed_keys: list[Tensor]
    """[heads, head_dim, positions] for each layer."""
    values: list[Tensor]
    """[heads, positions, head_dim] for each layer."""
    key_bias: Tensor


class RaggedCrossCache:
    """The interface of PaddedCrossCache, with separate tensors for each row. A CPU then reads and copies no padding."""

    def __init__(self) -> None:
        self.rows: list[_RaggedRow] = []

    def append_rows(self, layer_states: Sequence[KeysAndValues], key_bias: Tensor) -> None:
        dtype = layer_states[0][0].dtype
        for index, row_bias in enumerate(key_bias.to(dtype)):
            width = round_up_position_count(int(row_bias.isfinite().sum()))
            row = _RaggedRow([], [], row_bias[..., :width])
            for keys, values in layer_states:
                row.transposed_keys.append(_make_positions_innermost(keys[index, :width]))
                # In float32, a product with one query is nearly twice as fast if the positions are innermost.
                if dtype == torch.float32:
                    row.values.append(_make_positions_innermost(values[index, :width]).mT)
                else:
                    row.values.append(values[index, :width].transpose(0, 1).contiguous())
            self.rows.append(row)

    def swap_rows(self, first_row: int, second_row: int) -> None:
        swap_items(self.rows, first_row, second_row)

    def remove_row(self, row: int) -> None:
        swap_items(self.rows, row, -1)
        self.rows.pop()

    def compute_attention(self, layer_index: int, query: Tensor, rows: slice) -> Tensor:
        scale = query.shape[-1] ** -0.5
        outputs = []
        for row_query, row in zip(query, self.rows[rows], strict=True):
            scores = torch.baddbmm(row.key_bias, row_query, row.transposed_keys[layer_index], alpha=scale)
            outputs.append(torch.bmm(scores.softmax(dim=-1), row.values[layer_index]))
        return torch.stack(outputs)


def _make_positions_innermost(states: Tensor) -> Tensor:
    """Copy `states` from [positions, heads, head_dim] to [heads, head_dim, positions]."""
    return states.permute(1, 2, 0).contiguous()


def swap_items[Item](items: list[Item], first_index: int, second_index: int) -> None:
    items[first_index], items[second_index] = items[second_index], items[first_index]
