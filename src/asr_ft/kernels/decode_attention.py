"""Triton kernels for a decode step: RoPE with the KV cache write, split-KV attention, and SwiGLU.

Each sequence has its own KV cache tensor for each layer, of shape [2, kv_heads, capacity, head_dim]. The kernels read
its address and its length from device memory, so one CUDA graph serves any sequences of any lengths.
"""

# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# A long sequence is divided among this many programs for each KV head, so that one sequence saturates the GPU.
SPLIT_COUNT = 32
KEY_BLOCK_SIZE = 64
SMALL_ROW_BLOCK_SIZE = 16
LARGE_ROW_BLOCK_SIZE = 64
SWIGLU_BLOCK_SIZE = 1024


class CacheTable(NamedTuple):
    """Contiguous int64 tensors with one entry for each sequence."""

    addresses: Tensor
    capacities: Tensor
    start_positions: Tensor
    """The number of positions that are cached before this step."""
    query_counts: Tensor
    """The number of new tokens. Further tokens are padding, and a count of 0 marks a sequence that is padding."""


def compute_cached_attention(
    qkv: Tensor, cos: Tensor, sin: Tensor, table: CacheTable, kv_head_count: int, scale: float
) -> Tensor:
    """Apply rotate-half RoPE to `qkv`, append its keys and values to the caches, and attend causally.

    `qkv` is [sequences, queries, heads + 2 * kv_heads, head_dim], and is modified. `cos` and `sin` are
    [sequences, queries, head_dim]. All three are contiguous. The result is [sequences * queries, heads * head_dim].
    """
    sequence_count, query_length, total_head_count, head_dim = qkv.shape
    token_count = sequence_count * query_length
    head_count = total_head_count - 2 * kv_head_count
    shape = {"HEADS": head_count, "KV_HEADS": kv_head_count, "HEAD_DIM": head_dim}
    splits = {"SPLITS": SPLIT_COUNT, "KEY_BLOCK": KEY_BLOCK_SIZE}
    _rotate_and_cache[token_count, total_head_count](qkv, cos, sin, *table, query_length, **shape, num_warps=1)

    row_count = query_length * head_count // kv_head_count
    row_block_size = SMALL_ROW_BLOCK_SIZE if row_count <= SMALL_ROW_BLOCK_SIZE else LARGE_ROW_BLOCK_SIZE
    split_outputs = qkv.new_empty(token_count, head_count, SPLIT_COUNT, head_dim, dtype=torch.float32)
    split_log_sums = qkv.new_empty(token_count, head_count, SPLIT_COUNT, dtype=torch.float32)
    _attend_to_split[triton.cdiv(row_count, row_block_size), sequence_count * kv_head_count, SPLIT_COUNT](
        qkv,
        split_outputs,
        split_log_sums,
        *table,
        query_length,
        scale,
        **shape,
        **splits,
        ROW_BLOCK=row_block_size,
        # Deeper pipelines of float32 blocks exceed the shared memory of most GPUs.
        num_stages=1 if qkv.dtype == torch.float32 else 3,
    )

    output = qkv.new_empty(token_count, head_count * head_dim)
    _merge_splits[token_count, head_count](
        split_outputs,
        split_log_sums,
        output,
        table.start_positions,
        table.query_counts,
        query_length,
        HEADS=head_count,
        HEAD_DIM=head_dim,
        **splits,
    )
    return output


def compute_swiglu(gate_and_up: Tensor) -> Tensor:
    """Return silu(gate) * up, for the contiguous `gate_and_up` of shape [tokens, 2 * intermediate_size]."""
    token_count = len(gate_and_up)
    intermediate_size = gate_and_up.shape[1] // 2
    output = gate_and_up.new_empty(token_count, intermediate_size)
    grid = (token_count, triton.cdiv(intermediate_size, SWIGLU_BLOCK_SIZE))
    _multiply_silu[grid](gate_and_up, output, SIZE=intermediate_size, BLOCK=SWIGLU_BLOCK_SIZE)
    return output


@triton.jit
def _multiply_silu(gate_and_up, output, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_valid = columns < SIZE
    gate = tl.load(gate_and_up + 2 * token * SIZE + columns, is_valid).to(tl.float32)
    up = tl.load(gate_and_up + (2 * token + 1) * SIZE + columns, is_valid).to(tl.float32)
    tl.store(output + token * SIZE + columns, gate * tl.sigmoid(gate) * up, is_valid)


@triton.jit
def _load_cache_pointer(addresses, sequence, qkv):
    pointer = tl.load(addresses + sequence).to(tl.pointer_type(qkv.dtype.element_ty))
    # Without the alignment, loads through the pointer are not vectorized.
    return tl.multiple_of(pointer, 16)


@triton.jit
def _compute_split_length(context_length, SPLITS: tl.constexpr, KEY_BLOCK: tl.constexpr):
    return tl.maximum(tl.cdiv(context_length, SPLITS * KEY_BLOCK), 1) * KEY_BLOCK


# The tables are rows of one tensor, so their alignment varies. Specializing on it would compile more variants.
_UNSPECIALIZED = ["addresses", "capacities", "start_positions", "query_counts", "query_length"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _rotate_and_cache(
    qkv,
    cos,
    sin,
    addresses,
    capacities,
    start_positions,
    query_counts,
    query_length,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """Process one head of one token. A query is rotated in place, and a key or a value is written to the cache."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    sequence = token // query_length
    query_index = token % query_length
    if query_index < tl.load(query_counts + sequence):
        dims = tl.arange(0, HEAD_DIM // 2)
        source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
        is_rotated = head < HEADS + KV_HEADS
        cos_values = tl.where(is_rotated, tl.load(cos + token * HEAD_DIM + dims).to(tl.float32), 1.0)
        sin_values = tl.where(is_rotated, tl.load(sin + token * HEAD_DIM + dims).to(tl.float32), 0.0)
        first_half = tl.load(source + dims).to(tl.float32)
        second_half = tl.load(source + HEAD_DIM // 2 + dims).to(tl.float32)
        target = source
        if head >= HEADS:
            position = tl.load(start_positions + sequence) + query_index
            row = (head - HEADS) * tl.load(capacities + sequence) + position
            target = _load_cache_pointer(addresses, sequence, qkv) + row * HEAD_DIM
        tl.store(target + dims, first_half * cos_values - second_half * sin_values)
        tl.store(target + HEAD_DIM // 2 + dims, second_half * cos_values + first_half * sin_values)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _attend_to_split(
    qkv,
    split_outputs,
    split_log_sums,
    addresses,
    capacities,
    start_positions,
    query_counts,
    query_length,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
):
    """Attend to one range of one KV head. A row is one query head of one token, so all of them share each key load."""
    sequence = tl.program_id(1) // KV_HEADS
    kv_head = tl.program_id(1) % KV_HEADS
    split = tl.program_id(2)
    start_position = tl.load(start_positions + sequence).to(tl.int32)
    query_count = tl.load(query_counts + sequence).to(tl.int32)
    split_length = _compute_split_length(start_position + query_count, SPLITS, KEY_BLOCK)
    split_start = split * split_length
    split_end = tl.minimum(split_start + split_length, start_position + query_count)
    if split_start < split_end:
        rows = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
        query_indices = rows // (HEADS // KV_HEADS)
        heads = kv_head * (HEADS // KV_HEADS) + rows % (HEADS // KV_HEADS)
        tokens = sequence * query_length + query_indices
        is_query = query_indices < query_count
        dims = tl.arange(0, HEAD_DIM)[None, :]
        query_offsets = (tokens * (HEADS + 2 * KV_HEADS) + heads)[:, None] * HEAD_DIM + dims
        queries = tl.load(qkv + query_offsets, is_query[:, None], 0.0)
        head_size = tl.load(capacities + sequence) * HEAD_DIM
        keys = _load_cache_pointer(addresses, sequence, qkv) + kv_head * head_size
        values = keys + KV_HEADS * head_size
        # The initial maximum is finite, because the causal mask can hide a whole block from a row.
        max_scores = tl.full([ROW_BLOCK], -1e30, tl.float32)
        weight_sums = tl.zeros([ROW_BLOCK], tl.float32)
        outputs = tl.zeros([ROW_BLOCK, HEAD_DIM], tl.float32)
        for block_start in range(split_start, split_end, KEY_BLOCK):
            positions = block_start + tl.arange(0, KEY_BLOCK)
            offsets = positions[:, None] * HEAD_DIM + dims
            is_cached = positions[:, None] < split_end
            key_block = tl.load(keys + offsets, is_cached, 0.0)
            scores = tl.dot(queries, tl.trans(key_block), input_precision="ieee") * scale
            scores = tl.where(positions[None, :] <= start_position + query_indices[:, None], scores, -float("inf"))
            new_max_scores = tl.maximum(max_scores, tl.max(scores, axis=1))
            weights = tl.exp(scores - new_max_scores[:, None])
            decay = tl.exp(max_scores - new_max_scores)
            value_block = tl.load(values + offsets, is_cached, 0.0)
            outputs = tl.dot(weights.to(value_block.dtype), value_block, outputs * decay[:, None], "ieee")
            weight_sums = weight_sums * decay + tl.sum(weights, axis=1)
            max_scores = new_max_scores
        weight_sums = tl.maximum(weight_sums, 1e-30)
        indices = (tokens * HEADS + heads) * SPLITS + split
        tl.store(split_outputs + indices[:, None] * HEAD_DIM + dims, outputs / weight_sums[:, None], is_query[:, None])
        tl.store(split_log_sums + indices, max_scores + tl.log(weight_sums), is_query)


@triton.jit(do_not_specialize=_UNSPECIALIZED[2:])
def _merge_splits(
    split_outputs,
    split_log_sums,
    output,
    start_positions,
    query_counts,
    query_length,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Average the outputs of the splits for one head of one token, weighted by their softmax denominators."""
    token = tl.program_id(0)
    row = token * HEADS + tl.program_id(1)
    sequence = token // query_length
    query_count = tl.load(query_counts + sequence)
    context_length = tl.where(token % query_length < query_count, tl.load(start_positions + sequence) + query_count, 0)
    splits = tl.arange(0, SPLITS)
    split_starts = splits * _compute_split_length(context_length, SPLITS, KEY_BLOCK)
    is_written = split_starts < context_length
    dims = tl.arange(0, HEAD_DIM)
    log_sums = tl.load(split_log_sums + row * SPLITS + splits, is_written, -1e30)
    weights = tl.exp(log_sums - tl.max(log_sums, axis=0))
    outputs = tl.load(split_outputs + (row * SPLITS + splits)[:, None] * HEAD_DIM + dims, is_written[:, None], 0.0)
    tl.store(output + row * HEAD_DIM + dims, tl.sum(outputs * weights[:, None], axis=0) / tl.sum(weights, axis=0))
