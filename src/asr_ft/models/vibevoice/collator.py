"""VibeVoice's training batches: packed sequences with the latents of both audio encoders."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from asr_ft.models.batch import TrainingSample
from asr_ft.models.speech_llm.collator import PackedBatch, PackingCollator


@dataclass(frozen=True, kw_only=True)
class VibeVoiceBatch(PackedBatch):
    acoustic: Tensor
    """The sampled acoustic latents of all sequences, of shape [frames, acoustic_dim]."""
    semantic: Tensor
    """The semantic latents of all sequences, of shape [frames, semantic_dim]."""


@dataclass(frozen=True)
class VibeVoiceCollator(PackingCollator[VibeVoiceBatch]):
    noise_std: float
    """The standard deviation of the noise scale that is sampled for each clip's acoustic latents."""

    @property
    def batch_class(self) -> type[VibeVoiceBatch]:
        return VibeVoiceBatch

    def collate_features(self, samples: Sequence[TrainingSample]) -> dict[str, Tensor]:
        acoustic_latents = [
            self._sample_acoustic_latents(sample.features["acoustic"], sample.rng) for sample in samples
        ]
        semantic_latents = [sample.features["semantic"] for sample in samples]
        return {"acoustic": torch.cat(acoustic_latents), "semantic": torch.cat(semantic_latents)}

    def _sample_acoustic_latents(self, means: Tensor, rng: np.random.Generator) -> Tensor:
        """Add Gaussian noise to `means` as the upstream model does, with one noise scale for the entire clip."""
        noise = torch.from_numpy(rng.standard_normal(means.shape, np.float32))
        return means + noise * rng.normal(0, self.noise_std)
