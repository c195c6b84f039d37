"""Select the windows of each epoch: sources are sampled by weight, and augmented variants are used in rotation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from asr_ft.data.recording import Recording


@dataclass(frozen=True)
class _SourcePool:
    variant_indices: np.ndarray
    """Indices into `DatasetMixture.windows`, with the shape (window, variant)."""
    samples_per_epoch: int


class DatasetMixture:
    """A weighted mixture of sources.

    Each item of `variant_groups` is a window followed by its augmented copies. `weights` maps a source name to the
    mean number of times that each of its windows is sampled in an epoch, which defaults to 1.
    """

    def __init__(self, variant_groups: Sequence[Sequence[Recording]], weights: Mapping[str, float], seed: int) -> None:
        self.windows: list[Recording] = []
        index_ranges_by_pool: dict[tuple[str, int], list[range]] = {}
        for variants in variant_groups:
            index_range = range(len(self.windows), len(self.windows) + len(variants))
            index_ranges_by_pool.setdefault((variants[0].source, len(variants)), []).append(index_range)
            self.windows += variants
        self._pools = []
        for (source, _), index_ranges in index_ranges_by_pool.items():
            weight = weights.get(source, 1.0)
            variant_indices = np.array(index_ranges)
            if weight % 1:
                # A fractional weight selects a subset in each epoch. Unshuffled, it could all be of one speaker.
                variant_indices = np.random.default_rng(seed).permutation(variant_indices)
            self._pools.append(_SourcePool(variant_indices, max(1, round(weight * len(index_ranges)))))

    @classmethod
    def from_windows(cls, windows: Sequence[Recording]) -> DatasetMixture:
        """Return a mixture that contains each of `windows` once in every epoch."""
        return cls([[window] for window in windows], weights={}, seed=0)

    def get_epoch_indices(self, epoch: int) -> np.ndarray:
        """Return the indices into `windows` for `epoch`. Each source continues where the previous epoch stopped."""
        indices = []
        for pool in self._pools:
            window_count, variant_count = pool.variant_indices.shape
            positions = epoch * pool.samples_per_epoch + np.arange(pool.samples_per_epoch)
            cycle_indices, row_indices = np.divmod(positions, window_count)
            indices.append(pool.variant_indices[row_indices, (cycle_indices + row_indices) % variant_count])
        return np.concatenate(indices)
