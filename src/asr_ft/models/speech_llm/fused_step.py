"""The decode step of a speech LLM on a GPU: fused kernels, replayed as one CUDA graph for each bucket of shapes.

Each shape is compared with the eager step on first use. If a graph fails, the kernels run without it. If the kernels
fail, the eager step takes over.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asr_ft.kernels.stacked_linear import StackedLinear, make_weights_adjacent
from asr_ft.models.speech_llm.kv_cache import CacheSpan
from asr_ft.runtime.device import capture_cuda_graph
from asr_ft.runtime.fast_path import FastPathGuard
from asr_ft.runtime.patching import compute_fused_rms_norm

# The decoder architectures whose layers `FusedDecodeStep` reproduces.
FUSED_MODEL_TYPES = ("qwen2",)
FUSED_DEVICE_TYPES = ("cuda",)
# The new tokens of each sequence are padded to 1, or to 1 plus a multiple of this.
DRAFT_BUCKET_SIZE = 4
# The input table has a column for each sequence. Its rows are these three, each layer's address, and the token IDs.
HEADER_ROW_COUNT = 3


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    table: Tensor
    logits: Tensor


class _LayerProjections(NamedTuple):
    qkv: StackedLinear
    attention_output: StackedLinear
    gate_and_up: StackedLinear
    down: StackedLinear


def can_fuse(language_model: Any) -> bool:
    return language_model.device.type in FUSED_DEVICE_TYPES and language_model.config.model_type in FUSED_MODEL_TYPES


def stack_projection_weights(language_model: Any) -> None:
    """Make the weights of each layer's QKV projections adjacent, and those of its gate and up projections."""
    for layer in language_model.layers:
        for projections in _group_projections(layer):
            if len(projections) > 1:
                make_weights_adjacent(projections)


def round_up_sequence_count(sequence_count: int) -> int:
    return 1 << (sequence_count - 1).bit_length()


class FusedDecodeStep:
    """Runs `language_model` on a few new tokens of each sequence. `compute_logits` maps its output to logits."""

    def __init__(self, language_model: Any, compute_logits: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        self.language_model = language_model
        self.compute_logits = compute_logits
        self.device = language_model.device
        # Under autocast with float32 weights, the KV cache has another dtype than the kernels would read.
        is_supported = can_fuse(language_model) and language_model.get_input_embeddings().weight.dtype == dtype
        self.kernel_guard = FastPathGuard("the fused decode kernels", dtype, is_supported)
        self.graph_guard = FastPathGuard("the CUDA graphs of the decode step", dtype, self.device.type == "cuda")
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def __call__(self, spans: Sequence[CacheSpan], token_ids: Sequence[int], run_eager: Callable[[], Tensor]) -> Tensor:
        """Write `token_ids` to `spans`, and return the logits after each token, as `run_eager` does."""
        if not self.kernel_guard.is_enabled:
            return run_eager()
        table, row_indices = self._build_table(spans, token_ids)
        run_kernels = partial(self._run_kernels, table, row_indices)
        replay_graph = partial(self._replay_graph, table, row_indices)
        if not self.kernel_guard.verify(table.shape, run_kernels, run_eager):
            return run_eager()
        return replay_graph() if self.graph_guard.verify(table.shape, replay_graph, run_eager) else run_kernels()

    @cached_property
    def _projections(self) -> list[_LayerProjections]:
        layers = self.language_model.layers
        return [_LayerProjections(*map(StackedLinear, _group_projections(layer))) for layer in layers]

    def _build_table(self, spans: Sequence[CacheSpan], token_ids: Sequence[int]) -> tuple[Tensor, Tensor | slice]:
        """Return the padded input table on the host, and the rows of the padded logits that belong to `token_ids`."""
        draft_length = max(span.length for span in spans) - 1
        query_length = 1 + draft_length + -draft_length % DRAFT_BUCKET_SIZE
        first_token_row = HEADER_ROW_COUNT + len(self.language_model.layers)
        table = np.zeros((first_token_row + query_length, round_up_sequence_count(len(spans))), np.int64)
        row_indices: list[int] = []
        for index, (slot, start, length) in enumerate(spans):
            span_ids = token_ids[len(row_indices) : len(row_indices) + length]
            table[: first_token_row + length, index] = [slot.capacity, start, length, *slot.addresses, *span_ids]
            row_indices += range(index * query_length, index * query_length + length)
        is_contiguous = row_indices[-1] == len(row_indices) - 1
        rows = slice(len(row_indices)) if is_contiguous else torch.tensor(row_indices, device=self.device)
        return torch.from_numpy(table), rows

    def _run_kernels(self, table: Tensor, row_indices: Tensor | slice) -> Tensor:
        with torch.cuda.device_of(self.language_model.norm.weight):
            return self._run_decoder(table.to(self.device))[row_indices]

    def _replay_graph(self, table: Tensor, row_indices: Tensor | slice) -> Tensor:
        if table.shape not in self._graphs:
            # The capture runs on padding alone, so the first replay shows whether the graph reads its inputs.
            static_table = torch.zeros_like(table, device=self.device)
            memory_pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
            with torch.cuda.device_of(static_table):
                graph, logits = capture_cuda_graph(partial(self._run_decoder, static_table), memory_pool)
            self._graphs[table.shape] = _Graph(graph, static_table, logits)
        captured = self._graphs[table.shape]
        captured.table.copy_(table, non_blocking=True)
        captured.graph.replay()
        return captured.logits[row_indices]

    def _run_decoder(self, table: Tensor) -> Tensor:
        # Triton is optional. If it is missing, the guard reports the ImportError.
        kernels = importlib.import_module("asr_ft.kernels.decode_attention")
        language_model = self.language_model
        header, addresses, token_ids = table.tensor_split([HEADER_ROW_COUNT, HEADER_ROW_COUNT + len(self._projections)])
        capacities, start_positions, query_counts = header
        query_length, sequence_count = token_ids.shape
        with torch.autocast(self.device.type, enabled=False):
            hidden_states = language_model.get_input_embeddings()(token_ids.T.flatten())
            positions = start_positions[:, None] + torch.arange(query_length, device=self.device)
            cos, sin = (angles.contiguous() for angles in language_model.rotary_emb(hidden_states, positions))
            for index, (layer, projections) in enumerate(zip(language_model.layers, self._projections, strict=True)):
                qkv = projections.qkv(compute_fused_rms_norm(layer.input_layernorm, hidden_states))
                attention_output = kernels.compute_cached_attention(
                    qkv.view(sequence_count, query_length, -1, layer.self_attn.head_dim),
                    cos,
                    sin,
                    kernels.CacheTable(addresses[index], capacities, start_positions, query_counts),
                    language_model.config.num_key_value_heads,
                    layer.self_attn.scaling,
                )
                projections.attention_output.accumulate(hidden_states, attention_output)
                gate_and_up = projections.gate_and_up(
                    compute_fused_rms_norm(layer.post_attention_layernorm, hidden_states)
                )
                projections.down.accumulate(hidden_states, kernels.compute_swiglu(gate_and_up))
            return self.compute_logits(compute_fused_rms_norm(language_model.norm, hidden_states))


def _group_projections(layer: Any) -> list[list[nn.Module]]:
    """Return the linear layers of the decoder `layer`, grouped as in `_LayerProjections`."""
    attention = layer.self_attn
    qkv_projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv_projections, [attention.o_proj], [layer.mlp.gate_proj, layer.mlp.up_proj], [layer.mlp.down_proj]]
