"""Metric names and training objectives. A metric is a ratio of counts, so it can be summed over recordings."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from asr_ft.errors import UserError, format_suggestion

METRIC_DISPLAY_NAMES = {
    "wer": "WER",
    "mer": "Mixed error rate",
    "cer": "CER",
    "cpwer": "cpWER",
    "tcpwer": "tcpWER",
    "der": "DER",
    "b_wer": "B-WER",
    "u_wer": "U-WER",
    "hotword_recall": "Hotword recall",
    "false_alarms": "Hotword false alarms",
    "silence": "Text on silence",
    "overlap_wer": "WER in overlap",
    "overlap_f1": "Overlap F1",
    "broken": "Looping or broken",
}
HIGHER_IS_BETTER = frozenset({"hotword_recall", "overlap_f1"})
_OBJECTIVE_TERM = re.compile(r"(?:(\d*\.?\d+)\*)?(?:eval_)?(\w+)")


class Ratio(NamedTuple):
    numerator: float
    denominator: float

    @property
    def rate(self) -> float:
        return self.numerator / self.denominator


def serialize_ratio(name: str, ratio: Ratio) -> dict[str, float]:
    """Return the JSON object for `ratio`, the value of the metric `name`."""
    numerator_key = "hits" if name in HIGHER_IS_BETTER else "errors"
    return {numerator_key: round(ratio.numerator, 3), "length": round(ratio.denominator, 3), "rate": ratio.rate}


def order_display_metrics(names: Container[str], primary_metric: str) -> list[str]:
    """Order `names` with `primary_metric` first. WER is omitted unless it is the primary metric.

    WER is misleading for a script without spaces, for which the mixed error rate is primary.
    """
    ordered_names = [primary_metric, *(name for name in METRIC_DISPLAY_NAMES if name not in ("wer", primary_metric))]
    return [name for name in ordered_names if name in names]


def parse_objective(formula: str) -> dict[str, float]:
    """Return the weight of each metric in `formula`, a sum such as `wer+0.3*silence`."""
    valid_names = ["loss", *METRIC_DISPLAY_NAMES]
    weights: dict[str, float] = {}
    for term in formula.replace(" ", "").lower().split("+"):
        match = _OBJECTIVE_TERM.fullmatch(term)
        if not match:
            raise UserError(
                f"trainer.metric_for_best_model={formula} is not a valid objective. "
                "Use a metric name, or a weighted sum such as wer+0.3*silence."
            )
        weight, name = match.groups()
        if name not in valid_names:
            raise UserError(
                f"trainer.metric_for_best_model: {name} is not a metric. {format_suggestion(name, valid_names)}"
            )
        weights[name] = weights.get(name, 0) + float(weight or 1)
    return weights


def compute_objective(weights: Mapping[str, float], rates: Mapping[str, float]) -> float:
    """Return the sum of `rates` weighted by `weights`. Lower is better, so recall and F1 contribute `1 - rate`.

    If `rates` has a mixed error rate, as it does for Chinese, that rate is used for `wer`.
    """
    if "mer" in rates:
        rates = {**rates, "wer": rates["mer"]}
    costs = {name: 1 - rates[name] if name in HIGHER_IS_BETTER else rates[name] for name in weights}
    return sum(weight * costs[name] for name, weight in weights.items())
