"""Stored hashes are pinned, because a change would invalidate users' runs and feature caches."""

from pathlib import Path

import pytest

from asr_ft.audio.duration import AudioDuration
from asr_ft.audio.effects import Effects, Noise
from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.fingerprints import compute_feature_key, hash_json, hash_recordings
from asr_ft.data.recording import Recording, Segment

METADATA_BY_PATH = {Path("a.wav"): AudioMetadata(AudioDuration(9.0, 9.0), "audio-hash")}
WINDOW = Recording(Path("a.wav"), (Segment("梅陇", 0.5, 2.0, "A"),), ("Quillon",), 3.0, 1.0, "zh")


def test_dataset_hash_of_format_2_is_stable():
    assert hash_recordings([WINDOW], METADATA_BY_PATH) == "f81137ad330b1323642f97ef221f8074"


def test_feature_key_is_stable():
    effects = Effects(7, 1.1, 0.3, 10.0, Noise(Path("noise.wav"), "noise-hash", 5.0), -3.0)
    window = Recording(Path("a.wav"), duration_s=3.0, offset_s=1.0, effects=effects)
    assert compute_feature_key(window, METADATA_BY_PATH) == "8dac40de3baaf21f64e64db25b0487fa"


def test_hash_json_rejects_objects():
    with pytest.raises(TypeError, match="Segment"):
        hash_json(WINDOW.segments)
