"""The spec of Whisper: its config, tokenizer, collator and activation sizes, none of which need the weights."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from transformers import (
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
    WhisperTokenizer,
)

from asr_ft.config.schema import ModelConfig
from asr_ft.data.issues import ValidationIssue
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.models.asr import ASRSpec
from asr_ft.models.base import FAMILY_SETTINGS, ActivationSize
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.models.whisper.attention import BIASED_ATTENTION, MAX_MATERIALIZED_LENGTH, register_biased_attention
from asr_ft.models.whisper.collator import WhisperBatch, WhisperCollator, pad_to_bucket_shape
from asr_ft.models.whisper.generation_config import GENERATION_CONFIG, read_generation_config
from asr_ft.models.whisper.label_length import WINDOW_S, LabelLengthValidator
from asr_ft.models.whisper.model import WhisperModel
from asr_ft.models.whisper.padding_subsampling import FULL_PADDING, INFERENCE_SUBSAMPLER, TRAINING_SUBSAMPLER
from asr_ft.models.whisper.prompt import WhisperPromptBuilder
from asr_ft.models.whisper.spec_augment import SpecAugment
from asr_ft.models.whisper.word_splicing import MAX_LENGTH_FACTOR
from asr_ft.runtime.device import Placement

# A conservative bound for the memory planner. Typical speech has about 12 encoder positions per token.
MIN_POSITIONS_PER_TOKEN = 3


class WhisperSpec(ASRSpec):
    """Implements SupportsLanguageTokens and SupportsStaticShapes."""

    module_class = WhisperForConditionalGeneration
    sample_rate = 16_000
    max_window_s = WINDOW_S
    max_chunk_s = WINDOW_S
    lora_components: ClassVar = {
        "encoder": r"model\.encoder\.layers\.",
        "decoder": r"model\.decoder\.layers\.\d+\.(self_attn|fc)",
        "cross_attention": r"model\.decoder\.layers\.\d+\.encoder_attn\.",
    }
    frozen_modules = ("model.encoder.embed_positions",)
    unquantized_modules = ("proj_out",)
    export_formats = ("hf", "ct2")
    mlp_output_module = "fc2"
    supports_diarization = False
    supported_settings = FAMILY_SETTINGS

    def __init__(self, files: PretrainedFiles, model_config: ModelConfig) -> None:
        super().__init__(files, model_config)
        self.config = WhisperConfig.from_pretrained(files.directory)
        tokenizer = WhisperTokenizer.from_pretrained(self.find_tokenizer_directory())
        vocabulary = tokenizer.get_vocab()
        if "<|notimestamps|>" not in vocabulary:
            raise UserError(
                f"{model_config.tokenizer or model_config.path}: contains no Whisper tokenizer. "
                "Set model.tokenizer or `tokenizer` to the original Whisper model of the same size."
            )
        self.extractor = WhisperFeatureExtractor(feature_size=self.config.num_mel_bins)
        self.processor = WhisperProcessor(self.extractor, tokenizer)
        self.generation_config = read_generation_config(files, self.config, vocabulary)
        self.prompt_builder = WhisperPromptBuilder(tokenizer, self.generation_config, self.config.max_target_positions)
        self.label_validator = LabelLengthValidator(
            self.prompt_builder.tokenizer.encode, self.prompt_builder.max_length
        )
        # Padding subsampling needs a key bias, which only BIASED_ATTENTION applies.
        subsamples_padding = model_config.padding == "thinned" and model_config.attn_implementation == "auto"
        self.inference_subsampler = INFERENCE_SUBSAMPLER if subsamples_padding else FULL_PADDING
        self.collator = WhisperCollator(
            self.prompt_builder,
            TRAINING_SUBSAMPLER if subsamples_padding else FULL_PADDING,
            SpecAugment.from_config(model_config),
            MAX_LENGTH_FACTOR if model_config.splice else 1.0,
        )

    @property
    def layer_names(self) -> list[str]:
        encoder_names = [f"model.encoder.layers.{index}" for index in range(self.config.encoder_layers)]
        decoder_names = [f"model.decoder.layers.{index}" for index in range(self.config.decoder_layers)]
        return encoder_names + decoder_names

    def validate_language(self, language: str) -> None:
        self.prompt_builder.resolve_language_code(language)

    def validate_labels(self, recording: Recording) -> Iterable[ValidationIssue]:
        return self.label_validator.validate_recording(recording)

    def pad_to_static_shape(self, batch: WhisperBatch) -> WhisperBatch:
        return pad_to_bucket_shape(batch, self.prompt_builder.max_length)

    def estimate_activation_sizes(self, lengths: Sequence[int], device: torch.device) -> list[ActivationSize]:
        config = self.config
        hidden_size = config.d_model
        max_length = max(lengths)
        position_count = len(lengths) * max_length
        token_count = len(lengths) * min(config.max_target_positions, max_length // MIN_POSITIONS_PER_TOKEN)

        elements_per_position = 8 * hidden_size + 2 * config.encoder_ffn_dim
        if device.type == "cpu":
            # On a CPU, the attention weights are materialized and saved for the backward pass.
            elements_per_position += config.encoder_attention_heads * min(max_length, MAX_MATERIALIZED_LENGTH)
        encoder_size = ActivationSize("", position_count * elements_per_position, position_count * hidden_size)

        cross_attention_elements = position_count * 2 * hidden_size
        decoder_elements = token_count * (13 * hidden_size + 2 * config.decoder_ffn_dim) + cross_attention_elements
        decoder_size = ActivationSize("", decoder_elements, token_count * hidden_size)

        sizes = [encoder_size] * config.encoder_layers + [decoder_size] * config.decoder_layers
        return [replace(size, name=name) for size, name in zip(sizes, self.layer_names, strict=True)]

    def save_config_and_processor(self, directory: Path, layout: str) -> None:
        # `save_pretrained` would reject harmless settings, such as a temperature without sampling.
        self.generation_config.to_json_file(directory / GENERATION_CONFIG)
        # The extractor is also saved separately, because faster-whisper reads its file.
        for component in (self.config, self.processor, self.extractor):
            component.save_pretrained(directory)

    def _load_weights(self, weight_paths: list[Path], placement: Placement) -> WhisperModel:
        register_biased_attention()
        attn_implementation = self.model_config.attn_implementation.replace("auto", BIASED_ATTENTION)
        module = self._load_module(weight_paths, placement, attn_implementation)
        module.generation_config = copy.deepcopy(self.generation_config)
        return WhisperModel(self, module, placement, self.model_config)
