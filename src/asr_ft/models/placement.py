"""Select a placement under which a model fits in the device's memory, before its weights are downloaded."""

from dataclasses import replace

import torch
from torch import nn

from asr_ft.errors import UserError
from asr_ft.models.base import ModelSpec
from asr_ft.runtime.device import GB, Placement, is_package_available, resolve_dtype

# NF4 stores 4 bits per weight, and one float32 scale per block of 64 weights.
NF4_BYTES_PER_WEIGHT = 0.5 + 4 / 64
# The models that an error message suggests as smaller alternatives, in descending order of size.
WHISPER_PARAMETER_COUNTS = {"large-v3": 1544e6, "large-v3-turbo": 809e6, "small": 242e6, "base": 73e6, "tiny": 38e6}
# The weights of a suggested model leave the rest of the memory for activations.
MAX_SUGGESTED_MEMORY_FRACTION = 0.4


def estimate_weight_bytes(spec: ModelSpec, placement: Placement) -> int:
    """Return the memory that the weights of `spec` take under `placement`."""
    itemsize = placement.dtype.itemsize
    weight_bytes = spec.parameter_count * itemsize
    if placement.load_in_4bit and _supports_quantization(spec):
        quantized_count = sum(
            module.weight.numel()
            for name, module in spec.meta_model.named_modules()
            if isinstance(module, nn.Linear) and not name.startswith(spec.unquantized_modules)
        )
        weight_bytes -= round(quantized_count * (itemsize - NF4_BYTES_PER_WEIGHT))
    return weight_bytes


def select_placement(
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    limit_bytes: int,
    working_bytes: int = 0,
    may_quantize: bool = True,
) -> Placement:
    """Return a placement under which the weights of `spec` plus `working_bytes` do not exceed `limit_bytes`.

    With `model.quantization=auto` and `may_quantize`, a GPU falls back to 4-bit weights if `dtype` does not fit.
    """
    candidates = _list_candidates(spec, Placement(device, dtype), may_quantize)
    for placement in candidates:
        if estimate_weight_bytes(spec, placement) + working_bytes <= limit_bytes:
            return placement

    smallest_placement = candidates[-1]
    weight_bytes = estimate_weight_bytes(spec, smallest_placement)
    suggestions = _suggest_alternatives(spec, smallest_placement, limit_bytes, working_bytes, may_quantize)
    raise UserError(
        f"{spec.model_config.path} needs about {(weight_bytes + working_bytes) / GB:.1f} GB on {smallest_placement} "
        f"({weight_bytes / GB:.1f} GB of weights), and {limit_bytes / GB:.1f} GB are available. "
        f"Alternatives: {'; '.join(suggestions) or 'none. Free device memory'}."
    )


def _supports_quantization(spec: ModelSpec) -> bool:
    return "quantization" in spec.supported_settings


def _list_candidates(spec: ModelSpec, unquantized_placement: Placement, may_quantize: bool) -> list[Placement]:
    """Return the placements that `model.quantization` allows, in order of preference."""
    quantized_placement = replace(unquantized_placement, load_in_4bit=True)
    quantization = spec.model_config.quantization
    if quantization == "4bit":
        if not is_package_available("bitsandbytes"):
            raise UserError('4-bit weights need bitsandbytes. Install it with: pip install ".[gpu]"')
        return [quantized_placement]
    allows_fallback = quantization == "auto" and may_quantize and _supports_quantization(spec)
    if allows_fallback and unquantized_placement.device.type == "cuda" and is_package_available("bitsandbytes"):
        return [unquantized_placement, quantized_placement]
    return [unquantized_placement]


def _suggest_alternatives(
    spec: ModelSpec, placement: Placement, limit_bytes: int, working_bytes: int, may_quantize: bool
) -> list[str]:
    """Return the changes of configuration that may fit in `limit_bytes`, which `placement` exceeds."""
    suggestions = []
    if may_quantize:
        quantized_bytes = estimate_weight_bytes(spec, replace(placement, load_in_4bit=True)) + working_bytes
        if quantized_bytes <= limit_bytes:
            suggestions.append(
                f'4-bit weights in {quantized_bytes / GB:.1f} GB (pip install ".[gpu]", then model.quantization=4bit)'
            )
        if estimate_weight_bytes(spec, placement) < limit_bytes:
            suggestions.append("possibly shorter recordings or batches (data.max_audio_length, data.max_batch_tokens)")
    else:
        suggestions.append("possibly LoRA on one device instead of this configuration")
    itemsize = resolve_dtype("auto", placement.device).itemsize
    for variant, parameter_count in WHISPER_PARAMETER_COUNTS.items():
        if parameter_count * itemsize < limit_bytes * MAX_SUGGESTED_MEMORY_FRACTION:
            suggestions.append(f"model=whisper model.path=openai/whisper-{variant}")
            break
    return suggestions
