"""Fused linear cross-entropy: the LM head and the loss, computed for one chunk of positions at a time.

The upstream loss holds several copies of the logits of all positions, which for VibeVoice is 1.4 GB per minute of
audio. This loss computes each chunk's gradient in the forward pass, so it neither saves nor recomputes the logits.
"""

from typing import Any

import torch
from torch import Tensor

CHUNK_POSITIONS = 512
IGNORE_INDEX = -100
"""The label of a position that label masking excludes from the loss."""


def compute_chunked_cross_entropy(
    hidden_states: Tensor, weight: Tensor, labels: Tensor, label_smoothing: float = 0.0
) -> Tensor:
    """Return the summed `F.cross_entropy` of the logits `hidden_states @ weight.T` against `labels`, in float32."""
    device_type = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
    # The grad mode is passed as an argument because it is always disabled inside `forward`.
    return _ChunkedCrossEntropy.apply(hidden_states.to(dtype), weight, labels, label_smoothing, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, weight: Tensor, labels: Tensor, label_smoothing: float, grad_enabled: bool
    ) -> Tensor:
        loss = hidden_states.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden_states)
        weight_grad = torch.zeros_like(weight) if grad_enabled and ctx.needs_input_grad[1] else None
        weight = weight.to(hidden_states.dtype)
        for start in range(0, len(hidden_states), CHUNK_POSITIONS):
            chunk = slice(start, start + CHUNK_POSITIONS)
            target_ids = labels[chunk, None].clamp(min=0)
            loss_mask = labels[chunk, None] != IGNORE_INDEX
            log_probs = torch.log_softmax(hidden_states[chunk] @ weight.T, dim=-1, dtype=torch.float32)
            loss -= (1 - label_smoothing) * (log_probs.gather(1, target_ids) * loss_mask).sum()
            if label_smoothing:
                loss -= label_smoothing * (log_probs.mean(dim=-1, keepdim=True) * loss_mask).sum()
            if not grad_enabled:
                continue
            logits_grad = _convert_to_logits_grad(log_probs, target_ids, label_smoothing).to(hidden_states.dtype)
            torch.mm(logits_grad, weight, out=hidden_grad[chunk]).mul_(loss_mask)
            if weight_grad is not None:
                weight_grad += logits_grad.T @ (hidden_states[chunk] * loss_mask)
            # Free this chunk's tensors before the next chunk allocates its logits.
            del log_probs, logits_grad
        ctx.save_for_backward(hidden_grad, weight_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden_grad, weight_grad = ctx.saved_tensors
        if weight_grad is not None:
            weight_grad = weight_grad * loss_grad
        return hidden_grad * loss_grad, weight_grad, None, None, None


def _convert_to_logits_grad(log_probs: Tensor, target_ids: Tensor, label_smoothing: float) -> Tensor:
    """Overwrite `log_probs` with the gradient of the logits: the predicted minus the smoothed target distribution."""
    logits_grad = log_probs.exp_()
    logits_grad.scatter_add_(1, target_ids, logits_grad.new_full(target_ids.shape, label_smoothing - 1))
    if label_smoothing:
        logits_grad -= label_smoothing / logits_grad.shape[1]
    return logits_grad
