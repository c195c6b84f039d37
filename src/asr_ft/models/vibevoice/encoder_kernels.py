"""A fused implementation of the audio encoders' ConvNeXt blocks.

The upstream blocks transpose around each norm and upcast to float32, so they spend most of their time in strided
copies. Here time is always the innermost axis, and the per-channel scales are folded into the adjacent weights.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_ft.runtime.patching import patch_forward


class FusedEncoderBlocks:
    """The fused blocks of `encoder`, without gradients. They are stateful: pass the chunks of one batch, in order."""

    def __init__(self, encoder: nn.Module) -> None:
        self.blocks = [_FusedConvBlock(module) for module in encoder.modules() if hasattr(module, "mixer")]

    @contextmanager
    def patch_encoder(self) -> Iterator[None]:
        with ExitStack() as stack:
            for fused_block in self.blocks:
                stack.enter_context(patch_forward(fused_block.block, fused_block))
            yield


class _FusedConvBlock:
    """The fused forward pass of `block`. Private methods take states of shape [channels, batch, time]."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.conv_state: Tensor | None = None
        """The last normalized inputs of the previous chunk, which are the left padding of the causal convolution."""

    def __call__(self, hidden_states: Tensor, padding_cache: object = None) -> Tensor:
        """Transform `hidden_states`, of shape [batch, channels, time]. `conv_state` replaces `padding_cache`."""
        hidden_states = hidden_states.transpose(0, 1).contiguous()
        hidden_states = self._apply_convolution(hidden_states)
        return self._apply_feed_forward(hidden_states).transpose(0, 1)

    def _apply_convolution(self, hidden_states: Tensor) -> Tensor:
        block = self.block
        conv = block.mixer.conv
        left_padding = block.mixer.left_pad
        if self.conv_state is None:
            self.conv_state = hidden_states.new_zeros(*hidden_states.shape[:2], left_padding)
        conv_input = torch.cat([self.conv_state, _normalize_rms(hidden_states, block.norm.variance_epsilon)], dim=2)
        self.conv_state = conv_input[..., -left_padding:].clone()
        conv_weight = conv.weight * (block.norm.weight * block.gamma)[:, None, None]
        conv_output = F.conv2d(conv_input[None], conv_weight[:, None], conv.bias * block.gamma, groups=conv.groups)
        return conv_output[0].add_(hidden_states)

    def _apply_feed_forward(self, hidden_states: Tensor) -> Tensor:
        block = self.block
        ffn = block.ffn
        flat_states = hidden_states.flatten(1)
        normalized_states = _normalize_rms(flat_states, block.ffn_norm.variance_epsilon)
        input_weight = ffn.linear1.weight * block.ffn_norm.weight
        intermediate_states = ffn.activation(F.linear(normalized_states.T, input_weight, ffn.linear1.bias))
        flat_states += (ffn.linear2.bias * block.ffn_gamma)[:, None]
        flat_states.addmm_(ffn.linear2.weight * block.ffn_gamma[:, None], intermediate_states.T)
        return flat_states.view_as(hidden_states)


def _normalize_rms(hidden_states: Tensor, epsilon: float) -> Tensor:
    """Divide `hidden_states` by their root mean square over the first axis, which is accumulated in float32."""
    norms = torch.linalg.vector_norm(hidden_states, dim=0, keepdim=True, dtype=torch.float32)
    inverse_rms = norms.square_().div_(len(hidden_states)).add_(epsilon).rsqrt_()
    return hidden_states * inverse_rms.to(hidden_states.dtype)
