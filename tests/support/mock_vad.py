"""A replacement for the VAD model, for tests that use tones as speech."""

import numpy as np

from asr_ft.audio.vad import FRAME_SAMPLES


def accept_all_frames(samples):
    """Return a speech probability of 1 for each frame of `samples`."""
    return np.ones(-(-len(samples) // FRAME_SAMPLES))
