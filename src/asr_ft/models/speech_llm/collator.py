"""Training batches of a speech LLM: sequence packing into one row without padding, and label masking of the prompts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from asr_ft.data.recording import Recording
from asr_ft.kernels.cross_entropy import IGNORE_INDEX
from asr_ft.models.batch import Batch, TrainingSample, find_label_indices

SAMPLE_COUNT_FEATURE = "samples"
"""The key under which `extract_features` stores the length of the waveform, which the prompt depends on."""


class PromptFormat(Protocol):
    """The token IDs of a family's prompt and of the response that it is trained to generate."""

    sample_rate: int

    def encode_prompt(self, sample_count: int, context: Sequence[str]) -> list[int]:
        """Return the prompt for `sample_count` audio samples, with one placeholder token for each audio embedding."""

    def encode_target(self, window: Recording) -> list[int]:
        """Return the response for the labels of `window`, ending in the stop token."""


@dataclass(frozen=True, kw_only=True)
class PackedBatch(Batch):
    """Concatenated sequences of shape [1, positions]. A family's subclass adds a field for each audio feature."""

    input_ids: Tensor
    position_ids: Tensor
    """The position IDs, which restart at 0 for each sequence."""


@dataclass(frozen=True)
class PackingCollator[BatchT: PackedBatch](ABC):
    prompt_builder: PromptFormat

    @property
    @abstractmethod
    def batch_class(self) -> type[BatchT]: ...

    @abstractmethod
    def collate_features(self, samples: Sequence[TrainingSample]) -> dict[str, Tensor]:
        """Return the audio fields of `batch_class` for `samples`, concatenated along the frame axis."""

    def get_sequence_length(self, window: Recording) -> int:
        sample_count = round(window.known_duration_s * self.prompt_builder.sample_rate)
        input_ids, _ = self._encode_sequence(window, sample_count)
        return len(input_ids)

    def can_fit_context(self, window: Recording) -> bool:
        return True

    def __call__(self, samples: Sequence[TrainingSample]) -> BatchT:
        packed_input_ids = []
        packed_labels = []
        sequence_lengths = []
        for sample in samples:
            input_ids, labels = self._encode_sequence(sample.window, int(sample.features[SAMPLE_COUNT_FEATURE]))
            packed_input_ids += input_ids
            packed_labels += labels
            sequence_lengths.append(len(input_ids))
        label_tensor = torch.tensor([packed_labels])
        return self.batch_class(
            input_ids=torch.tensor([packed_input_ids]),
            position_ids=torch.cat([torch.arange(length) for length in sequence_lengths])[None],
            labels=label_tensor,
            label_indices=find_label_indices(label_tensor),
            sequence_lengths=tuple(sequence_lengths),
            **self.collate_features(samples),
        )

    def _encode_sequence(self, window: Recording, sample_count: int) -> tuple[list[int], list[int]]:
        """Return the input IDs and the labels of `window`. The label at a position is the token that follows it."""
        prompt_ids = self.prompt_builder.encode_prompt(sample_count, window.context)
        target_ids = self.prompt_builder.encode_target(window)
        # Label masking: the loss covers only the target, whose first token is predicted at the last prompt position.
        labels = [IGNORE_INDEX] * (len(prompt_ids) - 1) + target_ids
        return prompt_ids + target_ids[:-1], labels
