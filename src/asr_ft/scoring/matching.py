"""Match each reference with its hypothesis, by ID or by the longest unambiguous suffix of the audio path."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from asr_ft.data.recording import Recording
from asr_ft.data.stm_markup import group_parts, join_parts
from asr_ft.errors import UserError, format_bullet_list

log = logging.getLogger(__name__)

type MatchKey = tuple[str, float | None]
"""An ID or an audio path suffix, with the recording's offset in seconds."""


class _Match(NamedTuple):
    specificity: float
    """The number of directories in the matching path suffix. It is infinite for equal IDs."""
    hypothesis: Recording


def match_hypotheses(references: Sequence[Recording], hypotheses: Sequence[Recording]) -> list[Recording]:
    """Return `hypotheses` in the order of `references`. A missing hypothesis is empty, so it scores as deletions.

    All parts of an STM session with ignored regions get the hypothesis of the entire session.
    """
    reference_groups = group_parts(references)
    matches = _match_sessions(
        [join_parts([references[index] for index in group]) for group in reference_groups],
        [join_parts([hypotheses[index] for index in group]) for group in group_parts(hypotheses)],
    )
    return [hypothesis for group, hypothesis in zip(reference_groups, matches, strict=True) for _ in group]


def _match_sessions(references: Sequence[Recording], hypotheses: Sequence[Recording]) -> list[Recording]:
    matches, unmatched_hypotheses = _find_matches(references, hypotheses)
    if not matches:
        raise UserError(
            f"No hypothesis matches a reference. The first reference is {get_display_name(references[0])}, and the "
            f"first hypothesis is {get_display_name(hypotheses[0])}. Use the same IDs or file names for both."
        )
    unmatched_references = [reference for index, reference in enumerate(references) if index not in matches]
    _log_unmatched(unmatched_references, "references have no hypothesis, and count as deletions")
    _log_unmatched(unmatched_hypotheses, "hypotheses have no reference, and are skipped")
    return [
        matches[index].hypothesis if index in matches else Recording(reference.audio_path)
        for index, reference in enumerate(references)
    ]


def _find_matches(
    references: Sequence[Recording], hypotheses: Sequence[Recording]
) -> tuple[dict[int, _Match], list[Recording]]:
    """Return the most specific match for each index into `references`, and the unmatched `hypotheses`."""
    indices_by_key: dict[MatchKey, list[int]] = {}
    for index, reference in enumerate(references):
        for key in dict.fromkeys(_get_match_keys(reference)):
            indices_by_key.setdefault(key, []).append(index)
    matches: dict[int, _Match] = {}
    unmatched_hypotheses = []
    for hypothesis in hypotheses:
        keys = [key for key in _get_match_keys(hypothesis) if key in indices_by_key]
        if not keys:
            unmatched_hypotheses.append(hypothesis)
            continue
        unique_keys = [key for key in keys if len(indices_by_key[key]) == 1]
        if not unique_keys:
            first_location, second_location = (
                references[index].label_location for index in indices_by_key[keys[0]][:2]
            )
            raise UserError(
                f"{hypothesis.label_location}: {keys[0][0]} is ambiguous: it matches the references at "
                f"{first_location} and {second_location}. Add a unique id field to each label."
            )
        name, _ = unique_keys[0]
        (index,) = indices_by_key[unique_keys[0]]
        specificity = math.inf if name == hypothesis.id == references[index].id else name.count("/")
        previous_match = matches.get(index)
        if previous_match is None:
            matches[index] = _Match(specificity, hypothesis)
        elif specificity > previous_match.specificity:
            matches[index] = _Match(specificity, hypothesis)
            unmatched_hypotheses.append(previous_match.hypothesis)
        elif specificity < previous_match.specificity:
            unmatched_hypotheses.append(hypothesis)
        else:
            raise UserError(
                f"The hypotheses at {hypothesis.label_location} and {previous_match.hypothesis.label_location} "
                f"both match {name}. Remove one."
            )
    return matches, unmatched_hypotheses


def _log_unmatched(recordings: Sequence[Recording], description: str) -> None:
    if recordings:
        names = [get_display_name(recording) for recording in recordings]
        log.warning("%d %s:%s", len(names), description, format_bullet_list(names))


def _get_match_keys(recording: Recording) -> list[MatchKey]:
    """Return the keys that can identify `recording`, the most specific first."""
    keys: list[MatchKey] = [(recording.id, None)] if recording.id else []
    # A placeholder audio path only reflects the location of the label file.
    if recording.id and recording.audio_path.suffix == ".*":
        return keys
    components = [*recording.audio_path.parent.parts, recording.audio_path.stem]
    offset_s = round(recording.offset_s, 2) if recording.offset_s else None
    return keys + [("/".join(components[start:]), offset_s) for start in range(len(components))]


def get_display_name(recording: Recording) -> str:
    """Return the ID of `recording`, or else its audio file's stem and its offset."""
    offset_suffix = f" at {recording.offset_s:.2f} s" if recording.offset_s else ""
    return recording.id or f"{recording.audio_path.stem}{offset_suffix}"
