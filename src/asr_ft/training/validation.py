"""Periodic evaluation during training: its data, its generation metrics and the early stopping rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from asr_ft.config.schema import RunConfig
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.evaluation.evaluators import Evaluator
from asr_ft.evaluation.results import HELD_OUT, EvaluationOptions
from asr_ft.files import get_cache_directory
from asr_ft.training.arguments import OBJECTIVE_METRIC, TrainingSetup
from asr_ft.training.forward import TrainingForward
from asr_ft.training.tracking import ExperimentTracker


def build_evaluation_options(config: RunConfig, setup: TrainingSetup) -> EvaluationOptions:
    """Return the options of the run's periodic and final evaluations."""
    return EvaluationOptions(
        device=str(setup.args.device),
        normalization=config.eval.normalize,
        batch_size=config.eval.batch_size,
        judge=config.eval.judge,
        loss_weights=config.loss,
        cache_directory=get_cache_directory(config.data.cache_dir),
    )


def select_validation_subset(
    evaluator: Evaluator, held_out: Sequence[Recording], max_duration_s: float, setup: TrainingSetup
) -> list[Recording]:
    """Return a fixed sample of about `max_duration_s` of `held_out`, or [] if periodic evaluation is disabled.

    Raise UserError if `evaluator` cannot compute every metric of `setup.objective` on that sample.
    """
    strategy = setup.args.eval_strategy
    if strategy == "no":
        return []
    if not held_out:
        raise UserError(f"trainer.eval_strategy={strategy.value} needs held-out data. Set data.eval_dir.")
    subset = _sample_by_source(held_out, max_duration_s)
    available_metrics = ["loss", *evaluator.list_periodic_metrics(subset)]
    if unavailable_metrics := setup.objective.keys() - set(available_metrics):
        raise UserError(
            f"trainer.metric_for_best_model: {min(unavailable_metrics)} is not available for this model and held-out "
            f"data. Choose from {', '.join(available_metrics)}. docs/evaluation.md lists what each metric requires."
        )
    return subset


def _sample_by_source(recordings: Sequence[Recording], max_duration_s: float) -> list[Recording]:
    """Sample an equal duration from each source, so that a long meeting does not displace the non-speech examples."""
    duration_by_source_s = dict.fromkeys((recording.source for recording in recordings), 0.0)
    max_source_duration_s = max_duration_s / len(duration_by_source_s)
    selected_recordings = []
    for index in np.random.default_rng(0).permutation(len(recordings)).tolist():
        recording = recordings[index]
        if duration_by_source_s[recording.source] < max_source_duration_s:
            duration_by_source_s[recording.source] += recording.known_duration_s
            selected_recordings.append(recording)
    return selected_recordings


@dataclass(frozen=True)
class GenerationEvaluator:
    """Generates with the current weights for each of `references`, and logs samples to `tracker`."""

    forward: TrainingForward
    evaluator: Evaluator
    references: Sequence[Recording]
    tracker: ExperimentTracker

    def __call__(self, step: int) -> dict[str, float]:
        """Return an ASR model's error rates. A TTS model has none, and synthesizes only if `tracker` is enabled."""
        with self.forward.suspend_patches():
            result = self.evaluator.evaluate_periodically(self.forward.model, self.references, self.tracker.is_enabled)
        self.tracker.log_evaluation_samples(result, step)
        scores = result.scores_by_dataset.get(HELD_OUT)
        return scores.get_rates() if scores else {}


def is_patience_exhausted(history: Sequence[Mapping[str, float]], patience: int) -> bool:
    """Return whether `patience` evaluations have followed the best one in `history`, which a resume restores."""
    key = f"eval_{OBJECTIVE_METRIC}"
    objective_values = [entry[key] for entry in history if key in entry]
    if not objective_values:
        return False
    best_index = objective_values.index(min(objective_values))
    return len(objective_values) - 1 - best_index >= patience
