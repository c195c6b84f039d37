"""Linear layers that share an input, with their LoRA adapters, as three matrix products at most."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_ft.kernels.fused_lora import ADAPTER_NAME, is_fusable_lora_layer

# cuBLAS selects its fast kernels only for dimensions that are multiples of this.
RANK_MULTIPLE = 8


def make_weights_adjacent(layers: Sequence[Any]) -> None:
    """Move the weights of `layers` into one tensor, so that StackedLinear needs no copy of them.

    Their values and names stay the same. Call it before an adapter is attached, which would retain the old tensors.
    """
    if all(type(layer) is nn.Linear for layer in layers):
        stacked_weight = torch.cat([layer.weight.data for layer in layers])
        for layer, weight in zip(layers, stacked_weight.split([layer.out_features for layer in layers]), strict=True):
            layer.weight.data = weight


class StackedLinear:
    """Computes the concatenated outputs of `layers`, for inference. It copies their biases and LoRA weights.

    Layers that cannot be stacked, such as quantized ones or DoRA, are called one by one.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers
        base_layers = [layer.base_layer if _is_plain_lora(layer) else layer for layer in layers]
        self.weight = _view_adjacent_weights(base_layers)
        self.bias: Tensor | None = None
        self.lora_weights: tuple[Tensor, Tensor] | None = None
        if self.weight is None:
            return
        if any(layer.bias is not None for layer in base_layers):
            self.bias = torch.cat([_get_bias(layer) for layer in base_layers]).to(self.weight)
        if any(map(_is_plain_lora, layers)):
            self.lora_weights = _stack_lora_weights(layers, self.weight)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the outputs for `inputs`, of shape [tokens, in_features]."""
        if self.weight is None:
            return torch.cat([layer(inputs) for layer in self.layers], 1).to(inputs)
        return self._add_lora(F.linear(inputs, self.weight, self.bias), inputs)

    def accumulate(self, residual: Tensor, inputs: Tensor) -> None:
        """Add the outputs for `inputs` to `residual` in place."""
        if self.weight is None or self.bias is not None:
            residual += self(inputs)
        else:
            self._add_lora(residual.addmm_(inputs, self.weight.T), inputs)

    def _add_lora(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        if self.lora_weights is None:
            return outputs
        lora_a, lora_b = self.lora_weights
        return outputs.addmm_(F.linear(inputs, lora_a), lora_b.T)


def _is_plain_lora(layer: Any) -> bool:
    return is_fusable_lora_layer(layer) and ADAPTER_NAME in layer.lora_B and layer.lora_B[ADAPTER_NAME].bias is None


def _get_bias(layer: nn.Linear) -> Tensor:
    return layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias


def _view_adjacent_weights(layers: Sequence[Any]) -> Tensor | None:
    """Return the weights of `layers` as one matrix, or None unless they are dense and adjacent in one storage."""
    if not all(type(layer) is nn.Linear and layer.weight.is_contiguous() for layer in layers):
        return None
    weights = [layer.weight.data for layer in layers]
    for weight, next_weight in itertools.pairwise(weights):
        shares_storage = weight.untyped_storage().data_ptr() == next_weight.untyped_storage().data_ptr()
        if not shares_storage or next_weight.data_ptr() != weight.data_ptr() + weight.nbytes:
            return None
    return weights[0].as_strided((sum(map(len, weights)), weights[0].shape[1]), weights[0].stride())


def _stack_lora_weights(layers: Sequence[Any], weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the stacked A matrices and the block-diagonal, scaled B matrix. A layer without LoRA has rank 0."""
    a_blocks = []
    b_blocks = []
    for layer in layers:
        if _is_plain_lora(layer):
            a_blocks.append(layer.lora_A[ADAPTER_NAME].weight.to(weight))
            b_blocks.append((layer.lora_B[ADAPTER_NAME].weight * layer.scaling[ADAPTER_NAME]).to(weight))
        else:
            b_blocks.append(weight.new_zeros(layer.out_features, 0))
    padding = -sum(map(len, a_blocks)) % RANK_MULTIPLE
    return F.pad(torch.cat(a_blocks), (0, 0, 0, padding)), F.pad(torch.block_diag(*b_blocks), (0, padding))
