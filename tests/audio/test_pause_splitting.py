"""The energy-based VAD on long audio: splitting at pauses, and silence detection."""

import numpy as np
import pytest

from asr_ft.audio.energy_vad import is_silent, split_at_pauses
from tests.support.audio import generate_sine

SAMPLE_RATE = 16_000
MAX_CHUNK_S = 30
WHITE_NOISE = np.random.default_rng(0).normal(0, 1, 3 * SAMPLE_RATE).astype(np.float32)


@pytest.fixture(scope="module")
def waveform():
    return np.tile(np.concatenate([generate_sine(6.5), 0 * generate_sine(0.5)]), 12)


@pytest.fixture(scope="module")
def chunks(waveform):
    return list(split_at_pauses(np.array_split(waveform, 50), SAMPLE_RATE, MAX_CHUNK_S))


def test_split_at_pauses_preserves_all_samples(waveform, chunks):
    assert np.array_equal(np.concatenate(chunks), waveform)


def test_split_at_pauses_limits_chunk_duration(chunks):
    assert max(map(len, chunks)) <= MAX_CHUNK_S * SAMPLE_RATE


def test_split_at_pauses_ends_chunks_in_silence(chunks):
    assert not any(chunk[-800:].any() for chunk in chunks)


@pytest.mark.parametrize("amplitude", [0, 0.01])
def test_is_silent_accepts_stationary_noise(amplitude):
    assert is_silent(amplitude * WHITE_NOISE, SAMPLE_RATE)


def test_is_silent_rejects_quiet_signal_above_noise_floor():
    assert not is_silent(np.concatenate([1e-4 * WHITE_NOISE, 1e-3 * WHITE_NOISE]), SAMPLE_RATE)
