"""Evaluate an ASR model by scoring the transcripts that it generates."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from asr_ft.data.fingerprints import Json
from asr_ft.data.recording import Recording
from asr_ft.evaluation.lazy_model import LazyModel
from asr_ft.evaluation.output_cache import Output, OutputJob, compute_audio_keys
from asr_ft.evaluation.results import HELD_OUT, Datasets, EvaluationOptions, ModelEvaluation
from asr_ft.evaluation.transcript_codec import restore_transcript, serialize_transcript
from asr_ft.inference.transcriber import Transcriber
from asr_ft.models.asr import AnyASRModel, ASRSpec
from asr_ft.models.model_source import ModelSource
from asr_ft.scoring.scores import Scores, compute_scores, list_available_metrics


@dataclass(frozen=True)
class ASREvaluator:
    spec: ASRSpec
    options: EvaluationOptions

    def validate_options(self) -> None:
        """Accept all options, because ASR evaluation loads no second model."""

    def list_periodic_metrics(self, references: Sequence[Recording]) -> list[str]:
        return list_available_metrics(references, self.options.normalization, self.spec.supports_diarization)

    def evaluate_source(self, source: ModelSource, datasets: Datasets, cache_directory: Path | None) -> ModelEvaluation:
        load = partial(Transcriber.from_source, draft_model=self.options.draft_model)
        model = LazyModel(load, source, self.options.device)
        return ModelEvaluation(
            {name: self._score_dataset(model, references, cache_directory) for name, references in datasets.items()}
        )

    def evaluate_periodically(
        self, model: AnyASRModel, references: Sequence[Recording], include_speech: bool
    ) -> ModelEvaluation:
        lazy_model = LazyModel(lambda *_: Transcriber.from_model(model), ModelSource(model.spec), self.options.device)
        return ModelEvaluation({HELD_OUT: self._score_dataset(lazy_model, references, cache_directory=None)})

    def _score_dataset(
        self, model: LazyModel[Transcriber], references: Sequence[Recording], cache_directory: Path | None
    ) -> Scores:
        """Transcribe and score `references`. Their hotwords are scored even if the prompt omits them."""
        options = self.options
        requests = references if options.use_context else [replace(reference, context=()) for reference in references]

        def transcribe_shard(shard: Sequence[Recording]) -> list[Output]:
            hypotheses = model.manager.transcribe_many(shard, options.batch_size, options.decoding)
            return list(map(serialize_transcript, hypotheses))

        def serialize_inputs() -> list[Json]:
            audio_keys = compute_audio_keys(requests)
            decoding = asdict(options.decoding)
            return [[audio_keys[request], request.context, request.language, decoding] for request in requests]

        job = OutputJob("transcripts", requests, [model], transcribe_shard, serialize_inputs)
        hypotheses = list(map(restore_transcript, requests, job.run(cache_directory), strict=True))
        return compute_scores(references, hypotheses, options.normalization, self.spec.supports_diarization)
