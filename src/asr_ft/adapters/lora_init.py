"""LoRA initializations that change the base weights, which PEFT repeats whenever it loads such an adapter."""

import copy
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

from asr_ft.errors import UserError
from asr_ft.runtime.device import fork_seeded_rng

ADAPTER_NAME = "default"
REPRODUCIBLE_INITS = ("pissa", "olora", "loftq")
# These depend on a calibration set, which the adapter does not contain.
DATA_DEPENDENT_INITS = ("corda", "astra")


def get_init_name(config: peft.PeftConfig) -> str:
    """Return `init_lora_weights` without its parameters: `pissa` for `pissa_niter_4`."""
    return str(getattr(config, "init_lora_weights", True)).lower().partition("_niter_")[0]


@torch.no_grad()
def reproduce_init(layer: Any, config: peft.LoraConfig) -> None:
    """Reproduce the base weight change of `config`'s initialization in `layer`, whose LoRA weights are loaded.

    PiSSA and OLoRA subtract the initial B0 @ A0 from the base. Here that product is appended to the adapter with a
    negative sign, which doubles the rank and needs no copy of the base. LoftQ's change is not of low rank.
    """
    base_layer = layer.get_base_layer()
    if not isinstance(base_layer, nn.Linear):
        return
    if not base_layer.weight.is_floating_point():
        raise UserError(
            f"An adapter with init_lora_weights={config.init_lora_weights} needs unquantized base weights. "
            "Set `quantization` to none, or export the adapter and quantize the merged model."
        )
    initial_layer = _initialize_copy(layer, config)
    if get_init_name(config) == "loftq":
        base_layer.weight = nn.Parameter(
            initial_layer.get_base_layer().weight.to(base_layer.weight), requires_grad=False
        )
        return
    lora_a = layer.lora_A[ADAPTER_NAME]
    lora_b = layer.lora_B[ADAPTER_NAME]
    lora_a.weight = nn.Parameter(
        torch.cat([lora_a.weight, initial_layer.lora_A[ADAPTER_NAME].weight]), requires_grad=False
    )
    lora_b.weight = nn.Parameter(
        torch.cat([lora_b.weight, -initial_layer.lora_B[ADAPTER_NAME].weight], dim=1), requires_grad=False
    )
    layer.r[ADAPTER_NAME] *= 2


def _initialize_copy(layer: Any, config: peft.LoraConfig) -> Any:
    """Run PEFT's initialization on a float32 copy of the base weight of `layer`, which OLoRA modifies in place."""
    base_copy = copy.deepcopy(layer.get_base_layer()).float()
    # PiSSA's fast SVD is randomized.
    with fork_seeded_rng(0, base_copy.weight.device):
        return LoraLinear(
            base_copy, ADAPTER_NAME, config=config, r=layer.r[ADAPTER_NAME], lora_alpha=layer.lora_alpha[ADAPTER_NAME]
        )
