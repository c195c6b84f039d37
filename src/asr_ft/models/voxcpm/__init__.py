"""The VoxCPM TTS models. This module does not import torch, so that the registry can match a config quickly."""

from typing import Any


def matches_config(config: dict[str, Any]) -> bool:
    return str(config.get("architecture")).lower() in ("voxcpm", "voxcpm2")
