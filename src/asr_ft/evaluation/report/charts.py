"""Compute the geometry of the report's charts, as fractions of their width and height. The templates render SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from asr_ft.evaluation.report.metric_descriptions import METRIC_DESCRIPTIONS
from asr_ft.evaluation.report.truncation import TruncatedList, truncate_list
from asr_ft.scoring.alignment import NormalizedSegment
from asr_ft.scoring.matching import get_display_name
from asr_ft.scoring.scores import Scores

MAX_POINTS = 300
MAX_TIMELINES = 3
MAX_SPEAKER_TRACKS = 12

type Series = list[tuple[float, float]]
"""The x and y values of one line."""


class Chart(NamedTuple):
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    """The position and the label of each tick."""
    y_ticks: list[tuple[float, str]]
    lines: dict[str, TruncatedList[tuple[float, float, float]]]
    """The x position, the y position and the unscaled y value of each point, by series name."""


class SpeakerTrack(NamedTuple):
    speaker: str
    bars: list[tuple[float, float, str]]
    """The start position, the width and the text of each segment."""


class SpeakerTimeline(NamedTuple):
    name: str
    duration_s: float
    tracks_by_transcript: dict[str, TruncatedList[SpeakerTrack]]
    """The tracks of `reference`, and those of each model by its name."""


def build_training_charts(history: Sequence[Mapping[str, float]], models: Mapping[str, Scores]) -> list[Chart]:
    """Plot the losses in `history`, and the primary metric of `models`, against the training step."""
    losses = {"training": _extract_series(history, "loss"), "held out": _extract_series(history, "eval_loss")}
    charts = [_build_chart("Loss", "step", losses)]
    if models:
        metric = next(iter(models.values())).primary_metric
        rates = {"held out": _extract_series(history, f"eval_{metric}", scale=100)}
        charts.append(_build_chart(f"{METRIC_DESCRIPTIONS[metric].name}, %", "step", rates))
    return [chart for chart in charts if chart is not None]


def _extract_series(history: Sequence[Mapping[str, float]], key: str, scale: float = 1) -> Series:
    """Return the values of `key` in `history` times `scale`."""
    return [(entry["step"], scale * entry[key]) for entry in history if key in entry]


def build_rank_chart(metric: str, rows: Sequence[Mapping[str, Any]], base_score: float | None) -> Chart | None:
    """Plot `metric` against the LoRA rank, with one line for each combination of the other sweep overrides.

    Return None if `rows` have fewer than two distinct ranks.
    """
    scale = 1 if metric == "loss" else 100
    series_by_name: dict[str, Series] = {}
    for row in sorted((row for row in rows if row["rank"]), key=lambda row: row["rank"]):
        name = " ".join(override for override in row["swept"] if not override.startswith("lora.r=")) or "tuned"
        series_by_name.setdefault(name, []).append((math.log2(row["rank"]), scale * row["score"]))
    log_ranks = sorted({log_rank for series in series_by_name.values() for log_rank, _ in series})
    if len(log_ranks) < 2:
        return None
    if base_score is not None:
        series_by_name["base"] = [(log_ranks[0], scale * base_score), (log_ranks[-1], scale * base_score)]
    title = "Loss" if metric == "loss" else "Score, %"
    return _build_chart(title, "LoRA rank", series_by_name, {log_rank: f"{2**log_rank:.0f}" for log_rank in log_ranks})


def _build_chart(
    title: str, x_title: str, series_by_name: Mapping[str, Series], x_ticks: Mapping[float, str] | None = None
) -> Chart | None:
    """Subsample each series to MAX_POINTS and scale it to the unit square. Return None if no y value is finite."""
    subsampled = {name: series[:: 1 + len(series) // MAX_POINTS] for name, series in series_by_name.items() if series}
    points = [point for series in subsampled.values() for point in series if math.isfinite(point[1])]
    if not points:
        return None
    x_values, y_values = zip(*points, strict=True)
    x_ticks = x_ticks or _compute_ticks(max(x_values))
    y_ticks = _compute_ticks(max(y_values))
    scale_x = _create_scale(x_ticks)
    scale_y = _create_scale(y_ticks)
    lines = {}
    for name, series in subsampled.items():
        scaled_points = [(scale_x(x_value), scale_y(y_value), y_value) for x_value, y_value in series]
        lines[name] = TruncatedList(scaled_points, len(series_by_name[name]))
    return Chart(
        title=title,
        x_title=x_title,
        x_ticks=[(scale_x(value), label) for value, label in x_ticks.items()],
        y_ticks=[(scale_y(value), label) for value, label in y_ticks.items()],
        lines=lines,
    )


def _compute_ticks(max_value: float) -> dict[float, str]:
    """Return up to six round tick values with their labels, from zero to at least `max_value`."""
    max_value = max_value or 1
    magnitude = 10 ** math.floor(math.log10(max_value / 5))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 5 >= max_value)
    return {index * step: f"{index * step:g}" for index in range(math.ceil(max_value / step) + 1)}


def _create_scale(ticks: Mapping[float, str]) -> Callable[[float], float]:
    """Return a function that maps the range of `ticks` to [0, 1]."""
    return lambda value: round((value - min(ticks)) / (max(ticks) - min(ticks)), 4)


def build_speaker_timelines(models: Mapping[str, Scores]) -> TruncatedList[SpeakerTimeline]:
    """Return the speaker activity in the reference and each of `models`, for the recordings with the most segments."""
    pairs_by_recording = [
        pairs for pairs in zip(*(scores.pairs for scores in models.values()), strict=True) if pairs[0].has_speakers
    ]
    pairs_by_recording.sort(key=lambda pairs: -len(pairs[0].reference_segments))
    timelines = []
    for pairs in pairs_by_recording[:MAX_TIMELINES]:
        duration_s = max(pair.duration_s for pair in pairs) or 1
        tracks = {"reference": _build_speaker_tracks(pairs[0].reference_segments, duration_s)}
        for model_name, pair in zip(models, pairs, strict=True):
            tracks[model_name] = _build_speaker_tracks(pair.hypothesis_segments, duration_s)
        timelines.append(SpeakerTimeline(get_display_name(pairs[0].reference), duration_s, tracks))
    return TruncatedList(timelines, len(pairs_by_recording))


def _build_speaker_tracks(segments: Sequence[NormalizedSegment], duration_s: float) -> TruncatedList[SpeakerTrack]:
    """Return a track for each speaker in `segments`, or one empty track if there is no speech."""
    speech_segments = [segment for segment in segments if segment.is_speech]
    speakers = list(dict.fromkeys(segment.speaker for segment in speech_segments)) or [None]
    tracks = []
    for speaker in speakers:
        bars = [
            (segment.start_s / duration_s, (segment.end_s - segment.start_s) / duration_s, segment.text)
            for segment in speech_segments
            if segment.speaker == speaker
        ]
        tracks.append(SpeakerTrack(speaker or "", bars))
    return truncate_list(tracks, MAX_SPEAKER_TRACKS)
