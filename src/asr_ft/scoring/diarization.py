"""Speaker metrics: cpWER and tcpWER from MeetEval, and DER and overlap F1 from pyannote."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from asr_ft.data.stm_markup import TimeRange, subtract_ranges
from asr_ft.scoring.alignment import NormalizedSegment
from asr_ft.scoring.metrics import Ratio

log = logging.getLogger(__name__)

COLLAR_S = 5
MAX_SPEAKERS = 20
"""The maximum number of speakers in a recording that MeetEval accepts."""


def find_overlap_intervals(segments: Sequence[NormalizedSegment]) -> list[TimeRange]:
    """Return the time ranges in which `segments` have two or more active speakers."""
    events = [
        (time_s, delta, segment.speaker)
        for segment in segments
        if segment.speaker is not None
        for time_s, delta in ((segment.start_s, 1), (segment.end_s, -1))
    ]
    active_segment_counts: Counter[str] = Counter()
    intervals = []
    previous_time_s = 0.0
    for time_s, delta, speaker in sorted(events):
        active_speaker_count = sum(segment_count > 0 for segment_count in active_segment_counts.values())
        if active_speaker_count > 1 and time_s > previous_time_s:
            intervals.append((previous_time_s, time_s))
        active_segment_counts[speaker] += delta
        previous_time_s = time_s
    return intervals


def compute_diarization_counts(
    reference: Sequence[NormalizedSegment],
    hypothesis: Sequence[NormalizedSegment],
    ignored_ranges_s: Sequence[TimeRange] = (),
) -> dict[str, Ratio]:
    """Count DER and overlap F1 outside `ignored_ranges_s`, and cpWER and tcpWER if `reference` has words."""
    from pyannote.metrics.diarization import DiarizationErrorRate

    reference = [segment for segment in reference if segment.is_speech]
    hypothesis = [segment for segment in hypothesis if segment.is_speech]
    end_s = max(segment.end_s for segment in [*reference, *hypothesis])
    evaluation_map = _build_timeline(subtract_ranges([(0, end_s)], ignored_ranges_s))
    components = DiarizationErrorRate().compute_components(
        _build_annotation(reference), _build_annotation(hypothesis), uem=evaluation_map
    )
    error_s = components["missed detection"] + components["false alarm"] + components["confusion"]
    reference_overlap = _build_timeline(find_overlap_intervals(reference)).support()
    hypothesis_overlap = _build_timeline(find_overlap_intervals(hypothesis)).support().crop(evaluation_map)
    true_positive_s = reference_overlap.crop(hypothesis_overlap).duration()
    counts = {
        "der": Ratio(error_s, components["total"]),
        "overlap_f1": Ratio(2 * true_positive_s, reference_overlap.duration() + hypothesis_overlap.duration()),
    }
    speaker_count = len({segment.speaker for segment in reference})
    if any(segment.tokens for segment in reference) and _can_compute_cpwer(speaker_count):
        counts |= _compute_cpwer_counts(reference, hypothesis)
    return counts


def _build_timeline(ranges_s: Sequence[TimeRange]) -> Any:
    from pyannote.core import Segment, Timeline

    return Timeline([Segment(start_s, end_s) for start_s, end_s in ranges_s])


def _build_annotation(segments: Sequence[NormalizedSegment]) -> Any:
    from pyannote.core import Annotation, Segment

    annotation = Annotation()
    for index, segment in enumerate(segments):
        annotation[Segment(segment.start_s, segment.end_s), index] = segment.speaker or ""
    return annotation.support()


@cache
def _can_compute_cpwer(speaker_count: int) -> bool:
    if speaker_count > MAX_SPEAKERS:
        log.warning("cpWER and tcpWER skip recordings with %d speakers. The limit is %d.", speaker_count, MAX_SPEAKERS)
        return False
    return _has_meeteval()


@cache
def _has_meeteval() -> bool:
    if not find_spec("meeteval"):
        log.warning('cpWER and tcpWER are skipped because MeetEval is not installed. Run: pip install ".[meetings]"')
        return False
    # MeetEval logs a warning for every long word and for every speaker with overlapping segments.
    for logger_name in ("preprocess", "time_constrained"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    return True


def _compute_cpwer_counts(
    reference: Sequence[NormalizedSegment], hypothesis: Sequence[NormalizedSegment]
) -> dict[str, Ratio]:
    from meeteval.wer.wer.cp import cp_word_error_rate
    from meeteval.wer.wer.time_constrained import tcp_word_error_rate

    if not any(segment.tokens for segment in hypothesis):
        token_count = sum(len(segment.tokens) for segment in reference)
        return dict.fromkeys(("cpwer", "tcpwer"), Ratio(token_count, token_count))
    reference_seglst = _build_seglst(reference)
    hypothesis_seglst = _build_seglst(_merge_excess_speakers(hypothesis))
    cpwer = cp_word_error_rate(reference_seglst, hypothesis_seglst)
    tcpwer = tcp_word_error_rate(reference_seglst, hypothesis_seglst, collar=COLLAR_S)
    return {"cpwer": Ratio(cpwer.errors, cpwer.length), "tcpwer": Ratio(tcpwer.errors, tcpwer.length)}


def _merge_excess_speakers(segments: Sequence[NormalizedSegment]) -> list[NormalizedSegment]:
    """Merge the speakers with the fewest tokens, because a repetition loop can generate more than MAX_SPEAKERS."""
    token_counts = Counter(segment.speaker for segment in segments for _ in segment.tokens)
    retained_speakers = {speaker for speaker, _ in token_counts.most_common(MAX_SPEAKERS - 1)}
    return [
        segment if segment.speaker in retained_speakers else segment._replace(speaker="merged speakers")
        for segment in segments
    ]


def _build_seglst(segments: Sequence[NormalizedSegment]) -> Any:
    from meeteval.io import SegLST

    entries = [
        {
            "speaker": str(segment.speaker),
            "start_time": segment.start_s,
            "end_time": segment.end_s,
            "words": " ".join(segment.tokens),
        }
        for segment in segments
        if segment.tokens
    ]
    return SegLST(entries)
