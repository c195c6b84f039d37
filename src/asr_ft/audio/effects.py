"""Waveform augmentation: speed perturbation, reverberation, additive noise and gain."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soxr

from asr_ft.audio.decode import AudioReader, Samples

# The signal level that `snr_db` refers to when the waveform is digital silence.
SPEECH_RMS = 0.05
# The power spectrum of synthetic noise is 1 / frequency ** exponent: 0 is white, 1 is pink and 2 is brown.
MAX_NOISE_EXPONENT = 2.0
# The spectrum is flat below this frequency. Otherwise nearly all the power of brown noise would be inaudible.
MIN_NOISE_FREQUENCY_HZ = 50
SYNTHETIC_NOISE_S = 30


@dataclass(frozen=True, slots=True)
class Noise:
    """A noise file. It is identified by `content_hash`, so moving the file changes no cache key."""

    path: Path = field(repr=False)
    content_hash: str
    duration_s: float


@dataclass(frozen=True, slots=True)
class Effects:
    """The sampled augmentation parameters of one recording. Applying them is deterministic."""

    seed: int
    speed: float = 1.0
    reverb_s: float | None = None
    """The reverberation time (RT60), in which the impulse response decays by 60 dB."""
    snr_db: float | None = None
    noise: Noise | None = None
    """The noise file to mix in, or None for synthetic colored noise."""
    gain_db: float = 0.0
    muted: bool = False
    """Whether the waveform is zeroed before the noise is added."""
    use_short_noise: bool = False
    """Whether synthetic noise is generated for the waveform's duration, if that is less than SYNTHETIC_NOISE_S."""

    def apply(self, samples: Samples, sample_rate: int) -> Samples:
        """Return `samples` with all effects applied, clipped to [-1, 1]."""
        rng = np.random.default_rng(self.seed)
        if self.speed != 1:
            samples = soxr.resample(samples, sample_rate * self.speed, sample_rate)
        if self.muted:
            samples = np.zeros_like(samples)
        if self.reverb_s:
            samples = _apply_reverb(samples, round(self.reverb_s * sample_rate), rng)
        if self.snr_db is not None:
            noise = self._load_noise(len(samples), sample_rate, rng)
            target_rms = (_compute_rms(samples) or SPEECH_RMS) * 10 ** (-self.snr_db / 20)
            samples = samples + noise * np.float32(target_rms / (_compute_rms(noise) or 1))
        return np.clip(samples * np.float32(10 ** (self.gain_db / 20)), -1, 1)

    def _load_noise(self, sample_count: int, sample_rate: int, rng: np.random.Generator) -> Samples:
        """Return `sample_count` samples of noise from a random offset. Noise that is too short is tiled."""
        if self.noise is None and self.use_short_noise:
            # A whole number of seconds has small prime factors, for which the FFT is fast.
            duration_s = min(max(math.ceil(sample_count / sample_rate), 1), SYNTHETIC_NOISE_S)
            return np.resize(_generate_noise_from_spectrum(duration_s * sample_rate, sample_rate, rng), sample_count)
        if self.noise is None:
            return np.resize(_generate_colored_noise(SYNTHETIC_NOISE_S * sample_rate, sample_rate, rng), sample_count)
        start = int(rng.uniform(0, max(0, self.noise.duration_s * sample_rate - sample_count)))
        with AudioReader(self.noise.path, sample_rate) as reader:
            return np.resize(reader.read(start, start + sample_count), sample_count)


def _generate_colored_noise(sample_count: int, sample_rate: int, rng: np.random.Generator) -> Samples:
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / sample_rate).clip(min=MIN_NOISE_FREQUENCY_HZ)
    white_spectrum = np.fft.rfft(rng.standard_normal(sample_count, np.float32))
    amplitude_exponent = rng.uniform(0, MAX_NOISE_EXPONENT / 2)
    return np.fft.irfft(white_spectrum * frequencies_hz**-amplitude_exponent, sample_count).astype(np.float32)


def _generate_noise_from_spectrum(sample_count: int, sample_rate: int, rng: np.random.Generator) -> Samples:
    """Return noise like `_generate_colored_noise`, up to its scale, from one inverse FFT in single precision."""
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / sample_rate).astype(np.float32).clip(min=MIN_NOISE_FREQUENCY_HZ)
    # The spectrum of white Gaussian noise is itself white Gaussian noise.
    white_spectrum = rng.standard_normal(2 * len(frequencies_hz), np.float32).view(np.complex64)
    amplitude_exponent = rng.uniform(0, MAX_NOISE_EXPONENT / 2)
    return np.fft.irfft(white_spectrum * frequencies_hz**-amplitude_exponent, sample_count)


def _apply_reverb(samples: Samples, tail_length: int, rng: np.random.Generator) -> Samples:
    """Convolve `samples` with a synthetic impulse response, and restore their RMS.

    The direct path has no delay, so segment times stay valid. It is followed by `tail_length` samples of
    exponentially decaying noise with the same energy.
    """
    from scipy.signal import oaconvolve  # Imported on demand: it takes a second.

    reverb_tail = rng.standard_normal(tail_length, np.float32) * np.logspace(0, -3, tail_length, dtype=np.float32)
    impulse_response = np.concatenate([np.ones(1, np.float32), reverb_tail / np.linalg.norm(reverb_tail)])
    reverberant_samples = oaconvolve(samples, impulse_response)[: len(samples)]
    return reverberant_samples * np.float32(_compute_rms(samples) / (_compute_rms(reverberant_samples) or 1))


def _compute_rms(samples: Samples) -> float:
    return float(np.sqrt(np.einsum("i,i", samples, samples, dtype=np.float64) / len(samples)))
