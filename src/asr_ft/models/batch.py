"""The typed input of a training step, and the samples that it is collated from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from asr_ft.data.feature_cache import Features
from asr_ft.data.recording import Recording
from asr_ft.kernels.cross_entropy import IGNORE_INDEX


@dataclass(frozen=True)
class TrainingSample:
    """One sampled occurrence of a training window. All of its randomness comes from `rng`, which is not shared."""

    window: Recording
    features: Features
    rng: np.random.Generator
    voice_prompt_features: Features | None = None
    is_training: bool = False


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The fields that training reads. Each family's subclass adds its model's inputs."""

    labels: Tensor
    """The target at each position. Label masking sets prompt and padding positions to IGNORE_INDEX."""
    label_indices: Tensor | None
    """`find_label_indices(labels)`, or None in a batch whose shapes must not depend on its labels."""
    sequence_lengths: tuple[int, ...]
    """The position count of each sample, for the memory planner and for packed attention."""

    @property
    def label_count(self) -> int:
        return len(find_label_indices(self.labels) if self.label_indices is None else self.label_indices)

    def get_tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: function(tensor) for name, tensor in self.get_tensors().items()}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def move_to(self, device: torch.device) -> Self:
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> Self:
        """Return a copy in pinned memory. The DataLoader calls this method by name."""
        return self.map_tensors(Tensor.pin_memory)

    def mask_all_labels(self) -> Self:
        """Return a copy that contributes no loss."""
        labels = torch.full_like(self.labels, IGNORE_INDEX)
        return replace(self, labels=labels, label_indices=find_label_indices(labels))


def find_label_indices(labels: Tensor) -> Tensor:
    """Return the flat indices of the unmasked `labels`. Computing them in the collator avoids a GPU synchronization."""
    return (labels.flatten() != IGNORE_INDEX).nonzero().flatten()


class Collator[BatchT: Batch](Protocol):
    """Build the prompts and labels of a batch. A collator runs in dataloader workers, so it has no model weights."""

    def get_sequence_length(self, window: Recording) -> int:
        """Return the number of positions that `window` occupies in a batch."""

    def can_fit_context(self, window: Recording) -> bool:
        """Return whether all of `window.context` fits within the prompt's token limit."""

    def __call__(self, samples: Sequence[TrainingSample]) -> BatchT: ...
