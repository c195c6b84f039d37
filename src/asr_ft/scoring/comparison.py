"""Compare the scores of a tuned model with those of its base model, with bootstrap confidence intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asr_ft.scoring.metrics import HIGHER_IS_BETTER, Ratio
from asr_ft.scoring.passages import split_into_passages
from asr_ft.scoring.scores import Scores

RESAMPLE_COUNT = 2000
# With fewer recordings, the primary metric's bootstrap resamples passages instead of recordings.
MIN_RECORDINGS_FOR_BOOTSTRAP = 20
# With fewer recordings or passages, no confidence interval is computed.
MIN_BOOTSTRAP_UNITS = 5


@dataclass(frozen=True)
class MetricDelta:
    """The tuned model's rate minus the base model's rate, for one metric."""

    name: str
    change: float
    interval: tuple[float, float] | None
    """The 95% confidence interval of `change`, or None if there is too little data."""

    @property
    def significance(self) -> str:
        if not self.change:
            return "the same"
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "unsure"
        return "better" if (self.change > 0) == (self.name in HIGHER_IS_BETTER) else "worse"

    def to_dict(self) -> dict[str, object]:
        interval = None if self.interval is None else list(self.interval)
        return {"change": self.change, "interval": interval, "verdict": self.significance}


def serialize_comparison(models: Mapping[str, Scores]) -> dict[str, Any]:
    """Return the scores of `models` by name. With exactly two models, the key `changes` has their deltas."""
    comparison = {name: scores.to_dict() for name, scores in models.items()}
    if len(models) == 2:
        comparison["changes"] = {name: delta.to_dict() for name, delta in compare_scores(*models.values()).items()}
    return comparison


def compare_scores(base: Scores, tuned: Scores) -> dict[str, MetricDelta]:
    """Return the delta of each metric that `base` and `tuned` share.

    The intervals come from a paired bootstrap (Bisani and Ney, 2004): both models are scored on the same resamples.
    """
    deltas = {}
    for name in tuned.totals:
        if name not in base.totals:
            continue
        if name == tuned.primary_metric and name in ("wer", "mer") and len(tuned.pairs) < MIN_RECORDINGS_FOR_BOOTSTRAP:
            interval = _bootstrap_confidence_interval(_count_passage_errors(base), _count_passage_errors(tuned))
        else:
            interval = _bootstrap_confidence_interval(base.get_counts(name), tuned.get_counts(name))
        deltas[name] = MetricDelta(name, tuned.totals[name].rate - base.totals[name].rate, interval)
    return deltas


def _count_passage_errors(scores: Scores) -> list[Ratio]:
    return [passage.error_ratio for pair in scores.pairs for passage in split_into_passages(pair)]


def _bootstrap_confidence_interval(
    base_ratios: Sequence[Ratio], tuned_ratios: Sequence[Ratio]
) -> tuple[float, float] | None:
    # The columns are the numerator and denominator of `base_ratios`, then those of `tuned_ratios`.
    counts = np.hstack([np.array(base_ratios, float), np.array(tuned_ratios, float)])
    counts = counts[counts.any(axis=1)]
    if np.count_nonzero(counts[:, 1]) < MIN_BOOTSTRAP_UNITS:
        return None
    rng = np.random.default_rng(0)
    unit_count = len(counts)
    resamples = (rng.integers(unit_count, size=unit_count) for _ in range(RESAMPLE_COUNT))
    totals = np.array([np.bincount(indices, minlength=unit_count) @ counts for indices in resamples])
    totals = totals[(totals[:, 1] > 0) & (totals[:, 3] > 0)]
    lower_bound, upper_bound = np.quantile(totals[:, 2] / totals[:, 3] - totals[:, 0] / totals[:, 1], [0.025, 0.975])
    return float(lower_bound), float(upper_bound)
