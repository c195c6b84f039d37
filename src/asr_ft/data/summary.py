"""Corpus statistics for `asr-ft check` and `data_check.json`."""

import bisect
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asr_ft.data.issues import ValidationIssue
from asr_ft.data.recording import Recording, sum_durations_s

HISTOGRAM_EDGES_S = (1, 2, 5, 10, 20, 30, 60, 300, 1200, 3600)
# A duration that exceeds a bin's upper edge by at most this much is still counted in that bin.
HISTOGRAM_TOLERANCE_S = 0.05


def summarize_corpus(
    train: Sequence[Recording], held_out: Sequence[Recording], issues: Sequence[ValidationIssue]
) -> dict[str, Any]:
    """Return the JSON summary of a corpus. Its top-level totals and its histogram cover `train` and `held_out`."""
    recordings = [*train, *held_out]
    summary = _compute_totals(recordings)
    if held_out:
        summary["train"] = _compute_totals(train)
        summary["held_out"] = _compute_totals(held_out)
    summary["lengths"] = _compute_duration_histogram(recordings)
    summary["problems"] = [issue.to_dict() for issue in issues]
    return summary


def _compute_duration_histogram(recordings: Sequence[Recording]) -> list[dict[str, int | None]]:
    """Return the bins from the first to the last that is not empty."""
    bin_counts = Counter(
        bisect.bisect_left(HISTOGRAM_EDGES_S, recording.known_duration_s - HISTOGRAM_TOLERANCE_S)
        for recording in recordings
    )
    if not bin_counts:
        return []
    edges_s = [0, *HISTOGRAM_EDGES_S, None]
    return [
        {"from_s": edges_s[index], "to_s": edges_s[index + 1], "recordings": bin_counts[index]}
        for index in range(min(bin_counts), max(bin_counts) + 1)
    ]


def _compute_totals(recordings: Sequence[Recording]) -> dict[str, Any]:
    return {
        "recordings": len(recordings),
        "segments": sum(len(recording.segments) for recording in recordings),
        "seconds": round(sum_durations_s(recordings), 3),
        "speakers": _count_speakers(recordings),
    }


def _count_speakers(recordings: Sequence[Recording]) -> int:
    """Count a global speaker ID once, and a local one once for each audio file that it occurs in."""
    global_speakers: set[str] = set()
    local_speakers: set[tuple[Path, str]] = set()
    for recording in recordings:
        global_ids = recording.get_global_speaker_ids()
        global_speakers |= global_ids
        local_speakers |= {(recording.audio_path, local_id) for local_id in recording.get_speaker_ids() - global_ids}
    return len(global_speakers) + len(local_speakers)
