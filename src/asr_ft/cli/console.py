"""Console logging and table formatting. Progress and logs go to standard error, and results to standard output."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from asr_ft.scoring.metrics import METRIC_DISPLAY_NAMES, order_display_metrics


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def configure_console_logging() -> Iterator[None]:
    """Send the log of `asr_ft` to standard error, above any progress bar. Ranks other than 0 log only errors."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output defaults to a code page that cannot encode Chinese.
        sys.stdout.reconfigure(encoding="utf-8")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("asr_ft")
    log.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    log.propagate = False
    handler = logging.StreamHandler()
    log.addHandler(handler)
    try:
        with logging_redirect_tqdm([log]):
            yield
    finally:
        log.removeHandler(handler)
        log.propagate = True


def format_score_table(comparison: Mapping[str, Any]) -> str:
    """Format a table with one row per metric and one column per model.

    `comparison` maps model names to serialized scores. Its optional `changes` entry adds a column of deltas.
    """
    deltas = comparison.get("changes", {})
    scores_by_model = {model: scores for model, scores in comparison.items() if model != "changes"}
    last_scores = list(scores_by_model.values())[-1]
    rows = []
    if deltas:
        rows.append(["", *scores_by_model, "change (95% confidence interval)"])
    for metric in order_display_metrics(last_scores, last_scores["headline"]):
        rate_cells = [_format_rate(scores[metric]) if metric in scores else "" for scores in scores_by_model.values()]
        delta_cell = _format_delta(deltas[metric]) if metric in deltas else ""
        rows.append([METRIC_DISPLAY_NAMES[metric], *rate_cells, delta_cell])
    footer = f"{last_scores['recordings']:,} recordings; normalization: {last_scores['normalization']}"
    return f"{format_table(rows)}\n{footer}"


def _format_rate(ratio: Mapping[str, float]) -> str:
    numerator = ratio["errors"] if "errors" in ratio else ratio["hits"]
    return f"{ratio['rate']:7.2%} ({numerator:.0f}/{ratio['length']:.0f})"


def _format_delta(delta: Mapping[str, Any]) -> str:
    """Format `delta` in percentage points, with its confidence interval and its significance."""
    text = f"{100 * delta['change']:+5.1f}"
    if delta["interval"]:
        lower_bound, upper_bound = delta["interval"]
        text += f" ({100 * lower_bound:+.1f} to {100 * upper_bound:+.1f})"
    return f"{text} {delta['verdict']}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded_rows = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    return "\n".join("   ".join(row).rstrip() for row in padded_rows)
