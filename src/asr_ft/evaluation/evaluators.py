"""The evaluator protocol and its factory, which make callers independent of the model's task (ASR or TTS)."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from asr_ft.data.recording import Recording
from asr_ft.evaluation.asr import ASREvaluator
from asr_ft.evaluation.results import Datasets, EvaluationOptions, ModelEvaluation
from asr_ft.evaluation.tts import TTSEvaluator
from asr_ft.models.base import ModelSpec, Task
from asr_ft.models.model_source import ModelSource


class Evaluator(Protocol):
    def validate_options(self) -> None:
        """Raise UserError, without loading weights, if `evaluate_source` would fail on its options."""

    def list_periodic_metrics(self, references: Sequence[Recording]) -> list[str]:
        """Return the names of the metrics that `evaluate_periodically` yields for `references`."""

    def evaluate_source(self, source: ModelSource, datasets: Datasets, cache_directory: Path | None) -> ModelEvaluation:
        """Evaluate the model of `source` on each of `datasets`.

        With `cache_directory`, the model must have no adapter, and it is loaded only for outputs that are not cached.
        """

    def evaluate_periodically(
        self, model: Any, references: Sequence[Recording], include_speech: bool
    ) -> ModelEvaluation:
        """Evaluate a LoadedModel during training. Any scores are under HELD_OUT.

        A TTS model returns speech samples if `include_speech` is set, and no scores.
        """


_EVALUATORS: dict[Task, Callable[[Any, EvaluationOptions], Evaluator]] = {"asr": ASREvaluator, "tts": TTSEvaluator}


def create_evaluator(spec: ModelSpec, options: EvaluationOptions) -> Evaluator:
    return _EVALUATORS[spec.task](spec, options)
