"""Energy-based voice activity detection (VAD): silence, active frames and pauses. `vad.py` has the neural VAD."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from asr_ft.audio.decode import Samples

FRAME_S = 0.05
# A frame is active if it exceeds the background level by this margin, which stationary noise does not.
ACTIVITY_MARGIN_DB = 10
# The margin shrinks to this value in a recording with a low signal-to-noise ratio.
MIN_ACTIVITY_MARGIN_DB = 3
# Frames below this level, in dB relative to full scale, are inaudible.
NOISE_FLOOR_DB = -75
# A stationary signal below this level is silence.
SILENCE_THRESHOLD_DB = -35
# The split point is searched for in this final fraction of a chunk.
SPLIT_SEARCH_FRACTION = 0.3
# The split point is the center of the interval of this duration that has the lowest level.
PAUSE_S = 0.3


def compute_frame_levels_db(samples: Samples, sample_rate: int) -> Samples:
    """Return the power of each complete frame of `samples`, in dB relative to full scale."""
    frame_length = min(round(FRAME_S * sample_rate), len(samples))
    frames = samples[: len(samples) - len(samples) % frame_length].reshape(-1, frame_length)
    return 10 * np.log10(np.einsum("ij,ij->i", frames, frames) / frame_length + 1e-12)


def is_silent(samples: Samples, sample_rate: int) -> bool:
    """Return whether `samples` are inaudible, or contain only low-level stationary noise."""
    levels_db = compute_frame_levels_db(samples, sample_rate)
    stationary_threshold_db = min(SILENCE_THRESHOLD_DB, float(levels_db.min()) + ACTIVITY_MARGIN_DB)
    return bool(levels_db.max() < max(NOISE_FLOOR_DB, stationary_threshold_db))


@dataclass(frozen=True)
class ActivityMask:
    """The frames of a waveform whose level exceeds its background level."""

    frames: np.ndarray
    """One boolean for each frame of FRAME_S."""

    @classmethod
    def from_waveform(cls, samples: Samples, sample_rate: int) -> ActivityMask:
        levels_db = compute_frame_levels_db(samples, sample_rate)
        audible_levels_db = levels_db[levels_db > NOISE_FLOOR_DB]
        if not len(audible_levels_db):
            return cls(np.zeros(len(levels_db), bool))
        background_db, foreground_db = np.quantile(audible_levels_db, [0.1, 0.9])
        margin_db = np.clip((foreground_db - background_db) / 2, MIN_ACTIVITY_MARGIN_DB, ACTIVITY_MARGIN_DB)
        return cls(levels_db > background_db + margin_db)

    def restrict_to_spans(self, spans: Iterable[tuple[float, float]]) -> ActivityMask:
        """Return a mask that is inactive outside `spans`, which are pairs of start and end in seconds."""
        is_inside = np.zeros_like(self.frames)
        for start_s, end_s in spans:
            is_inside[round(start_s / FRAME_S) : round(end_s / FRAME_S)] = True
        return ActivityMask(self.frames & is_inside)

    def get_active_duration_s(self, start_s: float, end_s: float) -> float:
        return int(self.frames[round(start_s / FRAME_S) : round(end_s / FRAME_S)].sum()) * FRAME_S


def split_at_pauses(blocks: Iterable[Samples], sample_rate: int, max_chunk_s: float) -> Iterator[Samples]:
    """Regroup `blocks` into chunks of at most `max_chunk_s` that end in pauses. Only one chunk is buffered."""
    max_length = round(max_chunk_s * sample_rate)
    search_start = round(max_length * (1 - SPLIT_SEARCH_FRACTION))
    pause_frames = round(PAUSE_S / FRAME_S)
    buffer = np.zeros(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block]) if len(buffer) else block
        while len(buffer) > max_length:
            levels_db = compute_frame_levels_db(buffer[search_start:max_length], sample_rate)
            pause_start_frame = int(np.convolve(levels_db, np.ones(pause_frames), "valid").argmin())
            split_index = search_start + round((pause_start_frame + pause_frames / 2) * FRAME_S * sample_rate)
            yield buffer[:split_index]
            buffer = buffer[split_index:]
    if len(buffer):
        yield buffer
