"""Convert LoRA adapters between PEFT's format and the native format of the `voxcpm` package."""

import json
import re
from pathlib import Path

import peft
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from asr_ft.adapters.adapter import PEFT_KEY_PREFIX, Adapter, get_adapter_layers
from asr_ft.adapters.lora_init import ADAPTER_NAME
from asr_ft.errors import UserError
from asr_ft.runtime.weight_files import open_lazy_tensors

CONFIG_FILE = "lora_config.json"
WEIGHTS_FILE = "lora_weights.safetensors"
PICKLED_WEIGHTS_FILE = "lora_weights.ckpt"
LORA_COMPONENTS = {
    "lm": r"(base_lm|residual_lm)\.layers\.",
    "dit": r"feat_decoder\.estimator\.",
    "proj": r"(enc_to_lm|lm_to_dit|res_to_dit|fusion_concat)_proj$",
}
_TARGET_MODULES_KEYS = {"lm": "target_modules_lm", "dit": "target_modules_dit", "proj": "target_proj_modules"}
# torch.compile inserts this into the state dict keys of a compiled submodule.
_COMPILED_KEY_INFIX = "._orig_mod"


def load_native_adapter(directory: Path) -> Adapter | None:
    """Return the native adapter in `directory` as a PEFT adapter, or None if `directory` has no native weights."""
    weight_paths = [directory / name for name in (WEIGHTS_FILE, PICKLED_WEIGHTS_FILE) if (directory / name).is_file()]
    if not weight_paths:
        return None
    config_path = directory / CONFIG_FILE
    try:
        native_config = json.loads(config_path.read_bytes())
        rank = native_config["lora_config"]["r"]
        alpha = native_config["lora_config"]["alpha"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        example = '{"lora_config": {"r": 8, "alpha": 16}}'
        raise UserError(f"{config_path}: must specify the rank and alpha, as in {example} ({error}).") from error
    try:
        tensor_readers = open_lazy_tensors(weight_paths[:1])
        native_weights = {
            key.replace(_COMPILED_KEY_INFIX, ""): read_tensor() for key, read_tensor in tensor_readers.items()
        }
    except SafetensorError as error:
        raise UserError(
            f"{weight_paths[0]}: not a valid safetensors file ({error}). Restore it from its source."
        ) from error
    module_patterns = {re.escape(key.rpartition(".")[0]) for key in native_weights}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules="|".join(sorted(module_patterns)),
        base_model_name_or_path=native_config.get("base_model"),
    )
    weights = {f"{PEFT_KEY_PREFIX}{key}.weight": tensor for key, tensor in native_weights.items()}
    return Adapter(directory, config, weights)


def save_native_adapter(directory: Path, adapted_model: nn.Module, config: peft.LoraConfig, base_model: str) -> None:
    """Write the LoRA layers of `adapted_model` to `directory` in the native format.

    That format has one rank and one integer alpha for all layers. A layer of lower rank is therefore padded with
    zeros, and a different scale is multiplied into its `lora_B`.
    """
    layers = get_adapter_layers(adapted_model)
    rank = max(layer.r[ADAPTER_NAME] for layer in layers.values())
    alpha = max(1, round(config.lora_alpha))
    weights = {}
    for name, layer in layers.items():
        rank_padding = rank - layer.r[ADAPTER_NAME]
        relative_scale = layer.scaling[ADAPTER_NAME] / (alpha / rank)
        weights[f"{name}.lora_A"] = F.pad(layer.lora_A[ADAPTER_NAME].weight, (0, 0, 0, rank_padding))
        weights[f"{name}.lora_B"] = F.pad(layer.lora_B[ADAPTER_NAME].weight * relative_scale, (0, rank_padding))
    lora_config: dict[str, object] = {"r": rank, "alpha": alpha, "dropout": 0.0}
    for component, pattern in LORA_COMPONENTS.items():
        target_modules = sorted({name.rpartition(".")[2] for name in layers if re.match(pattern, name)})
        lora_config[f"enable_{component}"] = bool(target_modules)
        lora_config[_TARGET_MODULES_KEYS[component]] = target_modules
    save_file(weights, directory / WEIGHTS_FILE)
    (directory / CONFIG_FILE).write_text(json.dumps({"base_model": base_model, "lora_config": lora_config}, indent=2))
