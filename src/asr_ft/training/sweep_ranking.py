"""Rank the runs of a sweep by an objective, and write the sweep's summary."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_ft.config.compose import SweepJob
from asr_ft.evaluation.comparison import BASE, TUNED
from asr_ft.evaluation.report import write_sweep_report
from asr_ft.evaluation.results import HELD_OUT
from asr_ft.files import write_atomic
from asr_ft.scoring.metrics import METRIC_DISPLAY_NAMES, compute_objective, parse_objective
from asr_ft.training.run import RunResult
from asr_ft.training.run_directory import REPORT_FILE, SWEEP_FILE

SWEEP_REPORT_FILE = "sweep.html"


@dataclass(frozen=True)
class SweepRanking:
    metric: str
    """The formula of the objective."""
    base_score: float | None
    """The base model's value of `metric`, if it was measured and is the same for all runs."""
    rows: list[dict[str, Any]]
    """The `runs` entry of sweep.json, with the best run first."""
    report_path: Path


def rank_sweep_runs(jobs: Sequence[SweepJob], results: Sequence[RunResult]) -> SweepRanking:
    """Rank the `results` of `jobs`, and write sweep.json and its report to their common parent directory."""
    sweep_directory = Path(os.path.commonpath([result.directory.parent for result in results]))
    metric = _select_ranking_metric(jobs, results)
    weights = parse_objective(metric)
    rows = [
        {
            "swept": list(job.sweep_overrides),
            "score": compute_objective(weights, _get_metric_values(result.metrics, TUNED)),
            "rank": job.config.lora.r if job.config.lora.enabled else None,
            "trainable_parameters": result.metrics["trainable_parameters"],
            "seconds": result.metrics["seconds"]["train"],
            "report": (result.directory / REPORT_FILE).relative_to(sweep_directory).as_posix(),
        }
        for job, result in zip(jobs, results, strict=True)
    ]
    rows.sort(key=lambda row: row["score"])
    base_score = _compute_base_score(weights, results)
    summary = json.dumps({"metric": metric, "base": base_score, "runs": rows}, ensure_ascii=False, indent=2)
    write_atomic(sweep_directory / SWEEP_FILE, f"{summary}\n".encode())
    report_path = sweep_directory / SWEEP_REPORT_FILE
    write_sweep_report(report_path, metric, rows, base_score)
    return SweepRanking(metric, base_score, rows, report_path)


def _select_ranking_metric(jobs: Sequence[SweepJob], results: Sequence[RunResult]) -> str:
    """Return the first metric in all `results`: `trainer.metric_for_best_model`, the primary metric, or the loss.

    TTS runs are ranked by their held-out loss, because an error rate does not measure voice similarity.
    """
    values_by_run = [_get_metric_values(result.metrics, TUNED) for result in results]
    configured_formula = jobs[0].config.trainer.get("metric_for_best_model")
    primary_metric = results[0].metrics.get(HELD_OUT, {}).get(TUNED, {}).get("headline")
    for formula in (configured_formula, primary_metric):
        if formula and all(parse_objective(formula).keys() <= values.keys() for values in values_by_run):
            return formula
    return "loss"


def _compute_base_score(weights: Mapping[str, float], results: Sequence[RunResult]) -> float | None:
    if "loss" in weights:
        return None
    scores = {compute_objective(weights, _get_metric_values(result.metrics, BASE)) for result in results}
    return scores.pop() if len(scores) == 1 else None


def _get_metric_values(metrics: dict[str, Any], model_name: str) -> dict[str, float]:
    """Return the error rates of `model_name` (BASE or TUNED) in a run's `metrics`, and the run's final loss."""
    if "eval_loss" in metrics:
        return {"loss": metrics["eval_loss"][model_name]}
    scores = metrics.get(HELD_OUT, {}).get(model_name, {})
    rates = {name: scores[name]["rate"] for name in METRIC_DISPLAY_NAMES if name in scores}
    return rates | {"loss": _get_final_loss(metrics)}


def _get_final_loss(metrics: dict[str, Any]) -> float:
    """Return the held-out loss of the run's selected checkpoint, or its training loss if it measured none."""
    losses_by_step = {entry["step"]: entry["eval_loss"] for entry in metrics["history"] if "eval_loss" in entry}
    if not losses_by_step:
        return metrics["train_loss"]
    return losses_by_step.get(metrics.get("best_step"), losses_by_step[max(losses_by_step)])
