"""Load the batches of this rank in the order of the batch schedule."""

import itertools
import logging
import math
import signal
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from asr_ft.config.schema import DataConfig
from asr_ft.data.augmentation import Augmenter
from asr_ft.data.batch_sampler import BatchLimits, StepBatches, plan_epochs
from asr_ft.data.context_sampling import ContextSampler
from asr_ft.data.corpus import Corpus
from asr_ft.data.feature_cache import FeatureCache
from asr_ft.data.mixture import DatasetMixture
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.files import get_cache_directory
from asr_ft.models.base import AnyModel
from asr_ft.models.batch import Batch
from asr_ft.models.protocols import SupportsWordSplicing
from asr_ft.training.checkpointing import TERMINATION_SIGNALS
from asr_ft.training.dataset import BatchKey, CachedFeatureDataset, build_dataset, build_training_mixture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ErrorReturningDataset:
    """Returns a UserError as a value. If a worker raised it, the DataLoader would add a traceback to its message."""

    dataset: CachedFeatureDataset

    def __getitem__(self, key: BatchKey) -> Batch | UserError:
        try:
            return self.dataset[key]
        except UserError as error:
            return error


def _ignore_termination_signals(worker_id: int) -> None:
    """Keep a worker alive until the checkpoint is saved. A job scheduler signals the entire process group."""
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


class BatchLoader:
    """The part of the DataLoader interface that the Trainer uses. `epoch_plans` holds the batches of all ranks."""

    def __init__(
        self, dataset: CachedFeatureDataset, epoch_plans: list[list[StepBatches]], args: TrainingArguments
    ) -> None:
        self.dataset = dataset
        self.epoch_plans = epoch_plans
        self._args = args
        self._epoch = 0
        self._skip_batch_count = 0
        self._stream: Generator[Batch] | None = None
        self._next_stream_epoch = 0

    @classmethod
    def create_train_loader(
        cls, dataset: CachedFeatureDataset, args: TrainingArguments, max_tokens: int | None
    ) -> Self:
        batches_per_step = args.world_size * args.gradient_accumulation_steps
        limits = BatchLimits(batches_per_step, args.per_device_train_batch_size, max_tokens)
        epoch_count = math.ceil(args.num_train_epochs)
        if args.max_steps > 0:
            (first_plan,) = plan_epochs([dataset.get_epoch_lengths(0)], limits, dataset.seed)
            epoch_count = math.ceil(args.max_steps / len(first_plan))
        epoch_lengths = map(dataset.get_epoch_lengths, range(epoch_count))
        return cls(dataset, plan_epochs(epoch_lengths, limits, dataset.seed), args)

    @classmethod
    def create_eval_loader(cls, dataset: CachedFeatureDataset, args: TrainingArguments, max_tokens: int | None) -> Self:
        limits = BatchLimits(args.world_size, args.per_device_eval_batch_size, max_tokens)
        return cls(dataset, plan_epochs([dataset.get_epoch_lengths(0)], limits, dataset.seed), args)

    def get_largest_batch(self) -> Batch:
        """Return the batch with the most positions, over all epochs and ranks."""
        keys = (
            (epoch, example_indices)
            for epoch, plan in enumerate(self.epoch_plans)
            for step in plan
            for example_indices in step
            if example_indices
        )
        return self.dataset[max(keys, key=self.dataset.count_positions)]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def skip_batches(self, batch_count: int) -> None:
        """Omit the first `batch_count` batches of the next iteration, to resume in the middle of an epoch."""
        self._skip_batch_count = batch_count

    def close(self) -> None:
        """Shut down the workers, which ignore termination signals."""
        if self._stream:
            self._stream.close()

    def __len__(self) -> int:
        return len(self._list_rank_keys(0))

    def __iter__(self) -> Iterator[Batch]:
        """Iterate over the current epoch. One stream serves all epochs, so workers prefetch across their boundaries."""
        if self._stream is None or self._next_stream_epoch != self._epoch:
            keys = [key for epoch in range(self._epoch, len(self.epoch_plans)) for key in self._list_rank_keys(epoch)]
            self._stream = self._iter_batches(keys[self._skip_batch_count :])
        batch_count = len(self) - self._skip_batch_count
        self._next_stream_epoch = self._epoch + 1
        self._skip_batch_count = 0
        return itertools.islice(self._stream, batch_count)

    def _iter_batches(self, keys: list[BatchKey]) -> Generator[Batch]:
        error = None
        for result in self._create_torch_loader(keys):
            if isinstance(result, UserError):
                error = result
                break
            yield result
        # Leaving the loop releases the DataLoader's iterator, which shuts down the workers before the error propagates.
        if error is not None:
            raise error

    def _create_torch_loader(self, keys: list[BatchKey]) -> DataLoader[Any]:
        args = self._args
        # With another start method, each worker would import torch again and rerun the caller's script.
        default_start_method = "fork" if args.dataloader_num_workers and sys.platform == "linux" else None
        return DataLoader(
            _ErrorReturningDataset(self.dataset),  # type: ignore[arg-type]
            batch_size=None,
            sampler=keys,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context or default_start_method,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            # By default the DataLoader advances the global generator, so dropout masks would differ after a resume.
            generator=torch.Generator(),
            worker_init_fn=_ignore_termination_signals,
        )

    def _list_rank_keys(self, epoch: int) -> list[BatchKey]:
        rank_slice = slice(self._args.process_index, None, self._args.world_size)
        return [(epoch, example_indices) for step in self.epoch_plans[epoch] for example_indices in step[rank_slice]]


def build_dataloaders(
    model: AnyModel,
    corpus: Corpus,
    validation_subset: Sequence[Recording],
    augmenter: Augmenter,
    data_config: DataConfig,
    args: TrainingArguments,
    preparation_version: int,
) -> tuple[BatchLoader, BatchLoader | None]:
    """Populate the feature cache, and return the loaders of `corpus.train` and of `validation_subset`, if any."""
    cache_directory = get_cache_directory(data_config.cache_dir)
    cache = FeatureCache(cache_directory, model.get_extractor_fingerprint())
    seed = args.seed if args.data_seed is None else args.data_seed
    max_tokens = data_config.max_batch_tokens

    augmenter = replace(augmenter, use_short_noise=preparation_version > 1)
    mixture = build_training_mixture(model, corpus.train, augmenter, data_config)
    splicer = None
    if isinstance(model, SupportsWordSplicing):
        splicer = model.create_splicer(mixture.windows, corpus.metadata_by_path, cache_directory, preparation_version)
    context_sampler = None
    if data_config.use_customized_context and data_config.hotwords.mode == "dynamic":
        context_sampler = ContextSampler.from_corpus(corpus.train, data_config.hotwords)
    train_dataset = build_dataset(
        model,
        mixture,
        corpus.metadata_by_path,
        cache,
        seed,
        context_sampler=context_sampler,
        splicer=splicer,
        is_training=True,
    )
    if max_tokens and (oversized_count := int((train_dataset.window_lengths > max_tokens).sum())):
        log.info("%d examples exceed data.max_batch_tokens. Each forms a separate batch, untruncated.", oversized_count)
    train_loader = BatchLoader.create_train_loader(train_dataset, args, max_tokens)
    if not validation_subset:
        return train_loader, None

    eval_mixture = DatasetMixture.from_windows(model.create_windows(validation_subset))
    eval_dataset = build_dataset(model, eval_mixture, corpus.metadata_by_path, cache, seed)
    return train_loader, BatchLoader.create_eval_loader(eval_dataset, args, max_tokens)
