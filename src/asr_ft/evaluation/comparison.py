"""Evaluate a tuned model against its base. `train` and `evaluate` both use this module."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from asr_ft.data.recording import Recording
from asr_ft.evaluation.evaluators import create_evaluator
from asr_ft.evaluation.report import ReportData
from asr_ft.evaluation.report.audio_samples import AudioComparison
from asr_ft.evaluation.results import HELD_OUT, OUT_OF_DOMAIN, Datasets, EvaluationOptions, ModelEvaluation
from asr_ft.models.model_source import ModelSource
from asr_ft.runtime import distributed
from asr_ft.scoring.comparison import serialize_comparison
from asr_ft.scoring.scores import Scores

log = logging.getLogger(__name__)

# These names are keys of metrics.json.
BASE = "base"
TUNED = "tuned"


@dataclass(frozen=True)
class Comparison:
    datasets: Datasets
    evaluations: Mapping[str, ModelEvaluation]
    """The result of each model by name, with the base model first."""

    def get_scores(self, dataset_name: str) -> dict[str, Scores]:
        """Return each model's scores on `dataset_name`, or {} if there is no such dataset."""
        if dataset_name not in self.datasets:
            return {}
        return {name: evaluation.scores_by_dataset[dataset_name] for name, evaluation in self.evaluations.items()}

    def get_losses(self) -> dict[str, float]:
        return {name: evaluation.loss for name, evaluation in self.evaluations.items() if evaluation.loss is not None}

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of metrics.json."""
        entries: dict[str, Any] = {name: serialize_comparison(self.get_scores(name)) for name in self.datasets}
        if losses := self.get_losses():
            entries["eval_loss"] = losses
        return entries

    def build_report(self, title: str, include_audio: bool = True) -> ReportData:
        """Return a report of the scores. A training run adds its curves and its summary."""
        return ReportData(
            title,
            held_out=self.get_scores(HELD_OUT),
            out_of_domain=self.get_scores(OUT_OF_DOMAIN),
            include_audio=include_audio,
            audio_samples=self._collect_audio_samples(self.datasets.get(HELD_OUT, [])) if include_audio else [],
        )

    def _collect_audio_samples(self, references: Sequence[Recording]) -> list[AudioComparison]:
        """Pair each of `references` that has speech samples with every model's synthesis of it."""
        samples_by_model = [evaluation.speech_samples for evaluation in self.evaluations.values()]
        comparisons = []
        for reference, *syntheses in zip(references, *samples_by_model, strict=False):
            clips = [(speech.samples, speech.sample_rate) for speech in syntheses]
            comparisons.append(AudioComparison(reference, dict(zip(self.evaluations, clips, strict=True))))
        return comparisons


def compare_models(sources: Mapping[str, ModelSource], datasets: Datasets, options: EvaluationOptions) -> Comparison:
    """Evaluate each of `sources` in turn on the non-empty `datasets`.

    For a tuned model and its base, `sources` is `{BASE: resolve_base_source(tuned), TUNED: tuned}`.
    """
    datasets = {name: references for name, references in datasets.items() if references}
    if not datasets:
        return Comparison({}, {})
    # One evaluator serves all models, so that a TTS evaluator loads its ASR model once.
    evaluator = create_evaluator(list(sources.values())[-1].spec, options)
    evaluations = {}
    for name, source in sources.items():
        # The previous model has reference cycles, and its weights must be freed before the next model loads.
        gc.collect()
        description = f"the {name} model" if name in (BASE, TUNED) else "the model"
        distributed.run_on_rank_zero(partial(log.info, "Scoring %s on the held-out recordings", description))
        cache_directory = options.cache_directory if name == BASE else None
        evaluations[name] = evaluator.evaluate_source(source, datasets, cache_directory)
    return Comparison(datasets, evaluations)
