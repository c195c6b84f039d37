"""Weighted sampling of sources and rotation of augmented variants."""

from collections import Counter
from dataclasses import replace

import pytest

from asr_ft.data.mixture import DatasetMixture
from tests.data.helpers import make_clip


def make_variant_groups(source, window_count):
    windows = [make_clip(f"{source}{index}", source=source) for index in range(window_count)]
    return [[replace(window, id=variant_id) for variant_id in "abc"] for window in windows]


@pytest.fixture
def mixture():
    variant_groups = make_variant_groups("dialect", 4) + make_variant_groups("replay", 20)
    return DatasetMixture(variant_groups, {"dialect": 2, "replay": 0.25}, seed=0)


@pytest.fixture
def epochs(mixture):
    return [[mixture.windows[index] for index in mixture.get_epoch_indices(epoch)] for epoch in range(12)]


def test_dataset_mixture_samples_sources_by_weight(epochs):
    for windows in epochs:
        assert Counter(window.source for window in windows) == {"dialect": 8, "replay": 5}


def test_dataset_mixture_cycles_through_all_windows(epochs):
    assert len({window.audio_path for windows in epochs[:4] for window in windows}) == 24


def test_dataset_mixture_cycles_through_all_variants(mixture, epochs):
    assert {window for windows in epochs for window in windows} == set(mixture.windows)
