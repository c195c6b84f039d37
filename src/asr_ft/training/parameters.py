"""Select the parameters that a run trains."""

import peft
import torch
from torch import nn

from asr_ft.models.base import AnyModel, ModelSpec
from asr_ft.runtime.compat import import_bitsandbytes


def list_full_tuning_parameters(spec: ModelSpec, module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `module` that full fine-tuning trains: all outside `spec.frozen_modules`."""
    return [parameter for name, parameter in module.named_parameters() if not name.startswith(spec.frozen_modules)]


def prepare_trainable_module(model: AnyModel, peft_config: peft.PeftConfig | None) -> nn.Module:
    """Add the adapter of `peft_config` to `model.module` and return PEFT's wrapper, or else unfreeze the module."""
    if peft_config is not None:
        import_bitsandbytes()
        return peft.get_peft_model(model.module, peft_config)
    for parameter in list_full_tuning_parameters(model.spec, model.module):
        parameter.requires_grad = True
    return model.module


def count_trainable_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


@torch.no_grad()
def scale_lora_weights(module: nn.Module, scale: float) -> None:
    """Multiply each LoRA B matrix by `scale`. Unlike a change of alpha, this applies in every adapter loader."""
    for name, parameter in module.named_parameters():
        if ".lora_B." in name:
            parameter.mul_(scale)
