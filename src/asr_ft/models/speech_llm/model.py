"""A loaded speech LLM: the merge of audio and text embeddings and the packed training forward pass."""

from abc import abstractmethod
from collections.abc import Generator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from asr_ft.audio.decode import Samples
from asr_ft.data.feature_cache import Features
from asr_ft.models.asr import ASRModel
from asr_ft.models.speech_llm import kernels
from asr_ft.models.speech_llm.attention import build_varlen_kwargs
from asr_ft.models.speech_llm.collator import PackedBatch
from asr_ft.models.speech_llm.fused_step import can_fuse, stack_projection_weights
from asr_ft.models.speech_llm.runner import SpeechLLMRunner
from asr_ft.models.speech_llm.spec import SpeechLLMSpec


class SpeechLLM[SpecT: SpeechLLMSpec, BatchT: PackedBatch](ASRModel[SpecT, BatchT]):
    @property
    def language_model(self) -> Any:
        return self.module.get_submodule(self.spec.language_model_name)

    @abstractmethod
    def project_audio(self, features: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return one embedding for each audio placeholder, after moving `features` to `device` and `dtype`.

        `features` is an output of `extract_features`, or the tensors of a batch, which have the same names.
        """

    def build_input_embeddings(self, input_ids: Tensor, features: Mapping[str, Tensor]) -> Tensor:
        """Return the embeddings of `input_ids`, in which the projected `features` replace the audio placeholders."""
        text_embeddings = self.module.get_input_embeddings()(input_ids)
        audio_embeddings = self.project_audio(features, text_embeddings.device, text_embeddings.dtype)
        is_audio = (input_ids == self.spec.audio_token_id)[..., None]
        return text_embeddings.masked_scatter(is_audio, audio_embeddings.to(text_embeddings.dtype))

    def patch_training_kernels(self) -> AbstractContextManager[object]:
        return kernels.patch_training_kernels(self.language_model, self.placement.device)

    def compute_hidden_states(self, batch: BatchT) -> Tensor:
        embeddings = self.build_input_embeddings(batch.input_ids, batch.get_tensors())
        hidden_states = self.language_model(
            inputs_embeds=embeddings,
            position_ids=batch.position_ids,
            use_cache=False,
            **build_varlen_kwargs(batch.sequence_lengths, embeddings.device),
        ).last_hidden_state
        # The LM head is linear, so scaling its input scales the logits, which the chunked loss never returns.
        logit_scale = self.spec.logit_scale
        return hidden_states if logit_scale == 1 else hidden_states * logit_scale

    def prepare_for_inference(self) -> None:
        if can_fuse(self.language_model):
            stack_projection_weights(self.language_model)

    def create_runner(self) -> SpeechLLMRunner:
        return SpeechLLMRunner(self)

    def extract_features_in_steps(self, waveform: Samples) -> Generator[None, None, Features]:
        """Return the features of a long `waveform`. The engine serves other requests at each yield."""
        yield
        return self.extract_features([waveform])[0]
