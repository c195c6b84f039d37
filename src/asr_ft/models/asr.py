"""The base classes of the ASR families: a transformers model with a language modeling head."""

import math
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from asr_ft.errors import UserError
from asr_ft.kernels.cross_entropy import CHUNK_POSITIONS, compute_chunked_cross_entropy
from asr_ft.models.base import IncompatibleKeys, LoadedModel, ModelSpec
from asr_ft.models.batch import Batch
from asr_ft.models.task import ASRRunner, TaskInput, TranscriptionTask
from asr_ft.runtime.compat import import_bitsandbytes
from asr_ft.runtime.device import Placement
from asr_ft.runtime.patching import patch_forward
from asr_ft.runtime.weight_files import load_state_dict


class ASRSpec(ModelSpec):
    task = "asr"
    loss_names = ("text",)
    max_chunk_s: ClassVar[float] = math.inf
    """Longer audio is split at pauses, and its chunks are transcribed in batches."""
    emits_sound_tags: ClassVar[bool] = False
    """Whether the model tags non-speech itself, as in `[Music]`. The VAD then leaves its audio unmodified."""
    supports_drafts: ClassVar[bool] = False
    """Whether decoding can use another model's transcript as a draft."""
    supports_diarization: ClassVar[bool]
    module_class: ClassVar[type[PreTrainedModel]]

    config: PreTrainedConfig
    processor: ProcessorMixin

    @cached_property
    def meta_model(self) -> PreTrainedModel:
        with torch.device("meta"):
            return self.module_class(self.config)

    def estimate_loss_bytes(self, itemsize: int) -> int:
        """Return the size of one chunk of logits, which has one copy in the compute dtype and two in float32."""
        vocabulary_size = self.meta_model.get_output_embeddings().out_features
        return CHUNK_POSITIONS * vocabulary_size * (itemsize + 2 * torch.float32.itemsize)

    def get_checkpoint_dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    def load(self, placement: Placement) -> AnyASRModel:
        if self.model_config.attn_implementation == "flash_attention_2" and not placement.has_flash_attn:
            raise UserError(
                "model.attn_implementation=flash_attention_2 needs a GPU from Ampere on, half precision, and a build "
                'of FlashAttention 2 for this torch (pip install ".[flash-attn]"). Unset it to use SDPA.'
            )
        model = super().load(placement)
        assert isinstance(model, ASRModel)
        return model

    def _load_module(
        self,
        weight_paths: list[Path],
        placement: Placement,
        attn_implementation: str | dict[str, str],
        state_dict: dict[str, Tensor] | None = None,
    ) -> PreTrainedModel:
        """Load `module_class` strictly from `weight_paths`, or from `state_dict` if their keys needed converting."""
        if state_dict is None:
            _validate_weight_files(weight_paths)
            source_kwargs = {"use_safetensors": weight_paths[0].suffix == ".safetensors", "weights_only": True}
        else:
            source_kwargs = {"state_dict": state_dict}  # type: ignore[dict-item]
        module, loading_info = self.module_class.from_pretrained(
            weight_paths[0].parent if state_dict is None else None,
            **source_kwargs,
            config=self.config,
            dtype=placement.dtype,
            device_map={"": placement.device},
            attn_implementation=attn_implementation,
            quantization_config=self._build_quantization_config(placement),
            # On a GPU, transformers would otherwise download kernels from the hub and run them.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        incompatible_keys = IncompatibleKeys(
            missing=list(loading_info["missing_keys"]),
            unexpected=list(loading_info["unexpected_keys"]),
            mismatched=[name for name, *_ in loading_info["mismatched_keys"]],
        )
        incompatible_keys.raise_if_any(self.files.name)
        return module

    def _build_quantization_config(self, placement: Placement) -> BitsAndBytesConfig | None:
        if not placement.load_in_4bit:
            return None
        import_bitsandbytes()
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=placement.dtype,
            llm_int8_skip_modules=list(self.unquantized_modules),
        )


def _validate_weight_files(weight_paths: list[Path]) -> None:
    is_safetensors = weight_paths[0].suffix == ".safetensors"
    index_name = "model.safetensors.index.json" if is_safetensors else "pytorch_model.bin.index.json"
    if len(weight_paths) > 1 and not (weight_paths[0].parent / index_name).is_file():
        raise FileNotFoundError(f"{index_name} is missing")
    if not is_safetensors:
        # For a corrupt or unsafe pickle, transformers' error names neither the file nor a safe remedy.
        for path in weight_paths:
            load_state_dict(path)


class ASRModel[SpecT: ASRSpec, BatchT: Batch](LoadedModel[SpecT, BatchT]):
    @abstractmethod
    def create_runner(self) -> ASRRunner:
        """Return a runner with an empty KV cache. It is valid until the weights change."""

    @abstractmethod
    def create_task(self, runner: ASRRunner, task_input: TaskInput) -> TranscriptionTask[Any]:
        """Return the state machine that transcribes `task_input` with requests to `runner`."""

    @abstractmethod
    def compute_hidden_states(self, batch: BatchT) -> Tensor:
        """Return the LM head's input, with any logit scale applied. Its shape is [*batch.labels.shape, hidden_size]."""

    def get_lm_head(self) -> nn.Linear:
        return self.module.get_output_embeddings()

    def compute_losses(self, batch: BatchT, label_smoothing: float = 0.0) -> dict[str, Tensor]:
        hidden_states = self.compute_hidden_states(batch).flatten(0, 1)
        labels = batch.labels.flatten()
        if batch.label_indices is not None:
            hidden_states = hidden_states.index_select(0, batch.label_indices)
            labels = labels.index_select(0, batch.label_indices)
        lm_head = self.get_lm_head()

        def compute_cross_entropy(head_input: Tensor) -> Tensor:
            return compute_chunked_cross_entropy(head_input, lm_head.weight, labels, label_smoothing)

        # The loss runs as the head's forward pass, because that is when FSDP gathers its weight.
        with patch_forward(lm_head, compute_cross_entropy):
            return {"text": lm_head(hidden_states)}

    def compute_outputs(self, batch: BatchT) -> Tensor:
        return self.get_lm_head()(self.compute_hidden_states(batch))


type AnyASRModel = ASRModel[ASRSpec, Any]
