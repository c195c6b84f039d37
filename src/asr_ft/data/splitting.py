"""Split off a held-out set that is file-disjoint from the training set and, if possible, speaker-disjoint."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import xxhash

from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.recording import Recording

# Scores on a shorter held-out set would be meaningless.
MIN_HOLDOUT_S = 10.0
# The held-out duration may be larger or smaller than its target by this factor.
SIZE_TOLERANCE_FACTOR = 1.5
# If no selection is within the tolerance, one larger group is held out, up to this fraction of the total duration.
MAX_HOLDOUT_FRACTION = 1 / 3


def split_holdout(
    recordings: Sequence[Recording],
    metadata_by_path: Mapping[Path, AudioMetadata],
    target_s: float,
    seed: int,
    max_holdout_s: float = math.inf,
) -> tuple[list[Recording], list[Recording]]:
    """Split `recordings` into a training set and a held-out set of about `target_s`.

    The split depends on `seed` and the audio content, not on file names or order. A speaker whose audio is far longer
    than `max_holdout_s` is not held out as a unit.
    """
    if target_s < MIN_HOLDOUT_S:
        return list(recordings), []
    file_hashes = [metadata_by_path[recording.audio_path].content_hash for recording in recordings]
    group_ids = _group_files_by_speaker(recordings, file_hashes)
    selected_ids = _select_holdout_groups(recordings, group_ids, target_s, max_holdout_s * SIZE_TOLERANCE_FACTOR, seed)
    if not selected_ids:
        # Fall back to a file-disjoint split. A file cannot be divided further, so it may exceed `max_holdout_s`.
        group_ids = file_hashes
        selected_ids = _select_holdout_groups(recordings, group_ids, target_s, math.inf, seed)
    train = []
    held_out = []
    for recording, group_id in zip(recordings, group_ids, strict=True):
        if group_id in selected_ids:
            held_out.append(recording)
        else:
            train.append(recording)
    return train, held_out


def _group_files_by_speaker(recordings: Sequence[Recording], file_hashes: list[str]) -> list[str]:
    """Return a group ID for each of `recordings`, whose content hashes are `file_hashes`.

    A group is a connected component of files that have speakers in common. Its ID is its smallest file hash.
    """
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(file_hashes)
    file_by_speaker: dict[str, str] = {}
    for recording, file_hash in zip(recordings, file_hashes, strict=True):
        for speaker in recording.get_global_speaker_ids():
            components.merge(file_by_speaker.setdefault(speaker, file_hash), file_hash)
    group_id_by_root: dict[str, str] = {}
    for file_hash in sorted(file_hashes):
        group_id_by_root.setdefault(components[file_hash], file_hash)
    return [group_id_by_root[components[file_hash]] for file_hash in file_hashes]


def _select_holdout_groups(
    recordings: Sequence[Recording], group_ids: list[str], target_s: float, max_group_s: float, seed: int
) -> set[str]:
    """Return the IDs of random groups with a total duration of about `target_s`.

    If there is no such selection, returns the shortest group from `target_s` to `max_group_s`, or an empty set.
    """
    durations_s: dict[str, float] = {}
    for recording, group_id in zip(recordings, group_ids, strict=True):
        durations_s[group_id] = durations_s.get(group_id, 0) + recording.known_duration_s
    shuffled_ids = sorted(durations_s, key=lambda group_id: xxhash.xxh3_64_intdigest(f"{seed} {group_id}".encode()))
    selected_ids: set[str] = set()
    selected_s = 0.0
    for group_id in shuffled_ids:
        is_within_tolerance = selected_s + durations_s[group_id] <= target_s * SIZE_TOLERANCE_FACTOR
        leaves_training_data = len(selected_ids) + 1 < len(shuffled_ids)
        if selected_s < target_s and is_within_tolerance and leaves_training_data:
            selected_ids.add(group_id)
            selected_s += durations_s[group_id]
    if selected_s >= target_s / SIZE_TOLERANCE_FACTOR:
        return selected_ids
    # The factor 1.001 admits one of three equally long groups despite rounding.
    max_group_s = min(max_group_s, sum(durations_s.values()) * MAX_HOLDOUT_FRACTION * 1.001)
    candidate_ids = [group_id for group_id in shuffled_ids if target_s <= durations_s[group_id] <= max_group_s]
    if not candidate_ids:
        return set()
    return {min(candidate_ids, key=lambda group_id: durations_s[group_id])}
