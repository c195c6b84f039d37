"""VibeVoice-ASR. This module imports no torch, so that the registry can match a config."""

from typing import Any


def matches_config(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "vibevoice_asr" or is_original_config(config)


def is_original_config(config: dict[str, Any]) -> bool:
    """Return whether the raw JSON `config` is in Microsoft's layout, which AutoConfig silently loads as a TTS model."""
    architectures = "".join(config.get("architectures") or [])
    return "decoder_config" in config and "ASR" in architectures and "Streaming" not in architectures
