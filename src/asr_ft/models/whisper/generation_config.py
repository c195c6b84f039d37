"""Complete the generation config of any Whisper checkpoint, and check that upstream transformers can use it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, WhisperConfig
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.configuration_whisper import NON_SPEECH_TOKENS, NON_SPEECH_TOKENS_MULTI
from transformers.models.whisper.tokenization_whisper import LANGUAGES
from transformers.utils import logging

from asr_ft.errors import UserError
from asr_ft.models.checkpoint import PretrainedFiles

GENERATION_CONFIG = "generation_config.json"
# The ID of <|endoftext|> identifies the vocabulary. English-only tokenizers list the language tokens too.
ENGLISH_EOS_ID = 50256
MULTILINGUAL_EOS_ID = 50257
NON_SPEECH_IDS = {ENGLISH_EOS_ID: NON_SPEECH_TOKENS, MULTILINGUAL_EOS_ID: NON_SPEECH_TOKENS_MULTI}
# OpenAI's limit for the first timestamp: one second.
MAX_INITIAL_TIMESTAMP_INDEX = 50


def read_generation_config(
    files: PretrainedFiles, config: WhisperConfig, vocabulary: Mapping[str, int]
) -> GenerationConfig:
    """Return the generation config in `files`, with defaults added and valid token IDs and alignment heads."""
    eos_id = vocabulary["<|endoftext|>"]
    if (files.directory / GENERATION_CONFIG).is_file():
        settings = files.read_json(GENERATION_CONFIG)
    else:
        settings = _build_default_settings(files.read_config(), vocabulary)
    settings = {key: value for key, value in settings.items() if value is not None}
    # With this flag, transformers discards all of the Whisper-specific keys.
    settings.pop("_from_model_config", None)
    settings.setdefault("is_multilingual", eos_id != ENGLISH_EOS_ID)
    settings.setdefault("max_length", config.max_target_positions)
    settings.setdefault("pad_token_id", eos_id)
    settings.setdefault("bos_token_id", eos_id)
    settings.setdefault("eos_token_id", eos_id)
    # CTranslate2 fails if these are null.
    settings.setdefault("suppress_tokens", [])
    settings.setdefault("begin_suppress_tokens", [])
    settings["decoder_start_token_id"] = vocabulary["<|startoftranscript|>"]
    settings["prev_sot_token_id"] = vocabulary["<|startofprev|>"]
    settings["no_timestamps_token_id"] = vocabulary["<|notimestamps|>"]
    settings["alignment_heads"] = _select_alignment_heads(settings.get("alignment_heads"), config)
    if settings["is_multilingual"]:
        language_tokens = [f"<|{code}|>" for code in LANGUAGES]
        language_ids = {token: vocabulary[token] for token in language_tokens if token in vocabulary}
        settings["lang_to_id"] = settings.get("lang_to_id", {}) | language_ids
        settings["task_to_id"] = {task: vocabulary[f"<|{task}|>"] for task in ("transcribe", "translate")}
    return GenerationConfig(**settings)


def _build_default_settings(raw_config: dict[str, Any], vocabulary: Mapping[str, int]) -> dict[str, Any]:
    """Return OpenAI's decoding settings. Older checkpoints store their suppressed tokens in config.json."""
    eos_id = vocabulary["<|endoftext|>"]
    no_timestamps_id = vocabulary["<|notimestamps|>"]
    suppressed_ids = raw_config.get("suppress_tokens")
    if suppressed_ids is None:
        symbol_ids = [token_id for token_id in NON_SPEECH_IDS.get(eos_id, []) if token_id < eos_id]
        control_ids = range(vocabulary["<|translate|>"], no_timestamps_id)
        suppressed_ids = [*symbol_ids, vocabulary["<|startoftranscript|>"], *control_ids]
    # Without this key, transformers reads it from config.json, which forces English in OpenAI's checkpoints.
    forced_ids = [[1, no_timestamps_id]] if eos_id == ENGLISH_EOS_ID else [[1, None], [2, vocabulary["<|transcribe|>"]]]
    return {
        "suppress_tokens": suppressed_ids,
        # Byte-level BPE encodes a space as Ġ.
        "begin_suppress_tokens": [vocabulary["Ġ"], eos_id],
        "forced_decoder_ids": forced_ids,
        "max_initial_timestamp_index": MAX_INITIAL_TIMESTAMP_INDEX,
    }


def _select_alignment_heads(stored_heads: list[list[int]] | None, config: WhisperConfig) -> list[list[int]]:
    """Return `stored_heads` if all of them exist, or else every head in the upper half of the decoder.

    A list with a nonexistent head was copied from another model, such as the teacher of a distilled model.
    """
    layer_indices = range(config.decoder_layers)
    head_indices = range(config.decoder_attention_heads)
    if stored_heads and all(layer in layer_indices and head in head_indices for layer, head in stored_heads):
        return stored_heads
    return [[layer, head] for layer in layer_indices[len(layer_indices) // 2 :] for head in head_indices]


@torch.no_grad()
def check_upstream_generation(module: Any, directory: Path, is_multilingual: bool) -> None:
    """Raise UserError unless `module.generate` runs with the generation config exactly as `directory` stores it."""
    # The encoder does not depend on the generation config, and is slow in half precision on a CPU.
    encoder_states = torch.zeros(1, module.config.max_source_positions, module.config.d_model)
    language_options = {"language": "en", "task": "transcribe"} if is_multilingual else {}
    completed_config = module.generation_config
    previous_verbosity = logging.get_verbosity()
    try:
        # Whisper's `generate` logs deprecation warnings about its internal calls.
        logging.set_verbosity_error()
        module.generation_config = GenerationConfig.from_pretrained(directory)
        module.generate(
            encoder_outputs=BaseModelOutput(encoder_states.to(module.device, module.dtype)),
            return_timestamps=True,
            force_unique_generate_call=True,
            max_length=8,
            **language_options,
        )
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise UserError(
            f"Upstream transformers cannot generate with the export ({error}), so it is discarded."
        ) from error
    finally:
        module.generation_config = completed_config
        logging.set_verbosity(previous_verbosity)
