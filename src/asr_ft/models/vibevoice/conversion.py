"""Conversion between the original layout of `microsoft/VibeVoice-ASR` and the Hugging Face (HF) layout.

Only config keys and tensor names differ. No tensor is changed.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import VibeVoiceAsrConfig

from asr_ft.runtime.weight_files import load_state_dict

DEFAULT_TOKENIZER_ID = "Qwen/Qwen2.5-7B"
"""The tokenizer of the original layout, which does not include one."""
ORIGINAL_ARCHITECTURE = "VibeVoiceForASRTraining"
"""The architecture name under which Microsoft's vLLM plugin registers the model."""
UNUSED_KEY_PREFIX = "model.acoustic_tokenizer.decoder."
"""The prefix of the audio decoder's tensors, which only speech synthesis uses."""

_ENCODER_KINDS = ("acoustic", "semantic")
_ORIGINAL_ENCODER_KEY = re.compile(
    r"model\.(\w+)_tokenizer\.encoder\.(?:(downsample_layers|stages)\.(\d+)\.(\d+)|head\.conv)\.(.+)"
)
_ORIGINAL_PROJECTOR_KEY = re.compile(r"model\.(\w+)_connector\.(fc1|norm|fc2)\.(.+)")
_HF_ENCODER_KEY = re.compile(
    r"model\.(\w+)_tokenizer_encoder\.(?:(head)|stem|conv_layers\.(\d+))\.(?:stage\.(\d+)\.)?(.+)"
)
_HF_PROJECTOR_KEY = re.compile(r"model\.multi_modal_projector\.([a-z]+)_(\w+)\.(.+)")
_HF_PROJECTOR_LAYER_NAMES = {"fc1": "linear_1", "norm": "norm", "fc2": "linear_2"}
_DROPPED_DECODER_SETTINGS = ("rope_scaling", "use_mrope")
# Microsoft's sampler divides `fix_std` by this.
_STD_DIVISOR = 0.8
# The settings of the original config that the HF encoders hard-code.
_FIXED_ENCODER_SETTINGS = {
    "causal": True,
    "channels": 1,
    "conv_bias": True,
    "conv_norm": "none",
    "disable_last_norm": True,
    "layernorm": "RMSNorm",
    "layernorm_elementwise_affine": True,
    "mixer_layer": "depthwise_conv",
    "pad_mode": "constant",
}


def convert_config_to_hf(original_config: dict[str, Any]) -> VibeVoiceAsrConfig:
    text_config = {
        key: value for key, value in original_config["decoder_config"].items() if key not in _DROPPED_DECODER_SETTINGS
    }
    text_config["rope_parameters"] = {"rope_type": "default", "rope_theta": text_config.pop("rope_theta")}
    text_config["tie_word_embeddings"] = False
    vae_std = original_config["acoustic_tokenizer_config"]["fix_std"] / _STD_DIVISOR
    encoder_configs = {
        f"{kind}_tokenizer_encoder_config": _convert_encoder_to_hf(original_config[f"{kind}_tokenizer_config"], vae_std)
        for kind in _ENCODER_KINDS
    }
    # The top-level dtype is float32 regardless of the stored tensors.
    dtype = text_config.get("dtype") or text_config.get("torch_dtype")
    return VibeVoiceAsrConfig(text_config=text_config, dtype=dtype, **encoder_configs)


def _convert_encoder_to_hf(encoder_config: dict[str, Any], vae_std: float) -> dict[str, Any]:
    return {
        "model_type": "vibevoice_acoustic_tokenizer_encoder",
        "hidden_size": encoder_config["vae_dim"],
        "num_filters": encoder_config["encoder_n_filters"],
        "depths": [int(depth) for depth in encoder_config["encoder_depths"].split("-")],
        "downsampling_ratios": encoder_config["encoder_ratios"][::-1],
        "rms_norm_eps": encoder_config["layernorm_eps"],
        "vae_std": vae_std,
    }


def convert_config_to_original(hf_config: VibeVoiceAsrConfig) -> dict[str, Any]:
    dtype = str(hf_config.dtype).removeprefix("torch.")
    decoder_config = hf_config.text_config.to_diff_dict()
    decoder_config["rope_theta"] = decoder_config.pop("rope_parameters")["rope_theta"]
    decoder_config["rope_scaling"] = None
    decoder_config["dtype"] = dtype
    original_config = {"model_type": "vibevoice", "dtype": dtype, "decoder_config": decoder_config}
    for kind in _ENCODER_KINDS:
        encoder_config = getattr(hf_config, f"{kind}_tokenizer_encoder_config")
        original_config[f"{kind}_vae_dim"] = encoder_config.hidden_size
        original_config[f"{kind}_tokenizer_config"] = _convert_encoder_to_original(encoder_config, kind)
    return original_config


def _convert_encoder_to_original(encoder_config: Any, kind: str) -> dict[str, Any]:
    is_sampled = kind == "acoustic"
    return {
        "model_type": f"vibevoice_{kind}_tokenizer",
        "vae_dim": encoder_config.hidden_size,
        "encoder_n_filters": encoder_config.num_filters,
        "encoder_depths": "-".join(map(str, encoder_config.depths)),
        "encoder_ratios": list(encoder_config.downsampling_ratios)[::-1],
        "layernorm_eps": encoder_config.rms_norm_eps,
        "fix_std": encoder_config.vae_std * _STD_DIVISOR if is_sampled else 0,
        "std_dist_type": "gaussian" if is_sampled else "none",
        **_FIXED_ENCODER_SETTINGS,
    }


def load_converted_state_dict(weight_paths: Sequence[Path]) -> dict[str, Tensor]:
    """Return the tensors of `weight_paths` under their HF keys. They are memory-mapped, so no copy is made."""
    return {
        convert_key_to_hf(key): tensor
        for path in weight_paths
        for key, tensor in load_state_dict(path).items()
        if not key.startswith(UNUSED_KEY_PREFIX)
    }


def convert_key_to_hf(original_key: str) -> str:
    if match := _ORIGINAL_PROJECTOR_KEY.fullmatch(original_key):
        kind, layer_name, suffix = match.groups()
        return f"model.multi_modal_projector.{kind}_{_HF_PROJECTOR_LAYER_NAMES[layer_name]}.{suffix}"
    if not (match := _ORIGINAL_ENCODER_KEY.fullmatch(original_key)):
        return original_key
    kind, section, stage_index, block_index, suffix = match.groups()
    encoder_name = f"model.{kind}_tokenizer_encoder"
    if section is None:
        return f"{encoder_name}.head.{suffix}"
    layer_name = "stem" if stage_index == "0" else f"conv_layers.{int(stage_index) - 1}"
    if section == "downsample_layers":
        return f"{encoder_name}.{layer_name}.{suffix}"
    suffix = suffix.replace("mixer.conv.conv.conv.", "mixer.conv.")
    return f"{encoder_name}.{layer_name}.stage.{block_index}.{suffix}"


def convert_key_to_original(hf_key: str) -> str:
    if match := _HF_PROJECTOR_KEY.fullmatch(hf_key):
        kind, layer_name, suffix = match.groups()
        return f"model.{kind}_connector.{layer_name.replace('linear_', 'fc')}.{suffix}"
    if not (match := _HF_ENCODER_KEY.fullmatch(hf_key)):
        return hf_key
    kind, head_name, layer_index, block_index, suffix = match.groups()
    encoder_name = f"model.{kind}_tokenizer.encoder"
    if head_name:
        return f"{encoder_name}.head.conv.{suffix}"
    stage_index = 0 if layer_index is None else int(layer_index) + 1
    if block_index is None:
        return f"{encoder_name}.downsample_layers.{stage_index}.0.{suffix}"
    suffix = suffix.replace("mixer.conv.", "mixer.conv.conv.conv.")
    return f"{encoder_name}.stages.{stage_index}.{block_index}.{suffix}"
