"""Temporarily replace the `forward` of module instances. Their classes and state dicts are not modified."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


@contextmanager
def patch_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Make `module` call `forward` inside the context. Patches can be nested."""
    previous_patch = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if previous_patch is not None:
            module.forward = previous_patch


@contextmanager
def patch_rms_norms(model: nn.Module) -> Iterator[None]:
    """Make each RMSNorm of `model` that is on a CUDA device run as one fused kernel."""
    with ExitStack() as stack:
        for module in model.modules():
            is_rms_norm = hasattr(module, "variance_epsilon")
            if is_rms_norm and next(module.parameters()).is_cuda:
                stack.enter_context(patch_forward(module, partial(compute_fused_rms_norm, module)))
        yield


def compute_fused_rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    return F.rms_norm(hidden_states, norm.weight.shape, norm.weight.to(hidden_states.dtype), norm.variance_epsilon)
