"""VibeVoice-ASR without its weights: the config and tokenizer of either checkpoint layout, and the export formats."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from transformers import (
    GenerationConfig,
    PreTrainedTokenizerBase,
    Qwen2Tokenizer,
    VibeVoiceAcousticTokenizerFeatureExtractor,
    VibeVoiceAsrConfig,
    VibeVoiceAsrForConditionalGeneration,
    VibeVoiceAsrProcessor,
)

from asr_ft.config.schema import ModelConfig
from asr_ft.data.issues import ValidationIssue
from asr_ft.data.recording import Recording
from asr_ft.data.windowing import cut_into_windows
from asr_ft.errors import UserError
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.models.speech_llm.spec import SpeechLLMSpec
from asr_ft.models.vibevoice import conversion, is_original_config, prompt
from asr_ft.models.vibevoice.collator import VibeVoiceCollator
from asr_ft.models.vibevoice.model import VibeVoiceModel
from asr_ft.runtime.device import Placement

EXPORT_MAX_NEW_TOKENS = 32_768


class VibeVoiceSpec(SpeechLLMSpec):
    module_class = VibeVoiceAsrForConditionalGeneration
    sample_rate = prompt.SAMPLE_RATE
    # The documented limit of 60 minutes plus 1, as in Microsoft's server, so that a small excess causes no split.
    max_window_s = 3660.0
    emits_sound_tags = True
    supports_drafts = True
    lora_components: ClassVar = {
        "language_model": r"model\.language_model\.layers\.",
        "projector": r"model\.multi_modal_projector\.",
    }
    frozen_modules = ("model.acoustic_tokenizer_encoder", "model.semantic_tokenizer_encoder")
    unquantized_modules = (*frozen_modules, "model.multi_modal_projector", "lm_head")
    export_formats = ("hf", "original")
    supports_diarization = True

    def __init__(self, files: PretrainedFiles, model_config: ModelConfig) -> None:
        super().__init__(files, model_config)
        raw_config = files.read_config()
        self.is_original_layout = is_original_config(raw_config)
        tokenizer = self._load_tokenizer()
        self.prompt_builder = prompt.PromptBuilder(tokenizer)
        self.config = self._load_config(raw_config)
        has_audio_token = self.prompt_builder.special_token_ids[prompt.AUDIO_FRAME] == self.audio_token_id
        if not has_audio_token or len(tokenizer) > self.text_config.vocab_size:
            raise UserError(
                f"{model_config.path}: the tokenizer does not match the audio_token_id and vocab_size of config.json. "
                "Check model.tokenizer or `tokenizer`."
            )
        self.processor = self._build_processor(tokenizer)
        self.collator = VibeVoiceCollator(self.prompt_builder, self.config.acoustic_tokenizer_encoder_config.vae_std)

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Load `model_config.tokenizer`, or else the model's tokenizer, or else DEFAULT_TOKENIZER_ID."""
        name = self.model_config.tokenizer
        directory = self.files.directory
        if not name and not (directory / "tokenizer.json").is_file():
            name = conversion.DEFAULT_TOKENIZER_ID
        if name and name != self.files.name:
            try:
                directory = PretrainedFiles(name).directory
            except UserError as error:
                raise UserError(f"Tokenizer {error} The setting is model.tokenizer, or `tokenizer`.") from error
        tokenizer = Qwen2Tokenizer.from_pretrained(directory)
        if missing_tokens := [token for token in prompt.SPECIAL_TOKENS if token not in tokenizer.get_added_vocab()]:
            raise UserError(
                f"{name or directory}: is not a Qwen2.5 tokenizer: {missing_tokens[0]} is missing. "
                f"Set model.tokenizer or `tokenizer` to {conversion.DEFAULT_TOKENIZER_ID}."
            )
        return tokenizer

    def _load_config(self, raw_config: dict[str, Any]) -> VibeVoiceAsrConfig:
        if not self.is_original_layout:
            return VibeVoiceAsrConfig.from_pretrained(self.files.directory)
        config = conversion.convert_config_to_hf(raw_config)
        special_token_ids = self.prompt_builder.special_token_ids
        config.audio_token_id = special_token_ids[prompt.AUDIO_FRAME]
        config.audio_bos_token_id = special_token_ids[prompt.AUDIO_START]
        config.audio_eos_token_id = special_token_ids[prompt.AUDIO_END]
        return config

    def _build_processor(self, tokenizer: PreTrainedTokenizerBase) -> VibeVoiceAsrProcessor:
        processor_config, _ = VibeVoiceAsrProcessor.get_processor_dict(self.files.directory)
        extractor = VibeVoiceAcousticTokenizerFeatureExtractor(**processor_config.get("feature_extractor", {}))
        chat_template = prompt.select_chat_template(processor_config.get("chat_template"))
        return VibeVoiceAsrProcessor(extractor, tokenizer, chat_template)

    def _load_weights(self, weight_paths: list[Path], placement: Placement) -> VibeVoiceModel:
        state_dict = conversion.load_converted_state_dict(weight_paths) if self.is_original_layout else None
        module = self._load_module(weight_paths, placement, self.select_attention_implementation(placement), state_dict)
        return VibeVoiceModel(self, module, placement, self.model_config)

    def validate_labels(self, recording: Recording) -> Iterator[ValidationIssue]:
        for window in cut_into_windows(recording, self.max_window_s):
            if window.known_duration_s > self.max_window_s:
                message = (
                    f"{window.known_duration_s / 60:.0f} minutes have no gap between segments, and VibeVoice "
                    f"accepts at most {self.max_window_s / 60:.0f}. Provide the text as timed segments."
                )
                yield ValidationIssue("text", recording.label_location, message)

    def to_model_key(self, checkpoint_key: str) -> str:
        if self.is_original_layout:
            return conversion.convert_key_to_hf(checkpoint_key)
        key = checkpoint_key.replace("language_model.lm_head", "lm_head")
        key = key.replace("language_model.model", "language_model")
        return key if key.startswith(("model.", "lm_head.")) else f"model.{key}"

    def to_checkpoint_key(self, model_key: str, layout: str) -> str | None:
        if layout == "original":
            return conversion.convert_key_to_original(model_key)
        if model_key.startswith(conversion.UNUSED_KEY_PREFIX):
            return None
        key = model_key.removeprefix("model.").replace("language_model", "language_model.model")
        return key.replace("lm_head", "language_model.lm_head")

    def save_config_and_processor(self, directory: Path, layout: str) -> None:
        self.processor.save_pretrained(directory)
        if layout == "original":
            # This file would override the template that Microsoft's generator writes to tokenizer_config.json.
            (directory / "chat_template.jinja").unlink(missing_ok=True)
            self._save_original_config(directory)
        else:
            self._save_hf_config(directory)

    def _save_original_config(self, directory: Path) -> None:
        if self.is_original_layout:
            raw_config = self.files.read_config()
        else:
            raw_config = conversion.convert_config_to_original(self.config)
        raw_config = raw_config | {"architectures": [conversion.ORIGINAL_ARCHITECTURE]}
        (directory / "config.json").write_text(json.dumps(raw_config, indent=2))

    def _save_hf_config(self, directory: Path) -> None:
        config = copy.deepcopy(self.config)
        config.architectures = [self.module_class.__name__]
        config.save_pretrained(directory)
        eos_token_id = self.prompt_builder.special_token_ids[prompt.EOS_TOKEN]
        generation_config = GenerationConfig(
            eos_token_id=eos_token_id, pad_token_id=eos_token_id, max_new_tokens=EXPORT_MAX_NEW_TOKENS
        )
        generation_config.save_pretrained(directory)
