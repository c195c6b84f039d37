"""Convert a merged Whisper model to CTranslate2, the inference engine of faster-whisper."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration

from asr_ft.errors import UserError
from asr_ft.runtime.device import is_package_available

FORMAT_NAME = "ct2"
# CTranslate2 quantizes to int8 at load time, if its `compute_type` requests that.
STORAGE_DTYPE = "float16"
MAX_RELATIVE_ERROR = 2e-2
MEL_FRAME_COUNT = 3000


def require_ctranslate2() -> None:
    if not is_package_available("ctranslate2"):
        raise UserError('The ct2 format needs CTranslate2. Install it with: pip install ".[ct2]"')


def convert_to_ct2(merged_directory: Path, output_directory: Path) -> str:
    """Convert the model in `merged_directory`, verify the result, and return a summary for the model card."""
    import ctranslate2

    model = WhisperForConditionalGeneration.from_pretrained(merged_directory, dtype=torch.float32, use_kernels=False)

    class PreloadedConverter(ctranslate2.converters.TransformersConverter):
        def load_model(self, *_: object, **__: object) -> WhisperForConditionalGeneration:
            return model

    feature_shape = (1, model.config.num_mel_bins, MEL_FRAME_COUNT)
    features = np.random.default_rng(0).uniform(-1, 1, feature_shape).astype(np.float32)
    with torch.no_grad():
        expected_output = model.model.encoder(torch.from_numpy(features)).last_hidden_state.numpy()
    PreloadedConverter(str(merged_directory)).convert(str(output_directory), quantization=STORAGE_DTYPE)
    for name in ("tokenizer.json", "preprocessor_config.json"):
        shutil.copy(merged_directory / name, output_directory)

    converted_model = ctranslate2.models.Whisper(str(output_directory), compute_type="float32")
    encoder_output = converted_model.encode(ctranslate2.StorageView.from_array(features))
    _check_generation(converted_model, encoder_output)
    relative_error = np.linalg.norm(np.array(encoder_output) - expected_output) / np.linalg.norm(expected_output)
    # The negation also rejects NaN.
    if not relative_error <= MAX_RELATIVE_ERROR:
        raise UserError(
            f"CTranslate2's encoder outputs differ by {relative_error:.1%} from the merged model's. "
            "The export was discarded."
        )
    return f"In CTranslate2, its encoder's outputs differ by {relative_error:.1e}."


def _check_generation(model: Any, encoder_output: Any) -> None:
    """Call `model` as faster-whisper does. These calls fail if the token lists of the converted config are invalid."""
    prompt = ["<|startoftranscript|>"]
    try:
        if model.is_multilingual:
            language_token, _ = model.detect_language(encoder_output)[0][0]
            prompt += [language_token, "<|transcribe|>"]
        model.generate(encoder_output, [prompt], beam_size=1, max_length=8, suppress_blank=True, suppress_tokens=[-1])
    except (IndexError, RuntimeError, ValueError) as error:
        raise UserError(f"CTranslate2 cannot generate with the export ({error}). The export was discarded.") from error
