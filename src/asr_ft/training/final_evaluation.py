"""Compare the base and the tuned model at the end of a run, and build the run's report."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from asr_ft.config.schema import LoraConfig, RunConfig
from asr_ft.data.corpus import Corpus
from asr_ft.data.issues import group_issues
from asr_ft.evaluation.comparison import BASE, TUNED, Comparison, compare_models
from asr_ft.evaluation.report import ReportData
from asr_ft.evaluation.results import HELD_OUT, OUT_OF_DOMAIN
from asr_ft.models.model_source import resolve_base_source, resolve_model_source
from asr_ft.training.fit import TrainingJob
from asr_ft.training.validation import build_evaluation_options

# The fields of ModelConfig that the base and the tuned model must share for their scores to be comparable.
SHARED_SETTINGS = ("tokenizer", "language", "padding", "hotword_bonus", "attn_implementation", "vad")


def run_final_evaluation(job: TrainingJob, corpus: Corpus) -> Comparison:
    """Evaluate the base model, and the tuned model as it loads from `job.config.output_dir`, on `corpus`."""
    if not corpus.held_out and not corpus.out_of_domain:
        return Comparison({}, {})
    model_config = job.config.model
    tuned_source = resolve_model_source(
        model_config.path,
        job.config.output_dir,
        revision=job.spec.files.commit,
        precision=str(job.setup.compute_dtype).removeprefix("torch."),
        quantization="4bit" if job.placement.load_in_4bit else "none",
        **{name: getattr(model_config, name) for name in SHARED_SETTINGS},
    )
    sources = {BASE: resolve_base_source(tuned_source, model_config.path), TUNED: tuned_source}
    datasets = {HELD_OUT: corpus.held_out, OUT_OF_DOMAIN: corpus.out_of_domain}
    return compare_models(sources, datasets, build_evaluation_options(job.config, job.setup))


def build_run_report(
    config: RunConfig, title: str, corpus: Corpus, comparison: Comparison, metrics: Mapping[str, Any]
) -> ReportData:
    """Return the report of `comparison`, with the training curves and a summary from `metrics`."""
    duration_minutes = sum(recording.known_duration_s for recording in corpus.train) / 60
    summary = {
        "Base model": config.model.path,
        "Tuned": f"{_describe_method(config.lora)}: {metrics['trainable_parameters']:,} weights",
        "Training data": f"{len(corpus.train):,} recordings, {duration_minutes:,.1f} minutes",
        "Training": f"{metrics['steps']:,} steps in {metrics['seconds']['train']:,.0f} s",
        "Data check": ", ".join(group_issues(corpus.issues)) or "no issues",
    }
    if "best_step" in metrics:
        summary["Best checkpoint"] = (
            f"step {metrics['best_step']:,}, selected on this held-out data, so its scores are slightly optimistic"
        )
    if losses := comparison.get_losses():
        summary["Held-out loss"] = " → ".join(f"{loss:.4f} {model_name}" for model_name, loss in losses.items())
        summary["Scores"] = f"of {config.eval.judge}'s transcripts of the synthesized speech"
    warnings = []
    if corpus.scored_on_training_data:
        warnings.append("The held-out recordings were trained on, so these scores measure only memorization.")
    report = comparison.build_report(title, config.eval.report_audio)
    return replace(report, history=metrics["history"], run_summary=summary, warnings=warnings)


def _describe_method(lora_config: LoraConfig) -> str:
    if not lora_config.enabled:
        return "all weights"
    if lora_config.method == "ia3":
        return lora_config.method
    return f"{lora_config.method}, rank {lora_config.r}"
