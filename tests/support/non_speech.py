"""Generate non-speech audio for the tests of the VAD."""

import numpy as np

from asr_ft.testing.synthetic import SAMPLE_RATE
from tests.support.audio import generate_sine


def generate_music(duration_s):
    """Return major chords that change twice per second."""
    roots_hz = 220 * 2 ** (np.resize([0, 5, 7, 2], 2 * duration_s) / 12)
    chords = [sum(generate_sine(0.5, root_hz * ratio) for ratio in (1, 1.25, 1.5)) for root_hz in roots_hz]
    return np.concatenate(chords) / 3


def generate_ring_tone(duration_s):
    """Return a repeating pattern of a dual tone for 2 s and silence for 1 s."""
    period = np.concatenate([generate_sine(2, 440) + generate_sine(2, 480), np.zeros(SAMPLE_RATE, np.float32)])
    return np.resize(period, duration_s * SAMPLE_RATE) / 2


def generate_noise(duration_s, amplitude=0.1):
    return np.random.default_rng(0).normal(0, amplitude, duration_s * SAMPLE_RATE).astype(np.float32)
