"""CachedFeatureDataset seeds each sample by its epoch, and reuses cached features."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from asr_ft.config.schema import DataConfig, ModelConfig
from asr_ft.data.corpus import read_corpus, validate_corpus
from asr_ft.data.feature_cache import FeatureCache
from asr_ft.data.mixture import DatasetMixture
from asr_ft.models.registry import create_spec
from asr_ft.runtime.device import Placement
from asr_ft.training.dataset import build_dataset

NOISE_STD = 0.625
EXAMPLE_INDICES = [6]


def build_cached_dataset(model_path, data_directory, cache_directory):
    model = create_spec(ModelConfig(path=str(model_path))).load(Placement(torch.device("cpu"), torch.float32))
    corpus = validate_corpus(read_corpus(DataConfig([str(data_directory)])))
    mixture = DatasetMixture.from_windows(model.create_windows(corpus.train))
    cache = FeatureCache(cache_directory, model.get_extractor_fingerprint())
    return build_dataset(model, mixture, corpus.metadata_by_path, cache, seed=0)


def replace_noise_std(dataset, noise_std):
    return replace(dataset, collator=replace(dataset.collator, noise_std=noise_std))


def list_cache_entries(cache_directory):
    return {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*.features")}


@pytest.fixture(scope="module")
def populated_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("features")


@pytest.fixture(scope="module")
def noisy_dataset(vibevoice, corpus, populated_cache):
    return replace_noise_std(build_cached_dataset(vibevoice, corpus, populated_cache), NOISE_STD)


@pytest.fixture
def cache_directory(noisy_dataset, populated_cache, tmp_path):
    """A copy of the cache with the features of `corpus` for `vibevoice`."""
    return shutil.copytree(populated_cache, tmp_path / "cache")


def test_latent_noise_repeats_within_an_epoch(noisy_dataset):
    assert torch.equal(noisy_dataset[0, EXAMPLE_INDICES].acoustic, noisy_dataset[0, EXAMPLE_INDICES].acoustic)


def test_latent_noise_leaves_the_semantic_latents_unchanged(noisy_dataset):
    clean_batch = replace_noise_std(noisy_dataset, 0.0)[0, EXAMPLE_INDICES]
    assert torch.equal(noisy_dataset[0, EXAMPLE_INDICES].semantic, clean_batch.semantic)


def test_latent_noise_scale_is_resampled_in_each_epoch(noisy_dataset):
    clean_latents = replace_noise_std(noisy_dataset, 0.0)[0, EXAMPLE_INDICES].acoustic
    scales = [(noisy_dataset[epoch, EXAMPLE_INDICES].acoustic - clean_latents).std() for epoch in range(300)]
    assert np.sqrt(np.mean(np.square(scales))) == pytest.approx(NOISE_STD, rel=0.1)
    assert min(scales) < 0.1
    assert max(scales) > 1


def test_cache_is_reused_for_copies_of_the_inputs(vibevoice, corpus, cache_directory, tmp_path):
    expected = list_cache_entries(cache_directory)
    model_copy = shutil.copytree(vibevoice, tmp_path / "model")
    build_cached_dataset(model_copy, shutil.copytree(corpus, tmp_path / "data"), cache_directory)
    assert list_cache_entries(cache_directory) == expected


def test_changed_audio_adds_one_cache_entry(vibevoice, corpus, cache_directory, tmp_path):
    entry_count = len(list_cache_entries(cache_directory))
    audio_path = shutil.copytree(corpus, tmp_path / "data") / "0.wav"
    audio_path.write_bytes(audio_path.read_bytes()[:-2] + b"\1\2")
    build_cached_dataset(vibevoice, audio_path.parent, cache_directory)
    assert len(list_cache_entries(cache_directory)) == entry_count + 1


def test_changed_encoder_recomputes_every_cache_entry(vibevoice, corpus, cache_directory, tmp_path):
    entry_count = len(list_cache_entries(cache_directory))
    model_copy = shutil.copytree(vibevoice, tmp_path / "model")
    weights = load_file(vibevoice / "model.safetensors")
    weights["semantic_tokenizer_encoder.head.conv.bias"] += 1
    save_file(weights, model_copy / "model.safetensors")
    build_cached_dataset(model_copy, corpus, cache_directory)
    assert len(list_cache_entries(cache_directory)) == 2 * entry_count
