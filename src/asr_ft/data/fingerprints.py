"""Serialize and hash recordings for run fingerprints and feature cache keys, which are stored on disk.

Each serialized key is a literal here, so renaming a class or adding a field changes no hash. Changing what
`serialize_recording` writes changes users' run fingerprints, and needs a new format version with a migration.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import xxhash

from asr_ft.audio.effects import Effects
from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.recording import Recording

type Json = str | float | bool | Sequence[Json] | Mapping[str, Json] | None

# Increment when the same file decodes to different samples, so that no stale features are reused.
FEATURE_KEY_VERSION = 2


def hash_json(value: Json) -> str:
    """Hash the canonical JSON encoding of `value`. Any other type raises TypeError."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def hash_recordings(recordings: Sequence[Recording], metadata_by_path: Mapping[Path, AudioMetadata]) -> str:
    """Hash the audio content, labels, order and grouping by source of `recordings`, but not their paths."""
    source_indices: dict[str, int] = {}
    hashes = []
    for recording in recordings:
        source_index = source_indices.setdefault(recording.source, len(source_indices))
        hashes.append(hash_json([source_index, serialize_recording(recording, metadata_by_path)]))
    return hash_json(hashes)


def compute_feature_key(window: Recording, metadata_by_path: Mapping[Path, AudioMetadata]) -> str:
    """Return the feature cache key of `window`, which covers everything that determines its samples."""
    return hash_json(
        [FEATURE_KEY_VERSION, _serialize_audio(window, metadata_by_path), serialize_effects(window.effects)]
    )


def serialize_recording(recording: Recording, metadata_by_path: Mapping[Path, AudioMetadata]) -> Json:
    segments = [
        [segment.text, _format_time(segment.start_s), _format_time(segment.end_s), segment.speaker]
        for segment in recording.segments
    ]
    voice_prompt = serialize_recording(recording.voice_prompt, metadata_by_path) if recording.voice_prompt else None
    return {
        "audio": _serialize_audio(recording, metadata_by_path),
        "segments": segments,
        "context": recording.context,
        "language": recording.language,
        "voice_prompt": voice_prompt,
    }


def serialize_effects(effects: Effects | None) -> Json:
    if effects is None:
        return None
    fields: dict[str, Json] = {
        "seed": effects.seed,
        "speed": effects.speed,
        "reverb_s": effects.reverb_s,
        "snr_db": effects.snr_db,
        "noise": effects.noise.content_hash if effects.noise else None,
        "gain_db": effects.gain_db,
        "muted": effects.muted,
    }
    # The key is omitted unless it changes the samples, so that stored hashes stay valid.
    if effects.use_short_noise and effects.snr_db is not None and effects.noise is None:
        fields["short_noise"] = True
    return fields


def _serialize_audio(recording: Recording, metadata_by_path: Mapping[Path, AudioMetadata]) -> Json:
    """Serialize the content hash and the time range of `recording`.

    The duration of an entire file is omitted: it follows from the content, and decoders round it differently.
    """
    time_range = None
    if recording.offset_s is not None:
        time_range = [_format_time(time_s) for time_s in recording.get_file_range_s()]
    return {"content": metadata_by_path[recording.audio_path].content_hash, "range": time_range}


def _format_time(time_s: float | None) -> str | None:
    return None if time_s is None else f"{time_s:.6f}"
