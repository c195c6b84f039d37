"""Cache the features of training windows, and collate them into batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import DataConfig
from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.augmentation import Augmenter
from asr_ft.data.context_sampling import ContextSampler
from asr_ft.data.corpus import MAX_NON_SPEECH_S
from asr_ft.data.feature_cache import FeatureCache
from asr_ft.data.fingerprints import compute_feature_key
from asr_ft.data.mixture import DatasetMixture
from asr_ft.data.recording import Recording, include_voice_prompts
from asr_ft.models.base import AnyModel
from asr_ft.models.batch import Batch, Collator, TrainingSample
from asr_ft.models.protocols import Splicer
from asr_ft.progress import report_progress
from asr_ft.runtime import distributed

# Each call of `extract_features` receives about this duration of audio, so that it can batch short windows.
EXTRACTION_BATCH_S = 300

type BatchKey = tuple[int, Sequence[int]]
"""An epoch, and the indices of a batch's examples within that epoch."""
type WindowsByKey = dict[str, Recording]
"""Windows by their feature cache keys."""


@dataclass(frozen=True, eq=False)
class CachedFeatureDataset:
    """Maps a BatchKey to its batch, which is identical on every rank, in every worker and after a resume."""

    mixture: DatasetMixture
    get_cache_key: Callable[[Recording], str]
    window_lengths: np.ndarray
    """The sequence length of each of `mixture.windows`."""
    cache: FeatureCache
    collator: Collator[Any]
    seed: int
    context_sampler: ContextSampler | None = None
    splicer: Splicer | None = None
    is_training: bool = False
    _epoch_index_cache: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.get_epoch_indices(0))

    def get_epoch_indices(self, epoch: int) -> np.ndarray:
        """Return the index in `mixture.windows` of each example of `epoch`. Only the last result is cached."""
        if epoch not in self._epoch_index_cache:
            self._epoch_index_cache.clear()
            self._epoch_index_cache[epoch] = self.mixture.get_epoch_indices(epoch)
        return self._epoch_index_cache[epoch]

    def get_epoch_lengths(self, epoch: int) -> list[int]:
        return self.window_lengths[self.get_epoch_indices(epoch)].tolist()

    def count_positions(self, key: BatchKey) -> int:
        """Return the total sequence length of the batch `key`, without loading its features."""
        epoch, example_indices = key
        return int(self.window_lengths[self.get_epoch_indices(epoch)[list(example_indices)]].sum())

    def compute_epoch_duration_s(self, epoch: int) -> float:
        return sum(self.mixture.windows[index].known_duration_s for index in self.get_epoch_indices(epoch))

    def __getitem__(self, key: BatchKey) -> Batch:
        epoch, example_indices = key
        if not example_indices:
            # A rank without examples must still join the step's collectives, so it runs a fully masked example.
            shortest_index = int(np.argmin(self.get_epoch_lengths(epoch)))
            return self[epoch, [shortest_index]].mask_all_labels()
        return self.collator([self._build_sample(epoch, example_index) for example_index in example_indices])

    def _build_sample(self, epoch: int, example_index: int) -> TrainingSample:
        window_indices = self.get_epoch_indices(epoch)
        rng = np.random.default_rng([self.seed, epoch, example_index, 1])
        sample = self._load_sample(window_indices[example_index], rng)
        if self.splicer:
            sample = self.splicer(sample, lambda: self._load_sample(rng.choice(window_indices), rng))
        if self.context_sampler:
            sample = replace(sample, window=self.context_sampler(sample.window, rng, self.collator.can_fit_context))
        return sample

    def _load_sample(self, window_index: int, rng: np.random.Generator) -> TrainingSample:
        window = self.mixture.windows[window_index]
        features = self.cache.read(self.get_cache_key(window))
        prompt_features = self.cache.read(self.get_cache_key(window.voice_prompt)) if window.voice_prompt else None
        return TrainingSample(window, features, rng, prompt_features, self.is_training)


def build_training_mixture(
    model: AnyModel, recordings: Sequence[Recording], augmenter: Augmenter, data_config: DataConfig
) -> DatasetMixture:
    """Split `recordings` into windows, and add augmented copies and non-speech windows. Each is cached separately."""
    windows = model.create_windows(recordings)
    copy_count = data_config.augment_copies if data_config.augment.has_transforms else 0
    variant_groups = []
    for window in windows:
        copies = [augmenter.augment_recording(window, index, model.spec.max_window_s) for index in range(copy_count)]
        variant_groups.append([window, *copies])
    variant_groups += [[window] for window in augmenter.create_non_speech_examples(windows, MAX_NON_SPEECH_S)]
    source_weights = {name: source.weight for name, source in data_config.sources.items()}
    return DatasetMixture(variant_groups, source_weights, data_config.seed)


def build_dataset(
    model: AnyModel,
    mixture: DatasetMixture,
    metadata_by_path: Mapping[Path, AudioMetadata],
    cache: FeatureCache,
    seed: int,
    *,
    context_sampler: ContextSampler | None = None,
    splicer: Splicer | None = None,
    is_training: bool = False,
) -> CachedFeatureDataset:
    """Return the dataset of `mixture`, after adding its missing features to `cache`, sharded by audio file."""
    get_cache_key = partial(compute_feature_key, metadata_by_path=metadata_by_path)
    unique_windows = {get_cache_key(window): window for window in include_voice_prompts(mixture.windows)}
    windows_by_path: dict[Path, WindowsByKey] = {}
    for cache_key, window in unique_windows.items():
        windows_by_path.setdefault(window.audio_path, {})[cache_key] = window
    file_groups = list(windows_by_path.values())

    world_size = distributed.get_world_size()
    rank_groups = file_groups[distributed.get_rank() :: world_size]
    distributed.run_and_all_gather(partial(_populate_cache, cache, model, rank_groups))
    if world_size > 1:
        # Nodes without a shared file system still lack the shards of the other nodes.
        distributed.run_and_all_gather(partial(_populate_cache, cache, model, file_groups))

    collator = model.spec.collator
    window_lengths = np.array([collator.get_sequence_length(window) for window in mixture.windows])
    return CachedFeatureDataset(
        mixture, get_cache_key, window_lengths, cache, collator, seed, context_sampler, splicer, is_training
    )


def _populate_cache(cache: FeatureCache, model: AnyModel, file_groups: Sequence[WindowsByKey]) -> None:
    missing_windows = {key: window for group in file_groups for key, window in group.items() if key not in cache}
    if not missing_windows:
        return
    sample_rate = model.spec.sample_rate
    cache_keys = iter(missing_windows)
    total_s = sum(window.known_duration_s for window in missing_windows.values())
    with report_progress("Caching features", total_s, "audio seconds") as progress:
        waveforms = load_waveforms(list(missing_windows.values()), sample_rate)
        for waveform_batch in _batch_waveforms(waveforms, EXTRACTION_BATCH_S * sample_rate):
            for features in model.extract_features(waveform_batch):
                cache.write(next(cache_keys), features)
            progress.advance(sum(map(len, waveform_batch)) / sample_rate)


def _batch_waveforms(waveforms: Iterable[Samples], min_sample_count: int) -> Iterator[list[Samples]]:
    """Yield consecutive `waveforms` in lists with at least `min_sample_count` samples in total, except the last."""
    batch: list[Samples] = []
    for waveform in waveforms:
        batch.append(waveform)
        if sum(map(len, batch)) >= min_sample_count:
            yield batch
            batch = []
    if batch:
        yield batch
