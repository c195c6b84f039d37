"""Sample augmentation parameters for recordings. Nothing is decoded here: `audio_loader` applies the effects."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from asr_ft.audio.decode import find_audio_files
from asr_ft.audio.effects import Effects, Noise
from asr_ft.config.schema import AugmentationConfig
from asr_ft.data.audio_metadata import AudioMetadata, probe_files
from asr_ft.data.recording import Recording, Segment
from asr_ft.errors import UserError, raise_if_errors

# The level of a non-speech example below the nominal speech level is sampled from this range.
NON_SPEECH_SNR_DB = (0, 50)
# The probability that a non-speech example is all zeros instead of noise.
DIGITAL_SILENCE_PROBABILITY = 0.2
# The source name of non-speech examples. It also seeds their generator, so changing it changes cache keys.
NON_SPEECH_SOURCE = "non-speech"


@dataclass(frozen=True)
class Augmenter:
    """Creates augmented copies of recordings and non-speech examples, deterministically for a given `seed`."""

    config: AugmentationConfig
    noises: Sequence[Noise]
    metadata_by_path: Mapping[Path, AudioMetadata]
    seed: int
    use_short_noise: bool = False
    """The value of `Effects.use_short_noise`."""

    @classmethod
    def from_config(
        cls, config: AugmentationConfig, metadata_by_path: Mapping[Path, AudioMetadata], seed: int
    ) -> Augmenter:
        noises = _probe_noise_files(Path(config.noise_dir)) if config.noise_dir else []
        return cls(config, noises, metadata_by_path, seed)

    def augment_recording(
        self, recording: Recording, copy_index: int = 0, max_duration_s: float = math.inf
    ) -> Recording:
        """Return copy number `copy_index` of `recording`, with sampled effects and rescaled times.

        The speed factor is clamped so that the result is no longer than `max_duration_s`.
        """
        rng = self._create_rng(recording, copy_index)
        speed = _sample_uniform(self.config.speed, rng)
        reverb_s = _sample_uniform(self.config.reverb_s, rng)
        snr_db = _sample_uniform(self.config.snr_db, rng)
        gain_db = _sample_uniform(self.config.gain_db, rng)
        speed = 1.0 if speed is None else max(speed, recording.known_duration_s / max_duration_s)
        effects = Effects(int(rng.integers(2**32)), speed, reverb_s, snr_db, self._sample_noise(rng), gain_db or 0.0)
        effects = replace(effects, use_short_noise=self.use_short_noise)
        segments = tuple(_scale_segment_times(segment, speed) for segment in recording.segments)
        return replace(recording, segments=segments, duration_s=recording.known_duration_s / speed, effects=effects)

    def create_non_speech_examples(
        self, recordings: Sequence[Recording], max_duration_s: float = math.inf
    ) -> list[Recording]:
        """Return examples of noise or silence with empty transcripts.

        Each takes its context and its duration, up to `max_duration_s`, from a random one of `recordings`.
        """
        example_count = int(self.config.non_speech * len(recordings) + 0.5)
        indices = np.random.default_rng(self.seed).permutation(len(recordings))[:example_count].tolist()
        return [self._create_non_speech_example(recordings[index], max_duration_s) for index in indices]

    def _create_non_speech_example(self, recording: Recording, max_duration_s: float) -> Recording:
        rng = self._create_rng(recording, NON_SPEECH_SOURCE)
        snr_db = None if rng.random() < DIGITAL_SILENCE_PROBABILITY else float(rng.uniform(*NON_SPEECH_SNR_DB))
        effects = Effects(
            int(rng.integers(2**32)),
            snr_db=snr_db,
            noise=self._sample_noise(rng),
            muted=True,
            use_short_noise=self.use_short_noise,
        )
        return replace(
            recording,
            offset_s=recording.offset_s or 0.0,
            duration_s=min(recording.known_duration_s, max_duration_s),
            segments=(),
            effects=effects,
            source=NON_SPEECH_SOURCE,
            id=None,
        )

    def _sample_noise(self, rng: np.random.Generator) -> Noise | None:
        return self.noises[int(rng.integers(len(self.noises)))] if self.noises else None

    def _create_rng(self, recording: Recording, salt: int | str) -> np.random.Generator:
        """Return a generator that is seeded by the audio content of `recording` and by `salt`.

        A copy therefore keeps its effects and its cache key when other recordings are added or removed. The order
        and the `repr` of the tuple determine stored cache keys and run fingerprints, and must not change.
        """
        content_hash = self.metadata_by_path[recording.audio_path].content_hash
        seed_text = repr((self.seed, content_hash, recording.offset_s, salt))
        return np.random.default_rng(xxhash.xxh3_64_intdigest(seed_text.encode()))


def _probe_noise_files(directory: Path) -> list[Noise]:
    """Return the noise files in `directory`, sorted by content hash so that their names have no effect."""
    paths = find_audio_files(directory)
    results = probe_files(paths)
    raise_if_errors([str(result) for result in results if isinstance(result, UserError)])
    noises = [
        Noise(path, metadata.content_hash, metadata.duration.duration_s)
        for path, metadata in zip(paths, results, strict=True)
        if isinstance(metadata, AudioMetadata)
    ]
    return sorted(noises, key=lambda noise: noise.content_hash)


def _sample_uniform(bounds: Sequence[float] | None, rng: np.random.Generator) -> float | None:
    if bounds is None:
        return None
    low, high = bounds
    return float(rng.uniform(low, high))


def _scale_segment_times(segment: Segment, speed: float) -> Segment:
    if segment.start_s is None or segment.end_s is None or speed == 1:
        return segment
    return replace(segment, start_s=segment.start_s / speed, end_s=segment.end_s / speed)
