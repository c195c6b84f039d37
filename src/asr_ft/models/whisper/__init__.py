"""Whisper. This module imports no torch, so that the registry can match a config and `asr-ft check` can run."""

from typing import Any

from asr_ft.data.corpus import RecordingValidator
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.models.whisper.label_length import LabelLengthValidator


def matches_config(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "whisper"


def create_label_validator(files: PretrainedFiles) -> RecordingValidator:
    return LabelLengthValidator.from_pretrained(files).validate_recording
