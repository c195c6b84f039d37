"""Average channels to mono without canceling a signal that two of them have in opposite polarity."""

import functools

import numpy as np
from numpy.typing import NDArray

# The similarity of channels a and b is 2ab / (aa + bb): 1 if they are equal, 0 if unrelated, -1 if they cancel.
SIMILARITY_THRESHOLD = 0.6
# Similarity is estimated from about this many points per second.
ANALYSIS_RATE = 1000
# Each point is the difference of two samples this far apart, which attenuates DC offset and mains hum.
DIFFERENCE_LAG_S = 0.0005
# Unrelated channels can appear similar by chance in fewer samples.
MIN_ANALYSIS_SAMPLES = 100
# A change of polarity is crossfaded, because a discontinuity would be audible as a click.
CROSSFADE_S = 0.005


class Downmixer:
    """Downmixes consecutive blocks. A block's polarities depend on that block alone, so seeking reproduces them."""

    def __init__(self, sample_rate: int) -> None:
        # An odd stride, so that tones at round frequencies do not alias to DC.
        self._stride = sample_rate // ANALYSIS_RATE | 1
        self._lag = max(round(DIFFERENCE_LAG_S * sample_rate), 1)
        self._crossfade_samples = round(CROSSFADE_S * sample_rate)
        self._inverted_indices: list[int] | None = None

    def downmix(self, channels: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the mono signal of `channels`, which has the shape (channel, sample)."""
        if len(channels) == 1:
            return channels[0]
        previous_inverted_indices = self._inverted_indices
        differences = channels[:, self._lag :: self._stride] - channels[:, : -self._lag : self._stride]
        inverted_indices = previous_inverted_indices or []
        if differences.shape[1] >= MIN_ANALYSIS_SAMPLES:
            inverted_indices = _find_inverted_channels(differences)
        self._inverted_indices = inverted_indices
        mono = _average_channels(channels, inverted_indices)
        if previous_inverted_indices is not None and previous_inverted_indices != inverted_indices:
            previous_mono = _average_channels(channels[:, : self._crossfade_samples], previous_inverted_indices)
            fade_length = len(previous_mono)
            fade_out = np.linspace(1, 0, fade_length, dtype=np.float32)
            mono[:fade_length] += (previous_mono - mono[:fade_length]) * fade_out
        return mono


def _find_inverted_channels(channels: NDArray[np.float32]) -> list[int]:
    """Return the indices of the `channels` to invert, so that each is in phase with its most similar predecessor."""
    gram_matrix = (channels @ channels.T).tolist()
    inverted_indices: list[int] = []
    for index in range(1, len(gram_matrix)):
        row = gram_matrix[index]
        similarities = [
            2 * row[previous_index] / (row[index] + gram_matrix[previous_index][previous_index] or 1)
            for previous_index in range(index)
        ]
        peak_similarity = max(similarities, key=abs)
        is_reference_inverted = similarities.index(peak_similarity) in inverted_indices
        if abs(peak_similarity) > SIMILARITY_THRESHOLD and (peak_similarity < 0) != is_reference_inverted:
            inverted_indices.append(index)
    return inverted_indices


def _average_channels(channels: NDArray[np.float32], inverted_indices: list[int]) -> NDArray[np.float32]:
    in_phase_channels = (-channel if index in inverted_indices else channel for index, channel in enumerate(channels))
    mono = functools.reduce(np.add, in_phase_channels)
    mono /= np.float32(len(channels))
    return mono
