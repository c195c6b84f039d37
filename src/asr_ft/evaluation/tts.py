"""Evaluate a TTS model by its loss, and by scoring an ASR model's transcripts of its speech."""

import base64
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import ModelConfig, SynthesisOptions
from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.fingerprints import Json
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.evaluation.lazy_model import LazyModel
from asr_ft.evaluation.output_cache import Output, OutputJob, compute_audio_keys
from asr_ft.evaluation.results import HELD_OUT, Datasets, EvaluationOptions, ModelEvaluation
from asr_ft.evaluation.transcript_codec import restore_transcript, serialize_transcript
from asr_ft.evaluation.tts_loss import compute_mean_loss
from asr_ft.inference.synthesizer import Synthesizer
from asr_ft.inference.transcriber import Transcriber
from asr_ft.models.model_source import ModelSource, resolve_model_source
from asr_ft.models.protocols import validate_language
from asr_ft.models.registry import create_spec
from asr_ft.models.tts import AnyTTSModel, Speech, TTSSpec
from asr_ft.progress import report_progress
from asr_ft.scoring.scores import Scores, compute_scores

SPEECH_SAMPLE_COUNT = 4
WAVEFORM_DTYPE = "<f4"


class _Sentence(NamedTuple):
    reference: Recording
    is_speech_sample: bool
    """Whether its output includes the synthesized waveform."""


@dataclass(frozen=True)
class TTSEvaluator:
    spec: TTSSpec
    options: EvaluationOptions

    def validate_options(self) -> None:
        validate_language(create_spec(ModelConfig(path=self.options.judge)), self.spec.model_config.language)

    def list_periodic_metrics(self, references: Sequence[Recording]) -> list[str]:
        """Return no metrics, because error rates need the `options.judge` model, which training does not load."""
        return []

    def evaluate_source(self, source: ModelSource, datasets: Datasets, cache_directory: Path | None) -> ModelEvaluation:
        options = self.options
        model = LazyModel(Synthesizer.from_source, source, options.device)
        scores_by_dataset = {}
        samples_by_dataset = {}
        for name, references in datasets.items():
            scores_by_dataset[name], samples_by_dataset[name] = self._score_dataset(model, references, cache_directory)
        loss = None
        if options.loss_weights is not None and HELD_OUT in datasets:
            loss = compute_mean_loss(
                model, datasets[HELD_OUT], options.loss_weights, options.cache_directory, cache_directory
            )
        return ModelEvaluation(scores_by_dataset, samples_by_dataset.get(HELD_OUT, []), loss)

    def evaluate_periodically(
        self, model: AnyTTSModel, references: Sequence[Recording], include_speech: bool
    ) -> ModelEvaluation:
        leading_references = references[:SPEECH_SAMPLE_COUNT] if include_speech else []
        return ModelEvaluation(speech_samples=list(self._iter_syntheses(model, leading_references)))

    @cached_property
    def _judge(self) -> LazyModel[Transcriber]:
        options = self.options
        language = self.spec.model_config.language
        source = resolve_model_source(options.judge, None, language=language, **options.judge_options)
        return LazyModel(Transcriber.from_source, source, options.device)

    @property
    def _synthesis_options(self) -> SynthesisOptions:
        return SynthesisOptions(seed=self.options.decoding.seed)

    def _score_dataset(
        self, model: LazyModel[Synthesizer], references: Sequence[Recording], cache_directory: Path | None
    ) -> tuple[Scores, list[Speech]]:
        """Return the scores of the judge's transcripts, and the first SPEECH_SAMPLE_COUNT syntheses."""
        sentences = [_Sentence(reference, index < SPEECH_SAMPLE_COUNT) for index, reference in enumerate(references)]

        def compute_outputs(shard: Sequence[_Sentence]) -> list[Output]:
            return self._synthesize_and_transcribe(model.manager.model, self._judge.manager, shard)

        def serialize_inputs() -> list[Json]:
            voice_prompts = [reference.voice_prompt for reference in references]
            audio_keys = compute_audio_keys(list(filter(None, voice_prompts)))
            prompt_keys = [audio_keys[prompt] if prompt else None for prompt in voice_prompts]
            return [
                [reference.text, reference.language, prompt_key, is_speech_sample, asdict(self._synthesis_options)]
                for (reference, is_speech_sample), prompt_key in zip(sentences, prompt_keys, strict=True)
            ]

        job = OutputJob("transcripts", sentences, [model, self._judge], compute_outputs, serialize_inputs)
        outputs = job.run(cache_directory)
        hypotheses = [restore_transcript(Recording(Path()), output["transcript"]) for output in outputs]
        speech_samples = [_restore_speech(output["speech"]) for output in outputs[:SPEECH_SAMPLE_COUNT]]
        scores = compute_scores(references, hypotheses, self.options.normalization, score_diarization=False)
        return scores, speech_samples

    def _synthesize_and_transcribe(
        self, model: AnyTTSModel, transcriber: Transcriber, sentences: Sequence[_Sentence]
    ) -> list[Output]:
        """Return the transcript of each sentence's synthesis. Speech that reaches the length limit is flagged."""
        requests = {}
        speech_samples = {}
        # A batch takes as many steps as its longest sentence, so similar lengths are batched together.
        indices = sorted(range(len(sentences)), key=lambda index: -len(sentences[index].reference.text))
        syntheses = self._iter_syntheses(model, [sentences[index].reference for index in indices])
        with tempfile.TemporaryDirectory() as directory:
            for index, speech in zip(indices, syntheses, strict=True):
                reference, is_speech_sample = sentences[index]
                audio_path = Path(directory) / f"{index}.wav"
                speech.save(audio_path)
                quality_flags = ("loop",) if speech.ran_away else ()
                requests[index] = Recording(audio_path, language=reference.language, flaws=quality_flags)
                speech_samples[index] = _serialize_speech(speech) if is_speech_sample else None
            hypotheses = transcriber.transcribe_many(list(requests.values()), self.options.batch_size)
        # The scores use the quality flags of the synthesis instead of those of the transcription.
        transcripts = {
            index: serialize_transcript(replace(hypothesis, flaws=requests[index].flaws))
            for index, hypothesis in zip(indices, hypotheses, strict=True)
        }
        return [{"transcript": transcripts[index], "speech": speech_samples[index]} for index in range(len(sentences))]

    def _iter_syntheses(self, model: AnyTTSModel, references: Sequence[Recording]) -> Iterator[Speech]:
        """Yield the synthesis of each of `references`, in the voice of its `ref_audio` if `model` can use that."""
        with report_progress("Synthesizing", len(references), unit="sentences") as progress:
            for batch in itertools.batched(references, self.options.batch_size, strict=False):
                texts = [reference.text for reference in batch]
                prompt_waveforms = [_load_voice_prompt(model.spec, reference) for reference in batch]
                try:
                    yield from model.synthesize_batch(texts, prompt_waveforms, self._synthesis_options)
                except torch.OutOfMemoryError as error:
                    raise UserError(
                        f"The GPU ran out of memory while synthesizing {len(batch)} sentences at once. "
                        "Lower eval.batch_size or --batch_size."
                    ) from error
                progress.advance(len(batch))


def _load_voice_prompt(spec: TTSSpec, reference: Recording) -> Samples | None:
    if not (reference.voice_prompt and spec.supports_audio_only_prompt):
        return None
    (waveform,) = load_waveforms([reference.voice_prompt], spec.sample_rate)
    return waveform


def _serialize_speech(speech: Speech) -> Output:
    samples = base64.b64encode(speech.samples.astype(WAVEFORM_DTYPE).tobytes()).decode()
    return {"samples": samples, "sample_rate": speech.sample_rate, "is_truncated": speech.ran_away}


def _restore_speech(output: Output) -> Speech:
    samples = np.frombuffer(base64.b64decode(output["samples"]), WAVEFORM_DTYPE).astype(np.float32)
    return Speech(samples, output["sample_rate"], output["is_truncated"])
