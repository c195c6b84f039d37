"""SpecAugment, frequency warping and decoder token masking. They reduce overfitting on a small corpus."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from asr_ft.config.schema import ModelConfig

# The last frames of a mel represent all of its padding, so they are never augmented.
PADDING_FRAMES = 4
FREQUENCY_MASK_COUNT = 2
# A mask of this length is shorter than most phonemes. Longer masks would train the model to hallucinate words.
MAX_TIME_MASK_FRAMES = 8
# The frequency warp and its gain curve are piecewise linear functions with this many knots.
WARP_KNOT_COUNT = 6
# The dynamic range of the log-mel values, which corresponds to 80 dB.
LOG_MEL_RANGE = 2.0


@dataclass(frozen=True)
class SpecAugment:
    """The strength of each augmentation. A value of 0 disables it."""

    frequency_warp: float = 0.0
    time_mask_fraction: float = 0.0
    frequency_mask_fraction: float = 0.0
    token_mask_probability: float = 0.0

    @classmethod
    def from_config(cls, model_config: ModelConfig) -> SpecAugment:
        return cls(
            frequency_warp=model_config.spectrum_bend,
            time_mask_fraction=model_config.time_mask,
            frequency_mask_fraction=model_config.frequency_mask,
            token_mask_probability=model_config.token_mask,
        )

    def augment_mel(self, mel: Tensor, rng: np.random.Generator) -> Tensor:
        """Return `mel` after frequency warping, time masking and frequency masking. The input is not modified."""
        if not (self.frequency_warp or self.time_mask_fraction or self.frequency_mask_fraction):
            return mel
        mel = mel.clone()
        unpadded_mel = mel[:, :-PADDING_FRAMES]
        bin_count, frame_count = unpadded_mel.shape
        if self.frequency_warp:
            unpadded_mel.copy_(
                _warp_frequency(unpadded_mel.float(), self.frequency_warp, rng).clamp(min=float(mel.min()))
            )
        time_mask_count = round(self.time_mask_fraction * frame_count * 2 / (1 + MAX_TIME_MASK_FRAMES))
        for _ in range(time_mask_count):
            start_frame = int(rng.integers(frame_count))
            end_frame = start_frame + int(rng.integers(MAX_TIME_MASK_FRAMES)) + 1
            unpadded_mel[:, start_frame:end_frame] = unpadded_mel.float().mean(dim=1, keepdim=True)
        if self.frequency_mask_fraction:
            max_mask_bins = round(self.frequency_mask_fraction * (bin_count - 1))
            for _ in range(FREQUENCY_MASK_COUNT):
                if mask_bins := int(rng.integers(max_mask_bins + 1)):
                    start_bin = int(rng.integers(bin_count - mask_bins))
                    band = slice(start_bin, start_bin + mask_bins)
                    unpadded_mel[band] = mel[band].float().mean()
        return mel

    def mask_tokens(self, token_ids: list[int], eot_id: int, mask_token_id: int, rng: np.random.Generator) -> list[int]:
        """Replace random text tokens with `mask_token_id`, so that the decoder must rely on the audio.

        IDs >= `eot_id` are special tokens and timestamps, which are never masked.
        """
        if not self.token_mask_probability:
            return token_ids
        return [
            mask_token_id if token_id < eot_id and rng.random() < self.token_mask_probability else token_id
            for token_id in token_ids
        ]


def _warp_frequency(mel: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Shift the bins of `mel` to simulate another speaker, and add a gain curve to simulate another microphone.

    The first and last bins are not shifted.
    """
    bin_count = len(mel)
    bin_indices = np.arange(bin_count)
    knots = np.linspace(0, bin_count - 1, WARP_KNOT_COUNT)
    knot_shifts = strength * bin_count * (rng.uniform(-1, 1) + rng.uniform(-0.5, 0.5, WARP_KNOT_COUNT - 2))
    source_bins = np.interp(bin_indices, knots, knots + np.pad(knot_shifts, 1)).clip(0, bin_count - 1)
    interpolation_matrix = (1 - abs(source_bins[:, None] - bin_indices)).clip(min=0)
    gains = np.interp(bin_indices, knots, rng.normal(0, strength * LOG_MEL_RANGE, WARP_KNOT_COUNT))
    return torch.from_numpy(interpolation_matrix).float() @ mel + torch.from_numpy(gains).float()[:, None]
