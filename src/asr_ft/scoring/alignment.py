"""Normalize segments, and align reference tokens with hypothesis tokens by edit distance."""

from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from asr_ft.data.recording import Recording, Segment
from asr_ft.scoring.normalizers import Normalizer, tokenize_mixed_script


class NormalizedSegment(NamedTuple):
    """A segment with normalized text. A segment without timestamps spans its entire recording."""

    text: str
    tokens: list[str]
    start_s: float
    end_s: float
    speaker: str | None

    @property
    def is_speech(self) -> bool:
        """Whether the segment has tokens or a speaker. A sound tag such as [Silence] has neither."""
        return bool(self.tokens) or self.speaker is not None


class EditOperation(NamedTuple):
    """One position of an alignment. An insertion has no `reference_index`, a deletion no `hypothesis_index`."""

    reference_index: int | None
    hypothesis_index: int | None
    is_error: bool


def sort_segments(recording: Recording) -> list[Segment]:
    return sorted(recording.segments, key=lambda segment: segment.start_s or 0)


def normalize_segments(
    segments: Sequence[Segment], normalizer: Normalizer, duration_s: float
) -> list[NormalizedSegment]:
    """Normalize `segments`, which must be in time order, as one text, so that their boundaries affect no score."""
    normalized_segments = []
    texts = normalizer.normalize_sequence([segment.text for segment in segments])
    for segment, text in zip(segments, texts, strict=True):
        speaker = None if segment.speaker is None else str(segment.speaker)
        start_s = segment.start_s or 0
        end_s = max(start_s, duration_s if segment.end_s is None else segment.end_s)
        normalized_segments.append(NormalizedSegment(text, tokenize_mixed_script(text), start_s, end_s, speaker))
    return normalized_segments


def normalize_by_speaker(
    segments: Sequence[Segment], normalizer: Normalizer, duration_s: float
) -> list[NormalizedSegment]:
    """Normalize the `segments` of each speaker as one text, so that a number never spans two speakers."""
    indices_by_speaker: dict[int | str | None, list[int]] = {}
    for index, segment in enumerate(segments):
        indices_by_speaker.setdefault(segment.speaker, []).append(index)
    segments_by_index: dict[int, NormalizedSegment] = {}
    for indices in indices_by_speaker.values():
        speaker_segments = normalize_segments([segments[index] for index in indices], normalizer, duration_s)
        segments_by_index.update(zip(indices, speaker_segments, strict=True))
    return [segments_by_index[index] for index in range(len(segments))]


def interpolate_token_times_s(segments: Sequence[NormalizedSegment]) -> list[float]:
    """Estimate the midpoint of each token in `segments`, assuming a constant speech rate within a segment."""
    return [
        segment.start_s + (segment.end_s - segment.start_s) * (index + 0.5) / len(segment.tokens)
        for segment in segments
        for index in range(len(segment.tokens))
    ]


def align_tokens(reference: Sequence[str], hypothesis: Sequence[str]) -> list[EditOperation]:
    """Return a Levenshtein alignment of `reference` and `hypothesis`, including the matching tokens."""
    edits = []
    opcodes = Levenshtein.opcodes(reference, hypothesis).as_list()
    for tag, reference_start, reference_end, hypothesis_start, hypothesis_end in opcodes:
        for offset in range(max(reference_end - reference_start, hypothesis_end - hypothesis_start)):
            reference_index = None if tag == "insert" else reference_start + offset
            hypothesis_index = None if tag == "delete" else hypothesis_start + offset
            edits.append(EditOperation(reference_index, hypothesis_index, tag != "equal"))
    return edits


def map_edits_to_reference(edits: Sequence[EditOperation]) -> list[int]:
    """Return a reference token index for each of `edits`. An insertion gets the index of the preceding token."""
    reference_indices = []
    reference_index = 0
    for edit in edits:
        if edit.reference_index is not None:
            reference_index = edit.reference_index
        reference_indices.append(reference_index)
    return reference_indices
