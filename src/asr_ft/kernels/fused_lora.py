"""A LoRA linear layer as one autograd operation.

PEFT upcasts each input to the adapter's float32, then scales, adds and downcasts the output in separate passes over
memory. Here only the small LoRA matrices are cast, and the base layer's matmul accumulates into the adapter's output,
so the addition needs no pass. The LoRA parameters and their optimizer state stay in float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

ADAPTER_NAME = "default"


def is_fusable_lora_layer(module: nn.Module) -> bool:
    """Return whether `module` is a linear layer with standard LoRA, as opposed to a variant such as DoRA."""
    return isinstance(module, LoraLayer) and isinstance(module.base_layer, nn.Linear) and not module.lora_variant


def fused_lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Return `layer(inputs)` for a `layer` that `is_fusable_lora_layer` accepts."""
    base_layer = layer.base_layer
    dropout_probability = getattr(layer.lora_dropout[ADAPTER_NAME], "p", 0.0) if layer.training else 0.0
    lora_a = layer.lora_A[ADAPTER_NAME].weight
    lora_b = layer.lora_B[ADAPTER_NAME].weight
    inputs = inputs.to(getattr(base_layer, "compute_dtype", base_layer.weight.dtype))
    return _LoraLinear.apply(inputs, lora_a, lora_b, base_layer, layer.scaling[ADAPTER_NAME], dropout_probability)


def _dequantize_weight(base_layer: Any, dtype: torch.dtype) -> Tensor:
    """Return the dense weight of `base_layer`. A 4-bit weight is dequantized to `dtype` in each pass, and not saved."""
    quant_state = getattr(base_layer.weight, "quant_state", None)
    if quant_state is None:
        return base_layer.weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(base_layer.weight.data, quant_state).to(dtype)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        lora_a: Tensor,
        lora_b: Tensor,
        base_layer: Any,
        scaling: float,
        dropout_probability: float,
    ) -> Tensor:
        flat_inputs = inputs.reshape(-1, inputs.shape[-1])
        dtype = flat_inputs.dtype
        lora_a = lora_a.to(dtype)
        scaled_lora_b = (lora_b * scaling).to(dtype)
        lora_inputs = flat_inputs
        dropout_mask = None
        if dropout_probability:
            lora_inputs, dropout_mask = torch.native_dropout(flat_inputs, dropout_probability, True)
        low_rank_outputs = F.linear(lora_inputs, lora_a)
        ctx.save_for_backward(lora_inputs, dropout_mask, low_rank_outputs, lora_a, scaled_lora_b)
        ctx.base_layer = base_layer
        ctx.scaling = scaling
        ctx.dropout_probability = dropout_probability
        bias = None if base_layer.bias is None else base_layer.bias.to(dtype)
        outputs = F.linear(low_rank_outputs, scaled_lora_b, bias)
        outputs.addmm_(flat_inputs, _dequantize_weight(base_layer, dtype).T)
        return outputs.view(*inputs.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, outputs_grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        lora_inputs, dropout_mask, low_rank_outputs, lora_a, scaled_lora_b = ctx.saved_tensors
        flat_outputs_grad = outputs_grad.reshape(-1, outputs_grad.shape[-1])
        low_rank_grad = flat_outputs_grad @ scaled_lora_b
        inputs_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = low_rank_grad @ lora_a
            if dropout_mask is not None:
                dropout_scale = 1 / (1 - ctx.dropout_probability)
                inputs_grad = torch.ops.aten.native_dropout_backward(inputs_grad, dropout_mask, dropout_scale)
            inputs_grad.addmm_(flat_outputs_grad, _dequantize_weight(ctx.base_layer, flat_outputs_grad.dtype))
            inputs_grad = inputs_grad.view(*outputs_grad.shape[:-1], -1)
        lora_a_grad = low_rank_grad.T @ lora_inputs
        lora_b_grad = flat_outputs_grad.T @ (low_rank_outputs * ctx.scaling)
        return inputs_grad, lora_a_grad, lora_b_grad, None, None, None
