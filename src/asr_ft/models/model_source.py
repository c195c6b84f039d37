"""Resolve `base_model` and `lora_path` to a model spec, an optional adapter and their settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asr_ft.config.schema import ModelConfig
from asr_ft.config.serialization import LANGUAGE_FALLBACKS_KEY, load_run_config
from asr_ft.errors import UserError
from asr_ft.models.base import ModelSpec
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.models.registry import create_spec, detect_family, get_spec_class, load_adapter

if TYPE_CHECKING:
    from asr_ft.adapters.adapter import Adapter


@dataclass(frozen=True)
class TunedDirectory:
    """The content of a `lora_path`: a run, one of its checkpoints, an adapter or a fully fine-tuned model."""

    path: Path
    run_config: Mapping[str, Any]
    """The config.yaml of the run. It is empty if another tool wrote the directory."""
    adapter: Adapter | None
    """None for a fully fine-tuned model."""

    @classmethod
    def from_path(cls, lora_path: str | Path) -> TunedDirectory:
        from asr_ft.adapters.adapter import ADAPTER_CONFIG  # Imported on demand: a base model needs no PEFT.

        path = Path(lora_path).expanduser()
        run_config = load_run_config(path.parent if path.name.startswith("checkpoint-") else path)
        is_full_model = (path / "config.json").is_file() and not (path / ADAPTER_CONFIG).exists()
        return cls(path, run_config, None if is_full_model else load_adapter(path))

    @property
    def base_model(self) -> str | None:
        """The hub ID or directory of the model that tuning started from."""
        if self.run_config:
            return self.run_config["model"]["path"]
        return self.adapter.config.base_model_name_or_path if self.adapter else None

    @property
    def base_revision(self) -> str | None:
        """The hub revision of `base_model`, or None if it is a directory or no revision is recorded."""
        if self.base_model is None or Path(self.base_model).is_dir():
            return None
        if self.run_config:
            return self.run_config.get("model_commit") or self.get_run_setting("revision")
        return self.adapter.config.revision if self.adapter else None

    @property
    def language_fallbacks(self) -> Mapping[str, str]:
        """For each language that the model has no token for, the language under which the run trained it."""
        return self.run_config.get(LANGUAGE_FALLBACKS_KEY, {})

    def get_run_setting(self, name: str) -> Any:
        """Return `model.<name>` of the run, or None if the directory is not from a run."""
        return self.run_config.get("model", {}).get(name)


@dataclass(frozen=True)
class ModelSource:
    """The resolved spec, adapter and overrides from which a model is loaded."""

    spec: ModelSpec
    """The weights to load: the base of an adapter, or a fully fine-tuned model."""
    tuned: TunedDirectory | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The fields of ModelConfig that the caller set. They take precedence over those of any run."""

    @property
    def adapter(self) -> Adapter | None:
        return self.tuned.adapter if self.tuned else None

    @property
    def directory(self) -> Path | None:
        return self.tuned.path if self.tuned else None

    def resolve_model_config(self, tuned: TunedDirectory | None) -> ModelConfig:
        """Return the settings for the same weights with the adapter in `tuned`, or with no adapter for None."""
        return replace(self.spec.model_config, **_resolve_decoding_settings(type(self.spec), tuned, self.overrides))


def resolve_model_source(base_model: str | Path | None, lora_path: str | Path | None, **overrides: Any) -> ModelSource:
    """Resolve `base_model` and `lora_path`. `overrides` are fields of ModelConfig, and None means unset.

    The base model, its revision, the tokenizer, the language and the hotword bonus default to those of the run.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    tuned = None if lora_path is None else TunedDirectory.from_path(lora_path)
    model_config = ModelConfig(**overrides | _resolve_location(base_model, tuned, overrides))
    files = PretrainedFiles(model_config.path, model_config.revision)
    decoding_settings = _resolve_decoding_settings(get_spec_class(detect_family(files)), tuned, overrides)
    return ModelSource(create_spec(replace(model_config, **decoding_settings), files), tuned, overrides)


def resolve_base_source(source: ModelSource, base_model: str | Path | None = None) -> ModelSource:
    """Return the untuned model of `source` with the same settings, so that scores of the two are comparable.

    For a fully fine-tuned model, `base_model` replaces the base that its run recorded.
    """
    tuned = source.tuned
    if tuned is None or tuned.adapter:
        return ModelSource(source.spec)
    location_fields = _resolve_base_location(base_model, tuned, source.overrides)
    return ModelSource(create_spec(replace(source.spec.model_config, **location_fields)))


def _resolve_location(
    base_model: str | Path | None, tuned: TunedDirectory | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `path`, `revision` and `tokenizer` fields of ModelConfig that `overrides` do not determine."""
    if tuned is not None and tuned.adapter is None:
        return {"path": str(tuned.path), "revision": None}
    return _resolve_base_location(base_model, tuned, overrides)


def _resolve_base_location(
    base_model: str | Path | None, tuned: TunedDirectory | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    path = str(base_model) if base_model else tuned and tuned.base_model
    if not path:
        raise UserError("No model is specified. Set `base_model`, or set `lora_path` to a run directory.")
    if tuned is None:
        return {"path": path}
    recorded_revision = tuned.base_revision if path == tuned.base_model else None
    return {
        "path": path,
        "revision": overrides.get("revision", recorded_revision),
        "tokenizer": overrides.get("tokenizer", tuned.get_run_setting("tokenizer")),
    }


def _resolve_decoding_settings(
    spec_class: type[ModelSpec], tuned: TunedDirectory | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the fields of ModelConfig that belong to an adapter, and change when adapters are swapped."""
    language = overrides.get("language")
    hotword_bonus = ModelConfig.hotword_bonus
    if tuned is not None:
        language = language or tuned.get_run_setting("language")
        language = tuned.language_fallbacks.get(language, language)
        # A run of format version 1 can store a bonus that its family ignores.
        if tuned.run_config and "hotword_bonus" in spec_class.supported_settings:
            hotword_bonus = tuned.get_run_setting("hotword_bonus")
    return {"language": language, "hotword_bonus": overrides.get("hotword_bonus", hotword_bonus)}
