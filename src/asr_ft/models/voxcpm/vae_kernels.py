"""A faster equivalent of the VAE decoder's transposed convolutions on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_ft.runtime.patching import patch_forward


@contextmanager
def patch_upsampling(decoder: nn.Module) -> Iterator[None]:
    """Run each transposed convolution of `decoder` that is on the CPU as one matrix product, which beats oneDNN's."""
    with ExitStack() as stack:
        for module in decoder.modules():
            if isinstance(module, nn.ConvTranspose1d) and next(module.parameters()).is_cpu:
                stack.enter_context(patch_forward(module, partial(_upsample_frames, module)))
        yield


def _upsample_frames(convolution: Any, frames: Tensor) -> Tensor:
    """Apply a causal transposed `convolution`. Its kernel spans two strides, so each output depends on two frames."""
    current_weight, previous_weight = convolution.weight.split(convolution.stride[0], dim=-1)
    weight = torch.cat([previous_weight, current_weight]).flatten(1)
    frame_pairs = torch.cat([F.pad(frames, (1, -1)), frames], dim=1)
    outputs = (weight.T @ frame_pairs).unflatten(1, (convolution.out_channels, -1))
    return outputs.mT.flatten(2) + convolution.bias[:, None]
