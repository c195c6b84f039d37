"""The model interface: a ModelSpec needs no weights, and its `load` returns a LoadedModel."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import ModelConfig
from asr_ft.data.feature_cache import Features
from asr_ft.data.issues import ValidationIssue
from asr_ft.data.recording import Recording, Segment
from asr_ft.errors import UserError, format_bullet_list
from asr_ft.models.batch import Batch, Collator, TrainingSample
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.progress import report_progress
from asr_ft.runtime.device import Placement, resolve_dtype

type Task = Literal["asr", "tts"]

FAMILY_SETTINGS = (
    "attn_implementation",
    "frequency_mask",
    "hotword_bonus",
    "padding",
    "quantization",
    "spectrum_bend",
    "splice",
    "time_mask",
    "token_mask",
)
"""The fields of ModelConfig that not every family implements."""
# Published checkpoints store each parameter in at least 16 bits.
MIN_BYTES_PER_PARAMETER = 2
PROBE_DURATION_S = 2


@dataclass(frozen=True)
class ActivationSize:
    """The number of elements that the layer `name` saves for the backward pass of a batch."""

    name: str
    saved_elements: int
    input_elements: int
    """The number of elements that the layer saves under activation checkpointing."""
    mlp_elements: int = 0
    """The part of `saved_elements` that tiling its `mlp` module avoids."""


@dataclass
class IncompatibleKeys:
    """The names of the tensors in which the weight files and config.json disagree."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)

    def format_lines(self) -> list[str]:
        return [f"{kind}: {name}" for kind, names in vars(self).items() for name in sorted(names)]

    def raise_if_any(self, model_name: str) -> None:
        if lines := self.format_lines():
            raise UserError(f"{model_name}: its weights do not match its config.json:{format_bullet_list(lines)}")


class ModelSpec(ABC):
    """A pretrained model's config, tokenizer and collator. Settings and data are validated with it before weights load.

    A spec is immutable after construction. Optional capabilities are the protocols in `protocols.py`.
    """

    task: ClassVar[Task]
    lora_components: ClassVar[dict[str, str]]
    """For each component that can take adapters, a regular expression for the start of its modules' names."""
    frozen_modules: ClassVar[tuple[str, ...]] = ()
    """Name prefixes of the modules that full fine-tuning does not train."""
    unquantized_modules: ClassVar[tuple[str, ...]] = ()
    """Name prefixes of the modules that 4-bit loading skips."""
    export_formats: ClassVar[tuple[str, ...]]
    """The supported export formats. The first is the default."""
    export_shard_bytes: ClassVar[float] = 2e9
    loss_names: ClassVar[tuple[str, ...]]
    mlp_output_module: ClassVar[str]
    """The name of the last linear layer of each MLP."""
    supported_settings: ClassVar[tuple[str, ...]] = ()
    """The FAMILY_SETTINGS that this family implements. The registry rejects a non-default value of any other."""
    float32_devices: ClassVar[tuple[str, ...]] = ()
    """The device types on which half precision produces incorrect results."""

    sample_rate: int
    max_window_s: float
    """The maximum audio duration of one forward pass."""
    collator: Collator[Any]

    def __init__(self, files: PretrainedFiles, model_config: ModelConfig) -> None:
        self.files = files
        self.model_config = model_config

    @property
    @abstractmethod
    def meta_model(self) -> Any:
        """The model's modules, with parameters on the meta device."""

    @property
    @abstractmethod
    def layer_names(self) -> list[str]:
        """The module names of the transformer layers, in execution order."""

    @cached_property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.meta_model.parameters())

    @classmethod
    def resolve_dtype(cls, precision: str, device: torch.device) -> torch.dtype:
        """Return the dtype for `precision`, a value of `model.precision`, on `device`."""
        if device.type not in cls.float32_devices:
            return resolve_dtype(precision, device)
        if precision not in ("auto", "float32"):
            raise UserError(
                f"model.precision={precision}: this model needs float32 on {device.type}. Remove this setting."
            )
        return torch.float32

    def find_tokenizer_directory(self) -> Path:
        """Return the directory of `model_config.tokenizer`, which defaults to the model's directory and commit."""
        name = self.model_config.tokenizer
        return self.files.directory if not name or name == self.files.name else PretrainedFiles(name).directory

    @abstractmethod
    def validate_labels(self, recording: Recording) -> Iterable[ValidationIssue]:
        """Return the reasons why `recording`, which has a duration, cannot be split into training windows."""

    def split_examples(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Split `recordings` into the atomic examples of the held-out split, of scoring and of training."""
        return list(recordings)

    @abstractmethod
    def estimate_activation_sizes(self, lengths: Sequence[int], device: torch.device) -> list[ActivationSize]:
        """Return one entry for each of `layer_names`, for a batch of sequences with these `lengths` on `device`."""

    def estimate_loss_bytes(self, itemsize: int) -> int:
        """Return the memory that computing the loss needs for any batch, with elements of `itemsize` bytes."""
        return 0

    @abstractmethod
    def get_checkpoint_dtype(self) -> torch.dtype:
        """Return the dtype of the stored weights."""

    def to_model_key(self, checkpoint_key: str) -> str:
        """Return the state dict key of the tensor that the weight files store as `checkpoint_key`."""
        return checkpoint_key

    def to_checkpoint_key(self, model_key: str, layout: str) -> str | None:
        """Return the key of `model_key` in the export format `layout`, or None if that format omits the tensor."""
        return model_key

    @abstractmethod
    def save_config_and_processor(self, directory: Path, layout: str) -> None:
        """Write every file of the export format `layout` to `directory`, except the weights."""

    def download_weights(self) -> list[Path]:
        return self.files.fetch_weight_files(expected_bytes=MIN_BYTES_PER_PARAMETER * self.parameter_count)

    def load(self, placement: Placement) -> LoadedModel[Any, Any]:
        """Load the frozen weights directly onto `placement.device`. A missing or unexpected tensor is an error."""
        try:
            weight_paths = self.download_weights()
            with report_progress(f"Loading the weights of {self.files.name}"):
                model = self._load_weights(weight_paths, placement)
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(
                f"{self.files.name}: its weight files are corrupt ({error}). Download them again."
            ) from error
        model.module.requires_grad_(False)
        # PEFT records this name as the adapter's base model.
        model.module.name_or_path = self.model_config.path
        model.module.config.name_or_path = self.model_config.path
        return model

    @abstractmethod
    def _load_weights(self, weight_paths: list[Path], placement: Placement) -> LoadedModel[Any, Any]: ...


@dataclass(frozen=True, eq=False)
class LoadedModel[SpecT: ModelSpec, BatchT: Batch](ABC):
    """A ModelSpec with its weights on a device. The weights are freed with the last reference to it."""

    spec: SpecT
    module: Any
    """The upstream `nn.Module`, whose state dict is never restructured."""
    placement: Placement
    model_config: ModelConfig
    """`spec.model_config`, with the language and the hotword bonus of the adapter in `module`."""

    def with_module(self, module: Any, model_config: ModelConfig | None = None) -> Self:
        """Return a copy that wraps `module`, which has the same architecture and can include an adapter."""
        return replace(self, module=module, model_config=model_config or self.model_config)

    def prepare_for_inference(self) -> None:  # noqa: B027
        """Change the memory layout of freshly loaded weights that will be neither trained nor saved."""

    @abstractmethod
    def create_windows(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Split `recordings` into training windows within the model's length limits."""

    @abstractmethod
    def get_extractor_fingerprint(self) -> str:
        """Return a cache key component that identifies all inputs of `extract_features` except the audio."""

    @abstractmethod
    def extract_features(self, waveforms: Sequence[Samples]) -> list[Features]:
        """Return the frozen front end's output for each of `waveforms`, on the CPU, for the feature cache."""

    @abstractmethod
    def patch_training_kernels(self) -> AbstractContextManager[object]:
        """Return a context in which faster equivalents replace the upstream operations of `module`."""

    @abstractmethod
    def compute_losses(self, batch: BatchT, label_smoothing: float = 0.0) -> dict[str, Tensor]:
        """Return each of `spec.loss_names`, summed over the labels of `batch`. Requires `patch_training_kernels`."""

    @abstractmethod
    def compute_outputs(self, batch: BatchT) -> Tensor:
        """Return the predictions that the loss of `batch` is computed from. Requires `patch_training_kernels`."""

    def compute_probe_outputs(self) -> Tensor:
        """Return the outputs for a fixed noise signal, by which two models can be compared."""
        rng = np.random.default_rng(0)
        segment = Segment("a test", 0.0, float(PROBE_DURATION_S), 0)
        window = Recording(Path(), (segment,), duration_s=float(PROBE_DURATION_S), language="en")
        waveform = rng.uniform(-0.1, 0.1, PROBE_DURATION_S * self.spec.sample_rate).astype(np.float32)
        (features,) = self.extract_features([waveform])
        batch = self.spec.collator([TrainingSample(window, features, rng)])
        with self.patch_training_kernels():
            return self.compute_outputs(batch.move_to(self.placement.device))


type AnyModel = LoadedModel[ModelSpec, Any]


def sum_weighted_losses(losses: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Return the sum of `losses`, each multiplied by its entry in `weights`, which defaults to 1."""
    return torch.stack([loss * weights.get(name, 1.0) for name, loss in losses.items()]).sum()
