"""Render the README.md of an export. It may be published, so it contains no local path and no transcript."""

import json
from pathlib import Path

import yaml

from asr_ft.config.serialization import METRICS_FILE
from asr_ft.models.model_source import ModelSource
from asr_ft.scoring.metrics import METRIC_DISPLAY_NAMES, order_display_metrics

NATIVE_ADAPTER_FORMAT = "adapter"
USAGE_BY_FORMAT = {
    "hf": "Load this directory with transformers, or with `asr-ft transcribe --base_model`.",
    "original": "It has the layout of `microsoft/VibeVoice-ASR`, for Microsoft's code and their vLLM plugin.",
    "voxcpm": 'Load this directory with the `voxcpm` package: `VoxCPM.from_pretrained("DIRECTORY")`.',
    NATIVE_ADAPTER_FORMAT: "Load this adapter with the `voxcpm` package and the `lora_config` in lora_config.json.",
    "ct2": 'Load this directory with faster-whisper: `WhisperModel("DIRECTORY")`.',
}


def render_model_card(source: ModelSource, export_format: str, verification_summary: str) -> str:
    """Return the Markdown model card for an export of `source` in `export_format`."""
    model_config = source.spec.model_config
    base_path = _get_pretrained_model_path(source)
    is_local = Path(base_path).is_absolute()
    base_name = Path(base_path).name if is_local else base_path
    metadata: dict[str, object] = {"tags": ["asr_ft", model_config.family]}
    if not is_local:
        metadata["base_model"] = base_path
    if model_config.language:
        metadata["language"] = model_config.language

    paragraphs = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {_format_title(source, base_name, export_format)}",
        f"{USAGE_BY_FORMAT[export_format]} The license of the base model applies.",
        verification_summary,
    ]
    if model_config.language:
        paragraphs.append(
            f"It was fine-tuned with the language token `{model_config.language}`. Use the same token for inference."
        )
    if source.directory:
        paragraphs += _format_scores(source.directory / METRICS_FILE)
    return "\n\n".join(paragraphs) + "\n"


def _get_pretrained_model_path(source: ModelSource) -> str:
    """Return the model that training started from. After full fine-tuning, `source.spec` is the result instead."""
    if source.tuned and source.adapter is None:
        return source.tuned.base_model or source.spec.model_config.path
    return source.spec.model_config.path


def _format_title(source: ModelSource, base_name: str, export_format: str) -> str:
    if export_format == NATIVE_ADAPTER_FORMAT:
        return f"An adapter for {base_name}"
    if source.adapter:
        return f"{base_name}, merged with its adapter"
    if source.directory:
        return f"{base_name}, fully fine-tuned"
    return f"{base_name}, unchanged"


def _format_scores(metrics_path: Path) -> list[str]:
    """Return a heading and a table of the held-out scores in `metrics_path`, or an empty list if there are none."""
    if not metrics_path.is_file():
        return []
    scores = json.loads(metrics_path.read_bytes()).get("eval")
    if not scores:
        return []
    base_scores = scores["base"]
    tuned_scores = scores["tuned"]
    rows = ["| | Base | Tuned |", "|---|---|---|"]
    for metric in order_display_metrics(tuned_scores, tuned_scores["headline"]):
        if metric in base_scores:
            base_rate = base_scores[metric]["rate"]
            tuned_rate = tuned_scores[metric]["rate"]
            rows.append(f"| {METRIC_DISPLAY_NAMES[metric]} | {base_rate:.2%} | {tuned_rate:.2%} |")
    return [f"## Scores on {tuned_scores['recordings']:,} held-out recordings", "\n".join(rows)]
