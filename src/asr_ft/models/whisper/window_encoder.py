"""Encode windows of audio, and detect their language and whether they have speech."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from asr_ft.audio.decode import Samples
from asr_ft.models.whisper.features import compute_log_mels
from asr_ft.models.whisper.padding_subsampling import PaddingSubsampler, build_encoder_inputs, run_encoder
from asr_ft.models.whisper.prompt import WhisperPromptBuilder


class EncoderOutput(NamedTuple):
    states: Tensor
    key_bias: Tensor | None


@dataclass(frozen=True)
class WindowEncoder:
    module: WhisperForConditionalGeneration
    extractor: WhisperFeatureExtractor
    prompt_builder: WhisperPromptBuilder
    subsampler: PaddingSubsampler

    def compute_mels(self, waveforms: Sequence[Samples], starts_s: Sequence[float]) -> list[Tensor]:
        """Return the features of one window of each of `waveforms`, beginning at the corresponding `starts_s`."""
        sample_rate = self.extractor.sampling_rate
        remaining_waveforms = [
            samples[round(start_s * sample_rate) :] for samples, start_s in zip(waveforms, starts_s, strict=True)
        ]
        return compute_log_mels(self.extractor, remaining_waveforms, self.module.device)

    def encode_mels(self, mels: Sequence[Tensor], subsampler: PaddingSubsampler | None = None) -> EncoderOutput:
        """Run the encoder on `mels`. `subsampler` overrides `self.subsampler`."""
        inputs = build_encoder_inputs(mels, subsampler or self.subsampler).move_to(self.module.device)
        return EncoderOutput(run_encoder(self.module.model.encoder, *inputs), inputs.key_bias)

    def detect_language_and_no_speech(self, sot_states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the language log probabilities, [windows, languages], and the no-speech probabilities, [windows].

        `sot_states` are the decoder's outputs for the start-of-transcript token alone. The languages are in the order
        of `prompt_builder.language_ids`.
        """
        lm_head = self.module.proj_out
        no_speech_probs = lm_head(sot_states).float().softmax(dim=-1)[:, self.prompt_builder.no_speech_id]
        # Similar languages would tie in bfloat16, so their logits are computed in float32.
        language_weights = lm_head.weight[list(self.prompt_builder.language_ids.values())].float()
        language_logits = sot_states.float() @ language_weights.T
        return language_logits.log_softmax(dim=-1).cpu(), no_speech_probs.cpu()

    def compute_language_log_probs(self, waveforms: Sequence[Samples]) -> Tensor:
        """Return the language log probabilities of the first window of each of `waveforms`."""
        states, key_bias = self.encode_mels(self.compute_mels(waveforms, [0] * len(waveforms)))
        input_ids = torch.full((len(states), 1), self.prompt_builder.sot_id, device=self.module.device)
        output = self.module.model.decoder(input_ids, encoder_hidden_states=states, key_bias=key_bias, use_cache=False)
        sot_states = output.last_hidden_state[:, 0]
        language_log_probs, _ = self.detect_language_and_no_speech(sot_states)
        return language_log_probs

    def select_languages(self, language_scores: Tensor) -> list[str]:
        """Return the code of the best language in each row of `language_scores`, [rows, languages]."""
        codes = list(self.prompt_builder.language_ids)
        return [codes[index] for index in language_scores.argmax(dim=1).tolist()]
