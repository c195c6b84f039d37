"""The ModelSpec of VoxCPM and VoxCPM2."""

import math
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import peft
import torch
from torch import nn
from transformers import LlamaTokenizerFast, PreTrainedTokenizerFast

from asr_ft.adapters.adapter import Adapter
from asr_ft.config.schema import ModelConfig
from asr_ft.data.issues import ValidationIssue, create_warning
from asr_ft.data.recording import Recording
from asr_ft.data.windowing import extract_utterances
from asr_ft.errors import UserError
from asr_ft.models.base import ActivationSize, IncompatibleKeys
from asr_ft.models.checkpoint import TOKENIZER_FILES, VAE_FORMATS, PretrainedFiles
from asr_ft.models.tokenization import PlainTextTokenizer
from asr_ft.models.tts import TTSSpec
from asr_ft.models.voxcpm import adapter_conversion
from asr_ft.models.voxcpm.collator import VoxCPMCollator
from asr_ft.models.voxcpm.model import VoxCPMModel
from asr_ft.models.voxcpm.modeling import VoxCPMTrainingModel
from asr_ft.models.voxcpm.upstream import build_upstream_model, import_voxcpm_module, is_voxcpm2
from asr_ft.runtime.device import Placement
from asr_ft.runtime.weight_files import open_lazy_tensors

# For each position, a transformer layer saves about this many activations of each size for the backward pass.
SAVED_HIDDEN_TENSOR_COUNT = 18
SAVED_INTERMEDIATE_TENSOR_COUNT = 4


class VoxCPMSpec(TTSSpec):
    lora_components: ClassVar = adapter_conversion.LORA_COMPONENTS
    export_formats = ("voxcpm",)
    # The voxcpm package does not load sharded weights.
    export_shard_bytes = math.inf
    mlp_output_module = "down_proj"
    loss_names = ("diff", "stop")
    # The voxcpm package switches its inputs to float32 on MPS, because half precision distorts the speech.
    float32_devices = ("mps",)

    collator: VoxCPMCollator

    def __init__(self, files: PretrainedFiles, model_config: ModelConfig) -> None:
        super().__init__(files, model_config)
        self.config = files.read_config()
        self.tokenizer_directory = self.find_tokenizer_directory()
        if not any(self.tokenizer_directory.glob("tokenizer.*")):
            raise UserError(
                f"{model_config.path}: contains no tokenizer. Set model.tokenizer or `tokenizer` to the base model."
            )
        plain_text_tokenizer = PlainTextTokenizer(LlamaTokenizerFast.from_pretrained(self.tokenizer_directory))
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain_text_tokenizer.tokenizer)
        # `max_length` determines the size of the KV cache, which the constructor allocates.
        upstream_model = build_upstream_model(self.config, self.tokenizer, device="cpu", max_length=1)
        self._meta_model = VoxCPMTrainingModel(upstream_model)

        default_max_length = type(upstream_model.config).model_fields["max_length"].default
        self.max_length: int = self.config.get("max_length", default_max_length)
        self.supports_audio_only_prompt = is_voxcpm2(upstream_model)
        self.sample_rate = upstream_model.audio_vae.sample_rate
        self.frames_per_patch: int = upstream_model.patch_size
        self.samples_per_patch: int = self.frames_per_patch * upstream_model.chunk_size
        patches_per_s = self.sample_rate / self.samples_per_patch
        self.max_window_s = self.max_length / patches_per_s
        self.collator = VoxCPMCollator(self.tokenizer, upstream_model.text_tokenizer.multichar_tokens, patches_per_s)

    @property
    def meta_model(self) -> Any:
        return self._meta_model

    @cached_property
    def _tokens_per_position(self) -> dict[str, int]:
        """For each transformer in execution order, the tokens that it processes per position of a packed sequence."""
        return {
            "feat_encoder.encoder": self.frames_per_patch + 1,
            "base_lm": 1,
            "residual_lm": 1,
            "feat_decoder.estimator.decoder": 2 * self.frames_per_patch + 3,
        }

    @property
    def layer_names(self) -> list[str]:
        return [
            name for transformer_name in self._tokens_per_position for name in self._get_layer_names(transformer_name)
        ]

    def _get_layer_names(self, transformer_name: str) -> list[str]:
        layer_count = self.meta_model.get_submodule(transformer_name).config.num_hidden_layers
        return [f"{transformer_name}.layers.{index}" for index in range(layer_count)]

    def estimate_activation_sizes(self, lengths: Sequence[int], device: torch.device) -> list[ActivationSize]:
        activation_sizes = []
        for transformer_name, tokens_per_position in self._tokens_per_position.items():
            config = self.meta_model.get_submodule(transformer_name).config
            token_count = tokens_per_position * sum(lengths)
            input_elements = token_count * config.hidden_size
            saved_elements = (
                SAVED_HIDDEN_TENSOR_COUNT * input_elements
                + SAVED_INTERMEDIATE_TENSOR_COUNT * token_count * config.intermediate_size
            )
            for layer_name in self._get_layer_names(transformer_name):
                activation_sizes.append(ActivationSize(layer_name, saved_elements, input_elements))
        return activation_sizes

    def split_examples(self, recordings: Sequence[Recording]) -> list[Recording]:
        return [utterance for recording in recordings for utterance in extract_utterances(recording)]

    def validate_labels(self, recording: Recording) -> Iterator[ValidationIssue]:
        if recording.voice_prompt and not self.supports_audio_only_prompt:
            message = "is trained with ref_audio, which only VoxCPM2 accepts as a voice prompt for synthesis."
            yield create_warning("ref_audio", recording.label_location, message)
        for utterance in extract_utterances(recording):
            sequence_length = self.collator.get_sequence_length(utterance)
            if sequence_length >= self.max_length:
                message = (
                    f"{utterance.known_duration_s:.0f} s of audio and their text take {sequence_length} positions, and "
                    f"VoxCPM's max_length is {self.max_length}. Split the text into segments with timestamps."
                )
                yield ValidationIssue("text", recording.label_location, message)

    def download_vae_weights(self) -> Path:
        (vae_path,) = self.files.fetch_weight_files(formats=VAE_FORMATS)
        return vae_path

    def download_weights(self) -> list[Path]:
        """Download the weights of the VAE too, but return only the paths of the trainable model's."""
        self.download_vae_weights()
        return super().download_weights()

    def _load_weights(self, weight_paths: list[Path], placement: Placement) -> VoxCPMModel:
        # The voxcpm package accepts a device index only for CUDA.
        device_name = str(placement.device) if placement.device.type == "cuda" else placement.device.type
        dtype_name = str(placement.dtype).removeprefix("torch.")
        upstream_model = build_upstream_model(self.config, self.tokenizer, device=device_name, dtype=dtype_name)
        training_model = VoxCPMTrainingModel(upstream_model)
        self._load_strictly(training_model, weight_paths, placement.device, placement.dtype)
        self._load_strictly(upstream_model.audio_vae, [self.download_vae_weights()], placement.device, torch.float32)
        return VoxCPMModel(self, training_model, placement, self.model_config, upstream_model)

    def _load_strictly(
        self, module: nn.Module, weight_paths: list[Path], device: torch.device, dtype: torch.dtype
    ) -> None:
        """Load the frozen weights of `module` from `weight_paths`, whose keys and shapes must match its own."""
        expected_state_dict = module.state_dict()
        state_dict = {key: read_tensor() for key, read_tensor in open_lazy_tensors(weight_paths).items()}
        incompatible_keys = IncompatibleKeys(
            missing=list(expected_state_dict.keys() - state_dict.keys()),
            unexpected=list(state_dict.keys() - expected_state_dict.keys()),
            mismatched=[
                key
                for key in expected_state_dict.keys() & state_dict.keys()
                if expected_state_dict[key].shape != state_dict[key].shape
            ],
        )
        incompatible_keys.raise_if_any(self.files.name)
        module.load_state_dict(state_dict, assign=True)
        module.to(device, dtype).eval().requires_grad_(False)

    def get_checkpoint_dtype(self) -> torch.dtype:
        return import_voxcpm_module("model.utils").get_dtype(self.config.get("dtype", "bfloat16"))

    def save_config_and_processor(self, directory: Path, layout: str) -> None:
        """Copy the original files to `directory`, because the package cannot load a config that it has serialized."""
        tokenizer_paths = [path for pattern in TOKENIZER_FILES for path in self.tokenizer_directory.glob(pattern)]
        for path in (self.files.directory / "config.json", self.download_vae_weights(), *tokenizer_paths):
            shutil.copyfile(path, directory / path.name)

    @staticmethod
    def load_native_adapter(directory: Path) -> Adapter | None:
        return adapter_conversion.load_native_adapter(directory)

    def save_native_adapter(self, directory: Path, adapter: Adapter) -> None:
        if adapter.config.peft_type != peft.PeftType.LORA or adapter.config.use_dora or adapter.reads_base_weights:
            raise UserError(
                f"{adapter.directory}: the voxcpm package supports only standard LoRA. "
                "Omit `adapter_only` to export a merged model."
            )
        adapted_model = adapter.attach_to_placeholder(self.meta_model, self.model_config.path)
        adapter_conversion.save_native_adapter(directory, adapted_model, adapter.config, self.model_config.path)
