"""Padding subsampling (`model.padding=thinned`): encode a short clip without most of its padding to 30 s.

All padding positions have the same input and differ only in their positional embedding. A few contiguous runs of them
are retained. A retained position that represents `w` positions gets the key bias `log w`, which is added to its
attention scores. The padding then receives about the same total attention as full padding would, and the model's
weights stay compatible with upstream Whisper. Runs approximate it several times better than isolated positions, as many
heads attend to a position's neighbors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asr_ft.models.whisper.features import pad_and_stack_mels

MAX_SOURCE_POSITIONS = 1500
FRAMES_PER_POSITION = 2
# Above this many retained positions, attention without a bias over all positions is faster.
MAX_SUBSAMPLED_POSITIONS = 1280
# Rows are padded to a multiple of this, which suits the attention kernels and limits the number of distinct shapes.
POSITION_MULTIPLE = 16
# The convolutions need this many padding frames to produce one output for pure padding and one for the right boundary.
CONVOLUTION_PADDING_FRAMES = 8


@dataclass(frozen=True)
class PaddingSubsampler:
    """Selects the padding positions to retain: a margin after the audio, evenly spaced runs, and the last positions."""

    margin_length: int
    run_count: int
    run_length: int
    tail_length: int = 8

    def count_positions(self, frame_count: int) -> int:
        """Return the number of retained encoder positions for a clip of `frame_count` mel frames."""
        padding_count = self.margin_length + self.run_count * self.run_length + self.tail_length
        position_count = frame_count // FRAMES_PER_POSITION + padding_count
        return position_count if position_count <= MAX_SUBSAMPLED_POSITIONS else MAX_SOURCE_POSITIONS

    def select_positions(self, frame_count: int, rng: np.random.Generator | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the retained positions, and the number of positions that each of them represents.

        Each run is centered in the interval that it represents. With `rng`, it has a random offset in that interval.
        """
        if self.count_positions(frame_count) == MAX_SOURCE_POSITIONS:
            return np.arange(MAX_SOURCE_POSITIONS), np.ones(MAX_SOURCE_POSITIONS)
        margin_end = frame_count // FRAMES_PER_POSITION + self.margin_length
        tail_start = MAX_SOURCE_POSITIONS - self.tail_length
        boundaries = np.linspace(margin_end, tail_start, self.run_count + 1).astype(int)
        min_starts = boundaries[:-1]
        max_starts = boundaries[1:] - self.run_length
        starts = rng.integers(min_starts, max_starts, endpoint=True) if rng else (min_starts + max_starts) // 2
        run_positions = (starts[:, None] + np.arange(self.run_length)).ravel()
        run_weights = np.repeat(np.diff(boundaries) / self.run_length, self.run_length)
        positions = np.concatenate([np.arange(margin_end), run_positions, np.arange(tail_start, MAX_SOURCE_POSITIONS)])
        weights = np.concatenate([np.ones(margin_end), run_weights, np.ones(self.tail_length)])
        return positions, weights


TRAINING_SUBSAMPLER = PaddingSubsampler(margin_length=8, run_count=4, run_length=14)
INFERENCE_SUBSAMPLER = PaddingSubsampler(margin_length=32, run_count=8, run_length=48)
FULL_PADDING = PaddingSubsampler(margin_length=MAX_SOURCE_POSITIONS, run_count=0, run_length=0)


class EncoderInputs(NamedTuple):
    mel: Tensor
    """The features, [batch, bins, frames]."""
    positions: Tensor
    """The indices of the retained encoder positions, [batch, positions]."""
    key_bias: Tensor | None
    """[batch, 1, 1, positions], and -inf where a row is shorter than the batch. It is None with full padding."""

    def move_to(self, device: torch.device) -> EncoderInputs:
        key_bias = None if self.key_bias is None else self.key_bias.to(device)
        return EncoderInputs(self.mel.to(device), self.positions.to(device), key_bias)


def build_encoder_inputs(
    mels: Sequence[Tensor], subsampler: PaddingSubsampler, rngs: Sequence[np.random.Generator] | None = None
) -> EncoderInputs:
    """Batch `mels` for `run_encoder`. A clip's retained positions do not depend on the other clips."""
    max_frame_count = max(mel.shape[1] for mel in mels)
    position_count = round_up_position_count(subsampler.count_positions(max_frame_count))
    positions = np.zeros((len(mels), position_count), np.int64)
    weights = np.zeros((len(mels), position_count), np.float32)
    for index, mel in enumerate(mels):
        clip_positions, clip_weights = subsampler.select_positions(mel.shape[1], rngs[index] if rngs else None)
        positions[index, : len(clip_positions)] = clip_positions
        weights[index, : len(clip_positions)] = clip_weights
    convolution_output_count = math.ceil((max_frame_count + CONVOLUTION_PADDING_FRAMES) / FRAMES_PER_POSITION)
    frame_count = FRAMES_PER_POSITION * round_up_position_count(convolution_output_count)
    key_bias = None if (weights == 1).all() else torch.from_numpy(weights).log()[:, None, None, :]
    return EncoderInputs(pad_and_stack_mels(mels, frame_count), torch.from_numpy(positions), key_bias)


def run_encoder(encoder: Any, mel: Tensor, positions: Tensor, key_bias: Tensor | None, packed: bool = False) -> Tensor:
    """Return the output of the upstream `encoder` at `positions`, with `key_bias` added to its attention scores.

    With `packed`, the clips are concatenated to skip the batch's padding. That needs `patch_training_attention`.
    """
    conv_states = F.gelu(encoder.conv1(mel.to(encoder.conv1.weight.dtype)))
    conv_states = F.gelu(encoder.conv2(conv_states)).transpose(1, 2)
    # The last output covers the right boundary, as the last position does. The output before it is pure padding.
    last_index = conv_states.shape[1] - 1
    source_indices = torch.where(positions == MAX_SOURCE_POSITIONS - 1, last_index, positions.clamp(max=last_index - 1))
    row_indices = torch.arange(len(mel), device=mel.device)[:, None]
    hidden_states = conv_states[row_indices, source_indices] + encoder.embed_positions(positions)
    if not packed or key_bias is None:
        return _run_encoder_layers(encoder, hidden_states, key_bias)

    lengths = list(map(round_up_position_count, key_bias.isfinite().flatten(1).sum(dim=1).tolist()))
    column_indices = torch.arange(hidden_states.shape[1], device=mel.device)
    packing_mask = column_indices < torch.tensor(lengths, device=mel.device)[:, None]
    clip_biases = tuple(bias[..., :length] for bias, length in zip(key_bias, lengths, strict=True))
    packed_states = _run_encoder_layers(encoder, hidden_states[packing_mask][None], clip_biases)[0]
    return packed_states.new_zeros(hidden_states.shape).index_put((packing_mask,), packed_states)


def _run_encoder_layers(encoder: Any, hidden_states: Tensor, key_bias: Tensor | tuple[Tensor, ...] | None) -> Tensor:
    for layer in encoder.layers:
        hidden_states = layer(hidden_states, None, key_bias=key_bias)
    return encoder.layer_norm(hidden_states)


def round_up_position_count(position_count: int) -> int:
    """Round `position_count` up to a multiple of POSITION_MULTIPLE, but not beyond MAX_SOURCE_POSITIONS."""
    return min(MAX_SOURCE_POSITIONS, math.ceil(position_count / POSITION_MULTIPLE) * POSITION_MULTIPLE)
