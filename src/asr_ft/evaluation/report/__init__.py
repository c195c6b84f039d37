"""Write evaluation and sweep reports, each as one self-contained HTML file without scripts or network requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from asr_ft.evaluation.report import breakdowns, charts, examples
from asr_ft.evaluation.report.audio_samples import AudioComparison
from asr_ft.evaluation.report.metric_descriptions import METRIC_DESCRIPTIONS
from asr_ft.evaluation.report.truncation import TruncatedList
from asr_ft.files import write_atomic
from asr_ft.scoring.comparison import MetricDelta, compare_scores
from asr_ft.scoring.metrics import HIGHER_IS_BETTER, order_display_metrics, parse_objective
from asr_ft.scoring.scores import Scores

type ScoresByModel = Mapping[str, Scores]
"""The scores of `base` and `tuned`, or of a single model under any name."""


@dataclass(frozen=True)
class ReportData:
    """The content of an evaluation report. A section is omitted if its field is empty."""

    title: str
    held_out: ScoresByModel = field(default_factory=dict)
    out_of_domain: ScoresByModel = field(default_factory=dict)
    history: Sequence[Mapping[str, float]] = ()
    """The trainer's log entries, each with a `step`."""
    run_summary: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    include_audio: bool = True
    """Whether the transcript examples embed their audio."""
    audio_samples: Sequence[AudioComparison] = ()


@dataclass(frozen=True)
class _ScoreSummary:
    """The content of the score table for one evaluation set."""

    models: ScoresByModel
    metric_names: list[str]
    """The metrics in display order, the primary metric first."""
    deltas: dict[str, MetricDelta]
    """The last model's rates minus the first model's. It is empty for a single model."""
    recording_count: int
    normalization: str


def write_report(path: Path, report: ReportData) -> None:
    """Render `report` to the HTML file at `path`."""
    held_out = _build_summary(report.held_out)
    context: dict[str, Any] = {
        "report": report,
        "held_out": held_out,
        "audio_samples": TruncatedList(report.audio_samples, held_out.recording_count if held_out else 0),
        "out_of_domain": _build_summary(report.out_of_domain),
        "training_charts": charts.build_training_charts(report.history, report.held_out),
    }
    if report.held_out:
        include_example_audio = report.include_audio and not report.audio_samples
        context |= {
            "breakdowns": breakdowns.compute_breakdowns(report.held_out),
            "confusions": breakdowns.count_confusions(report.held_out),
            "examples_by_title": examples.select_examples(report.held_out, include_example_audio),
            "timelines": charts.build_speaker_timelines(report.held_out),
        }
    _render_to_file(path, "report.html", context)


def write_sweep_report(path: Path, metric: str, rows: Sequence[Mapping[str, Any]], base_score: float | None) -> None:
    """Render a sweep's ranking by `metric` to the HTML file at `path`. `rows` are sweep.json's `runs`, best first."""
    context = {
        "metric": metric,
        "objective_metrics": list(parse_objective(metric)),
        "inverted_metrics": HIGHER_IS_BETTER,
        "rows": rows,
        "base_score": base_score,
        "rank_chart": charts.build_rank_chart(metric, rows, base_score),
    }
    _render_to_file(path, "sweep.html", context)


def _build_summary(models: ScoresByModel) -> _ScoreSummary | None:
    if not models:
        return None
    *baseline_scores, scores = models.values()
    return _ScoreSummary(
        models=models,
        metric_names=order_display_metrics(scores.totals, scores.primary_metric),
        deltas=compare_scores(baseline_scores[0], scores) if baseline_scores else {},
        recording_count=len(scores.pairs),
        normalization=scores.normalization,
    )


def _render_to_file(path: Path, template_name: str, context: Mapping[str, Any]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        # By default, Jinja renders a misspelled or renamed attribute as an empty string.
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda rate: f"{rate:.1%}",
        "percentage_points": lambda delta: f"{100 * delta:+.1f}".replace("-", "−"),
        "integer": lambda value: f"{value:,.0f}",
    }
    html = environment.get_template(template_name).render(context, metric_descriptions=METRIC_DESCRIPTIONS)
    write_atomic(path, html.encode(errors="replace"))
