"""Waveform augmentation: additive noise, speed perturbation, gain and reverberation."""

import numpy as np
import pytest

from asr_ft.audio.effects import Effects, Noise
from asr_ft.testing.synthetic import SAMPLE_RATE, write_wav
from tests.support.audio import generate_sine

SIGNAL = generate_sine(2)
NOISE_FREQUENCY_HZ = 100
IMPULSE_INDEX = 4000


def compute_rms(samples):
    return np.sqrt(np.mean(np.square(samples, dtype=np.float64)))


def find_peak_frequency_hz(samples):
    return np.abs(np.fft.rfft(samples[:SAMPLE_RATE])).argmax()


def create_noise_effects(directory, noise_s):
    """Return effects that add a tone file of `noise_s`, or synthetic noise if `noise_s` is None."""
    noise = None
    if noise_s:
        write_wav(directory / "hum.wav", generate_sine(noise_s, NOISE_FREQUENCY_HZ))
        noise = Noise(directory / "hum.wav", "", noise_s)
    return Effects(seed=3, snr_db=12, noise=noise)


@pytest.mark.parametrize("noise_s", [None, 0.5, 30])
def test_effects_add_noise_at_requested_snr(noise_s, tmp_path):
    noise = create_noise_effects(tmp_path, noise_s).apply(SIGNAL, SAMPLE_RATE) - SIGNAL
    assert 20 * np.log10(compute_rms(SIGNAL) / compute_rms(noise)) == pytest.approx(12, abs=0.01)


@pytest.mark.parametrize("duration_s", [0.01, 2.5, 31])
def test_effects_add_short_noise_at_requested_snr(duration_s):
    signal = generate_sine(duration_s)
    noise = Effects(seed=3, snr_db=12, use_short_noise=True).apply(signal, SAMPLE_RATE) - signal
    assert 20 * np.log10(compute_rms(signal) / compute_rms(noise)) == pytest.approx(12, abs=0.01)


@pytest.mark.parametrize("noise_s", [0.5, 30])
def test_effects_take_noise_from_noise_file(noise_s, tmp_path):
    noise = create_noise_effects(tmp_path, noise_s).apply(SIGNAL, SAMPLE_RATE) - SIGNAL
    assert find_peak_frequency_hz(noise) == NOISE_FREQUENCY_HZ


@pytest.mark.parametrize("noise_s", [None, 0.5, 30])
def test_effects_are_deterministic(noise_s, tmp_path):
    effects = create_noise_effects(tmp_path, noise_s)
    assert np.array_equal(effects.apply(SIGNAL, SAMPLE_RATE), effects.apply(SIGNAL, SAMPLE_RATE))


@pytest.fixture
def perturbed_signal():
    return Effects(0, speed=1.25, gain_db=-20).apply(SIGNAL, SAMPLE_RATE)


def test_effects_speed_resamples_signal(perturbed_signal):
    assert len(perturbed_signal) == 25_600
    assert find_peak_frequency_hz(perturbed_signal) == 550


def test_effects_preserve_float32(perturbed_signal):
    assert perturbed_signal.dtype == np.float32


def test_effects_gain_scales_rms(perturbed_signal):
    assert compute_rms(perturbed_signal) == pytest.approx(compute_rms(SIGNAL) / 10, rel=0.01)


@pytest.fixture
def reverberant_impulse():
    impulse = np.zeros(SAMPLE_RATE, np.float32)
    impulse[IMPULSE_INDEX] = 0.5
    return Effects(0, reverb_s=0.5).apply(impulse, SAMPLE_RATE)


def test_effects_reverb_does_not_delay_direct_path(reverberant_impulse):
    assert np.abs(reverberant_impulse).argmax() == IMPULSE_INDEX


def test_effects_reverb_decays_30_db_in_half_of_rt60(reverberant_impulse):
    tail = reverberant_impulse[IMPULSE_INDEX + 1 :]
    decay_db = 20 * np.log10(compute_rms(tail[:800]) / compute_rms(tail[4000:4800]))
    assert decay_db == pytest.approx(30, abs=2)
