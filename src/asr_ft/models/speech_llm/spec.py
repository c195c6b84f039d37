"""The spec of a speech LLM: the module names, activation sizes and logit scale of its decoder."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch

from asr_ft.models.asr import ASRSpec
from asr_ft.models.base import ActivationSize
from asr_ft.models.speech_llm import kernels
from asr_ft.runtime.device import Placement

# The tensors that a decoder layer saves for the backward pass, for each position. Those of the gated MLP have
# `intermediate_size` elements, and Liger's SwiGLU does not save the activation. The others have `hidden_size`.
SAVED_MLP_TENSOR_COUNT = 4
SAVED_FUSED_MLP_TENSOR_COUNT = 3
SAVED_HIDDEN_TENSOR_COUNT = 10


class SpeechLLMSpec(ASRSpec):
    """A decoder-only language model whose prompt holds audio embeddings. `config` has a `text_config`."""

    language_model_name: ClassVar[str] = "model.language_model"
    """The module name of the decoder, without its LM head."""
    mlp_output_module = "down_proj"
    supported_settings = ("attn_implementation", "quantization")

    @property
    def text_config(self) -> Any:
        return self.config.text_config

    @property
    def audio_token_id(self) -> int:
        """The ID of the placeholder token that an audio embedding replaces."""
        return self.config.audio_token_id

    @property
    def logit_scale(self) -> float:
        """The factor between the LM head's output and the logits. Granite's config has its reciprocal."""
        return 1 / getattr(self.text_config, "logits_scaling", 1.0)

    @property
    def layer_names(self) -> list[str]:
        return [f"{self.language_model_name}.layers.{index}" for index in range(self.text_config.num_hidden_layers)]

    @cached_property
    def _has_swiglu(self) -> bool:
        return kernels.is_swiglu(self.text_config, self.meta_model.get_submodule(self.layer_names[0]).mlp)

    def estimate_activation_sizes(self, lengths: Sequence[int], device: torch.device) -> list[ActivationSize]:
        position_count = sum(lengths)
        is_mlp_fused = kernels.has_liger(device) and self._has_swiglu
        mlp_tensor_count = SAVED_FUSED_MLP_TENSOR_COUNT if is_mlp_fused else SAVED_MLP_TENSOR_COUNT
        mlp_elements = position_count * mlp_tensor_count * self.text_config.intermediate_size
        input_elements = position_count * self.text_config.hidden_size
        saved_elements = mlp_elements + SAVED_HIDDEN_TENSOR_COUNT * input_elements
        return [ActivationSize(name, saved_elements, input_elements, mlp_elements) for name in self.layer_names]

    def select_attention_implementation(self, placement: Placement) -> dict[str, str]:
        """Return the decoder's `attn_implementation`. The encoders keep their default, as they may not support it."""
        allows_flash_attn = self.model_config.attn_implementation in ("auto", "flash_attention_2")
        return {"text_config": "flash_attention_2" if allows_flash_attn and placement.has_flash_attn else "sdpa"}
