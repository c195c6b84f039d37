"""A loaded base model, and the adapters that can be swapped on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from asr_ft.errors import UserError, format_suggestion
from asr_ft.models.base import LoadedModel, ModelSpec, Task
from asr_ft.models.model_source import ModelSource, TunedDirectory
from asr_ft.models.placement import select_placement
from asr_ft.models.protocols import validate_language
from asr_ft.runtime.device import Placement, get_available_memory, resolve_device

# The memory for activations and the KV cache, in addition to the weights: 4 GB for a 7B model.
WORKING_BYTES_PER_PARAMETER = 0.5
DEFAULT_ADAPTER_NAME = "default"
COMMANDS_BY_TASK = {"asr": "transcribe", "tts": "synthesize"}


def select_inference_placement(spec: ModelSpec, device_name: str) -> Placement:
    """Return the placement with which `spec` loads for inference on the device `device_name`."""
    device = resolve_device(device_name)
    dtype = spec.resolve_dtype(spec.model_config.precision, device)
    working_bytes = round(spec.parameter_count * WORKING_BYTES_PER_PARAMETER)
    return select_placement(spec, device, dtype, get_available_memory(device), working_bytes)


@dataclass(frozen=True)
class _Variant[ModelT]:
    """The base model, or the base model with one adapter."""

    model: ModelT
    adapter_weights: Mapping[str, Tensor] = field(default_factory=dict)
    language_fallbacks: Mapping[str, str] = field(default_factory=dict)


class AdapterManager[ModelT: LoadedModel[Any, Any]]:
    """Load adapters for one base model, and switch between them.

    Each adapter has a separate module tree that shares the frozen base weights, so switching copies no tensors.

    This class is not thread-safe.
    """

    task: ClassVar[Task]
    model: ModelT
    """The base model, or the model with the active adapter."""

    def __init__(self, source: ModelSource, model: ModelT) -> None:
        """Manage `model`, which holds the weights of `source.spec`, and activate the adapter of `source`, if any."""
        self._source = source
        self._adapters: dict[str, _Variant[ModelT]] = {}
        self._active_name: str | None = None
        if source.tuned and source.adapter:
            self._base = _Variant(model.with_module(model.module, source.resolve_model_config(None)))
            self._register_adapter(source.tuned, DEFAULT_ADAPTER_NAME)
        else:
            self._base = _Variant(model, language_fallbacks=source.tuned.language_fallbacks if source.tuned else {})
            self.model = model

    @classmethod
    def from_source(cls, source: ModelSource, device: str = "auto") -> Self:
        return cls._create(source, cls._load_model(source, device))

    @classmethod
    def from_model(cls, model: ModelT) -> Self:
        """Use `model`, which is loaded already, as the base. Training evaluates its current weights this way."""
        return cls._create(ModelSource(model.spec), model)

    @classmethod
    def _create(cls, source: ModelSource, model: ModelT) -> Self:
        # A subclass's constructor only resolves its arguments to `source` and `model`, so it is bypassed.
        manager = cls.__new__(cls)
        AdapterManager.__init__(manager, source, model)
        return manager

    @classmethod
    def _load_model(cls, source: ModelSource, device_name: str) -> Any:
        spec = source.spec
        if spec.task != cls.task:
            raise UserError(f"{spec.model_config.path}: is a model for `asr-ft {COMMANDS_BY_TASK[spec.task]}`.")
        validate_language(spec, spec.model_config.language)
        model = spec.load(select_inference_placement(spec, device_name))
        model.prepare_for_inference()
        return model

    @property
    def lora_names(self) -> list[str]:
        return list(self._adapters)

    def list_models(self) -> list[ModelT]:
        """Return the base model, followed by the model with each loaded adapter."""
        return [variant.model for variant in (self._base, *self._adapters.values())]

    def load_lora_weights(self, lora_path: str | Path, name: str = DEFAULT_ADAPTER_NAME) -> None:
        """Load the adapter in `lora_path` under `name`, replacing any adapter of that name, and activate it."""
        self._register_adapter(TunedDirectory.from_path(lora_path), name)

    def use_lora(self, name: str | None) -> None:
        """Activate the loaded adapter `name`, or the base model for None."""
        self.model = self._get_variant(name).model
        self._active_name = name

    def set_lora_enabled(self, enabled: bool) -> None:
        """Enable or disable the active adapter. While it is disabled, results are exactly those of the base model."""
        if enabled and self._active_name is None:
            raise UserError("No adapter is active. Call load_lora_weights or use_lora first.")
        self.model = self._get_variant(self._active_name if enabled else None).model

    def reset_lora_weights(self) -> None:
        """Unload the active adapter, and activate the base model. Other adapters stay loaded."""
        if self._active_name is not None:
            del self._adapters[self._active_name]
        self.use_lora(None)

    def get_lora_state_dict(self) -> dict[str, Tensor]:
        """Return copies of the active adapter's tensors, under PEFT's names."""
        weights = self._get_variant(self._active_name).adapter_weights
        return {name: tensor.clone() for name, tensor in weights.items()}

    def resolve_language(self, language: str, lora_name: str | None) -> str:
        """Apply the language fallbacks of the adapter `lora_name`, or of the base model for None, to `language`.

        Raise UserError if the result has no token. This method is thread-safe, because it ignores the active adapter.
        """
        resolved_language = self._get_variant(lora_name).language_fallbacks.get(language, language)
        validate_language(self._source.spec, resolved_language)
        return resolved_language

    def _get_variant(self, name: str | None) -> _Variant[ModelT]:
        if name is None:
            return self._base
        if name not in self._adapters:
            suggestion = format_suggestion(name, self._adapters) if self._adapters else ""
            raise UserError(f"No adapter named {name} is loaded. {suggestion}")
        return self._adapters[name]

    def _register_adapter(self, tuned: TunedDirectory, name: str) -> None:
        if tuned.adapter is None:
            raise UserError(f"{tuned.path}: contains a full model, not an adapter. Load it as `base_model`.")
        model_config = self._source.resolve_model_config(tuned)
        validate_language(self._source.spec, model_config.language)
        # The tensors are memory-mapped, and their file can be overwritten while the adapter is in use.
        weights = {key: tensor.clone() for key, tensor in tuned.adapter.weights.items()}
        base_model = self._base.model
        module = replace(tuned.adapter, weights=weights).build_inference_model(base_model.module, model_config.path)
        self._adapters[name] = _Variant(base_model.with_module(module, model_config), weights, tuned.language_fallbacks)
        self.use_lora(name)
