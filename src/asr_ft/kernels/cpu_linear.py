"""Faster linear layers for inference on a CPU."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_ft.runtime.compat import copy_module_sharing_weights, create_packed_onednn_linear
from asr_ft.runtime.device import get_compute_dtype

# For up to this many rows, oneDNN is two to three times as fast as MKL on AMD CPUs. For more rows they are equal.
MAX_ONEDNN_ROWS = 192
TYPICAL_ROW_COUNT = 16
# For a smaller weight, oneDNN's overhead per call exceeds its gain.
MIN_ONEDNN_WEIGHTS = 1 << 17
# Packed weights are faster, but they are a copy. A module with larger weights than this is not packed.
MAX_PACKED_BYTES = 700_000_000


def copy_with_onednn_linears(module: nn.Module) -> Any:
    """Return a copy of `module` whose large float32 CPU layers use oneDNN for few rows. Its weights must not change."""
    module = copy_module_sharing_weights(module)
    layers = [layer for layer in module.modules() if type(layer) is nn.Linear and _benefits_from_onednn(layer.weight)]
    should_pack = sum(layer.weight.nbytes for layer in layers) <= MAX_PACKED_BYTES
    for layer in layers:
        layer.forward = _OneDNNLinear(layer.weight, layer.bias, should_pack)  # type: ignore[assignment]
    return module


def _benefits_from_onednn(weight: Tensor) -> bool:
    is_float32_on_cpu = weight.is_cpu and get_compute_dtype(weight) == torch.float32
    return is_float32_on_cpu and weight.numel() >= MIN_ONEDNN_WEIGHTS and torch.backends.mkldnn.is_available()


class _OneDNNLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, should_pack: bool) -> None:
        self.weight = weight
        self.bias = bias
        self.should_pack = should_pack

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.numel() > MAX_ONEDNN_ROWS * inputs.shape[-1]:
            return F.linear(inputs, self.weight, self.bias)
        if self.should_pack:
            return self._packed_linear(inputs)
        return F.linear(inputs.to_mkldnn(), self.weight, self.bias).to_dense()

    @cached_property
    def _packed_linear(self) -> Callable[[Tensor], Tensor]:
        return create_packed_onednn_linear(self.weight, self.bias, TYPICAL_ROW_COUNT)
