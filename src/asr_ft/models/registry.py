"""The model families by name. A family's modules, and torch, are imported only when its spec is needed."""

import importlib
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from asr_ft.config.schema import ModelConfig
from asr_ft.data.corpus import RecordingValidator
from asr_ft.errors import UserError, format_suggestion, raise_if_errors
from asr_ft.models.checkpoint import PretrainedFiles

if TYPE_CHECKING:
    from asr_ft.adapters.adapter import Adapter
    from asr_ft.models.base import ModelSpec

# Each class is in the `spec` module of a package whose `__init__` defines `matches_config` and imports no torch.
SPEC_CLASS_PATHS = {
    "vibevoice_asr": "asr_ft.models.vibevoice.spec.VibeVoiceSpec",
    "whisper": "asr_ft.models.whisper.spec.WhisperSpec",
    "voxcpm": "asr_ft.models.voxcpm.spec.VoxCPMSpec",
}


def get_spec_class(family: str) -> type[ModelSpec]:
    _validate_family_name(family)
    module_name, _, class_name = SPEC_CLASS_PATHS[family].rpartition(".")
    return getattr(importlib.import_module(module_name), class_name)


def detect_family(files: PretrainedFiles) -> str:
    """Return the name of the family that the config.json of `files` belongs to."""
    config = files.read_config()
    for family in SPEC_CLASS_PATHS:
        if _import_package(family).matches_config(config):
            return family
    architectures = ", ".join(config.get("architectures") or [str(config.get("model_type"))])
    raise UserError(f"{files.name}: {architectures} is not of a supported family ({', '.join(SPEC_CLASS_PATHS)}).")


def create_spec(model_config: ModelConfig, files: PretrainedFiles | None = None) -> ModelSpec:
    """Open the model that `model_config` names, without its weights. Pass its `files` if they are resolved already."""
    if model_config.family:
        _validate_family_name(model_config.family)
    files = files or PretrainedFiles(model_config.path, model_config.revision)
    family = detect_family(files)
    if model_config.family not in ("", family):
        raise UserError(
            f"model.path={model_config.path} is a {family} model, not {model_config.family}. Add model={family}."
        )
    _reject_unsupported_settings(family, model_config)
    return get_spec_class(family)(files, replace(model_config, family=family))


def create_label_validator(files: PretrainedFiles) -> RecordingValidator:
    """Return the label validator of the model in `files`. A family's package can provide one without torch."""
    package = _import_package(detect_family(files))
    if hasattr(package, "create_label_validator"):
        return package.create_label_validator(files)
    return create_spec(ModelConfig(path=files.name), files).validate_labels


def load_adapter(directory: Path) -> Adapter:
    """Load the adapter in `directory`, which is in PEFT's format or in a family's native format."""
    from asr_ft.adapters.adapter import ADAPTER_CONFIG, Adapter
    from asr_ft.models.protocols import SupportsNativeAdapters

    if not (directory / ADAPTER_CONFIG).is_file():
        for spec_class in map(get_spec_class, SPEC_CLASS_PATHS):
            if issubclass(spec_class, SupportsNativeAdapters) and (
                adapter := spec_class.load_native_adapter(directory)
            ):
                return adapter
    return Adapter.from_directory(directory)


def _import_package(family: str) -> ModuleType:
    return importlib.import_module(SPEC_CLASS_PATHS[family].rsplit(".", maxsplit=2)[0])


def _validate_family_name(family: str) -> None:
    if family not in SPEC_CLASS_PATHS:
        raise UserError(f"model.family={family} is unknown. {format_suggestion(family, SPEC_CLASS_PATHS)}")


def _reject_unsupported_settings(family: str, model_config: ModelConfig) -> None:
    from asr_ft.models.base import FAMILY_SETTINGS

    errors = []
    for key in FAMILY_SETTINGS:
        value = getattr(model_config, key)
        # A family without quantization already behaves as `none` requests.
        is_default = value == getattr(ModelConfig, key) or (key, value) == ("quantization", "none")
        if not is_default and key not in get_spec_class(family).supported_settings:
            family_names = " and ".join(
                name for name in SPEC_CLASS_PATHS if key in get_spec_class(name).supported_settings
            )
            errors.append(f"model.{key}={value}: applies only to {family_names}, not to {family}. Remove this setting.")
    raise_if_errors(errors)
