"""A test-only speech LLM over a tiny Granite Speech model, whose decoder has four scales that Qwen2 lacks."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers import GraniteSpeechConfig, GraniteSpeechForConditionalGeneration

from asr_ft.models.speech_llm.collator import SAMPLE_COUNT_FEATURE, PackedBatch, PackingCollator
from asr_ft.models.speech_llm.model import SpeechLLM
from asr_ft.models.speech_llm.spec import SpeechLLMSpec

SAMPLE_RATE = 16_000
# Each frame of raw samples replaces a frame of log-mel features.
FRAME_SAMPLES = 160
# The projector maps each window of frames to a fixed number of embeddings.
WINDOW_FRAMES = 15
WINDOW_EMBEDDINGS = 3
# The IDs below these are bytes.
AUDIO_TOKEN_ID = 256
EOS_TOKEN_ID = 257
MULTIPLIERS = {
    "attention_multiplier": 0.6,
    "logits_scaling": 3.0,
    "embedding_multiplier": 2.5,
    "residual_multiplier": 0.7,
}


def write_model(directory):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    text_config = {"model_type": "granite", "num_hidden_layers": 2, "num_key_value_heads": 2, "vocab_size": 258}
    encoder_config = {"input_dim": FRAME_SAMPLES, "num_layers": 2, "hidden_dim": 32, "num_heads": 2, "dim_head": 16}
    projector_config = {"model_type": "blip_2_qformer", "num_hidden_layers": 1, "encoder_hidden_size": 32}
    config = GraniteSpeechConfig(
        text_config=text_config | sizes | MULTIPLIERS,
        encoder_config=encoder_config,
        projector_config=projector_config | sizes,
        audio_token_index=AUDIO_TOKEN_ID,
        window_size=WINDOW_FRAMES,
        downsample_rate=WINDOW_FRAMES // WINDOW_EMBEDDINGS,
        has_lora_adapter=False,
    )
    torch.manual_seed(0)
    module = GraniteSpeechForConditionalGeneration(config)
    # With the default initialization, attention is nearly uniform at any scale.
    for parameter in module.parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
    module.save_pretrained(directory)


def count_windows(sample_count):
    return math.ceil(sample_count / (WINDOW_FRAMES * FRAME_SAMPLES))


def split_into_frames(waveform):
    """Return the encoder's input, of shape [1, frames, FRAME_SAMPLES], padded to complete projector windows."""
    padding = -len(waveform) % (WINDOW_FRAMES * FRAME_SAMPLES)
    return F.pad(torch.from_numpy(waveform), (0, padding)).view(1, -1, FRAME_SAMPLES)


class BytePromptBuilder:
    sample_rate = SAMPLE_RATE

    def encode_prompt(self, sample_count, context):
        audio_ids = [AUDIO_TOKEN_ID] * (WINDOW_EMBEDDINGS * count_windows(sample_count))
        return [*" ".join(context).encode(), *audio_ids, *b"transcript:"]

    def encode_target(self, window):
        return [*window.text.encode(), EOS_TOKEN_ID]


@dataclass(frozen=True, kw_only=True)
class GraniteBatch(PackedBatch):
    encoder_states: torch.Tensor


class GraniteCollator(PackingCollator):
    batch_class = GraniteBatch

    def collate_features(self, samples):
        return {"encoder_states": torch.cat([sample.features["encoder_states"] for sample in samples])}


class GraniteModel(SpeechLLM):
    @torch.no_grad()
    def extract_features(self, waveforms):
        return [
            {
                "encoder_states": self.module.model.encoder(split_into_frames(waveform)).last_hidden_state[0],
                SAMPLE_COUNT_FEATURE: torch.tensor(len(waveform)),
            }
            for waveform in waveforms
        ]

    def project_audio(self, features, device, dtype):
        return self.module.model.projector(features["encoder_states"].to(device, dtype)[None])[0]

    def create_windows(self, recordings):
        return list(recordings)

    def get_extractor_fingerprint(self):
        return f"granite encoder states {self.spec.files.name}"

    def create_task(self, runner, task_input):
        raise NotImplementedError("The contract tests call the runner directly.")


class GraniteSpec(SpeechLLMSpec):
    module_class = GraniteSpeechForConditionalGeneration
    sample_rate = SAMPLE_RATE
    frozen_modules = ("model.encoder",)

    def __init__(self, files, model_config):
        super().__init__(files, model_config)
        self.config = GraniteSpeechConfig.from_pretrained(files.directory)
        self.prompt_builder = BytePromptBuilder()
        self.collator = GraniteCollator(self.prompt_builder)

    def validate_labels(self, recording):
        return []

    def save_config_and_processor(self, directory, layout):
        self.config.save_pretrained(directory)

    def _load_weights(self, weight_paths, placement):
        module = self._load_module(weight_paths, placement, self.select_attention_implementation(placement))
        return GraniteModel(self, module, placement, self.model_config)
