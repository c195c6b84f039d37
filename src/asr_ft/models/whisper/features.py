"""Log-mel features without the padding to 30 s. All padding frames are equal, so the last frame represents them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperFeatureExtractor

from asr_ft.audio.decode import Samples
from asr_ft.runtime.compat import compute_whisper_log_mels

FRAMES_PER_S = 100
# A frame is active if its level is at least this fraction of the range from the noise floor to the peak.
ACTIVITY_THRESHOLD_FRACTION = 0.35
NOISE_FLOOR_QUANTILE = 0.1


def compute_log_mels(
    extractor: WhisperFeatureExtractor, waveforms: Sequence[Samples], device: torch.device
) -> list[Tensor]:
    """Return the features [bins, frames] of the first 30 s of each of `waveforms`, on the CPU.

    They are a prefix of the `extractor`'s output. For shorter audio, the prefix ends with a frame of pure padding.
    """
    lengths = [min(len(samples) + 2 * extractor.n_fft, extractor.n_samples) for samples in waveforms]
    padded_waveforms = np.zeros((len(waveforms), max(lengths)), np.float32)
    for row, samples in zip(padded_waveforms, waveforms, strict=True):
        row[: len(samples)] = samples[: len(row)]
    with torch.autocast(device.type, enabled=False):
        mels = compute_whisper_log_mels(extractor, padded_waveforms, str(device) if device.type == "cuda" else "cpu")
    frame_counts = (length // extractor.hop_length for length in lengths)
    return [torch.from_numpy(mel[:, :frame_count]) for mel, frame_count in zip(mels, frame_counts, strict=True)]


def pad_and_stack_mels(mels: Sequence[Tensor], frame_count: int) -> Tensor:
    """Extend each of `mels` to `frame_count` frames by repeating its last frame, and stack them."""
    return torch.stack([F.pad(mel, (0, frame_count - mel.shape[1]), mode="replicate") for mel in mels])


def find_active_span_s(mel: Tensor) -> tuple[float, float]:
    """Return the start and end of the active frames of `mel`. They are the timestamps of a clip that has none."""
    active_indices = _detect_active_frames(mel).nonzero()
    return int(active_indices[0]) / FRAMES_PER_S, (int(active_indices[-1]) + 1) / FRAMES_PER_S


def measure_activity_after_s(mel: Tensor, time_s: float) -> float:
    """Return the total duration of the active frames of `mel` after `time_s`."""
    return int(_detect_active_frames(mel)[round(time_s * FRAMES_PER_S) :].sum()) / FRAMES_PER_S


def _detect_active_frames(mel: Tensor) -> Tensor:
    """Return an energy-based activity mask. A frame's level is the mean of the strongest eighth of its bins."""
    levels = mel.float().topk(mel.shape[0] // 8, dim=0).values.mean(dim=0)
    noise_floor = levels.quantile(NOISE_FLOOR_QUANTILE)
    return levels >= noise_floor + ACTIVITY_THRESHOLD_FRACTION * (levels.max() - noise_floor)
