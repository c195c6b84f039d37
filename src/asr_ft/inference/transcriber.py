"""The Python interface for transcription."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from asr_ft.config.schema import DEFAULT_INFERENCE_BATCH_SIZE, Decoding
from asr_ft.data.audio_metadata import try_resolve_durations
from asr_ft.data.recording import Recording, Segment, slice_recording, sum_durations_s
from asr_ft.errors import UserError, raise_if_errors
from asr_ft.generation.engine import Engine
from asr_ft.inference.adapter_manager import AdapterManager
from asr_ft.inference.job import Job, Runners
from asr_ft.models.asr import AnyASRModel, ASRSpec
from asr_ft.models.model_source import ModelSource, resolve_model_source
from asr_ft.models.task import ASRRunner
from asr_ft.progress import report_progress
from asr_ft.text.context import parse_context

DEFAULT_DECODING = Decoding()

type SegmentCallback = Callable[[int, Segment], None]
"""Receives the index of a recording and each of its segments as soon as it is final. It may raise to cancel."""
type ErrorCallback = Callable[[int, UserError], None]
"""Receives the index of a recording that cannot be read, and the error."""


class Transcriber(AdapterManager[AnyASRModel]):
    """A loaded ASR model. Its output is deterministic.

    `base_model`, `revision`, `tokenizer`, `language` and `hotword_bonus` default to those of the run in `lora_path`.
    With `vad=False`, audio without detected speech, such as singing, is decoded too. `draft_model` names a small
    model whose transcript speeds up the decoding of a speech LLM, without changing its output.
    """

    task = "asr"
    _draft_runner: ASRRunner | None = None

    def __init__(
        self,
        base_model: str | Path | None = None,
        lora_path: str | Path | None = None,
        *,
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        language: str | None = None,
        device: str = "auto",
        precision: str = "auto",
        quantization: str = "auto",
        padding: str = "thinned",
        hotword_bonus: float | None = None,
        attn_implementation: str = "auto",
        vad: bool = True,
        draft_model: str | Path | None = None,
    ) -> None:
        source = resolve_model_source(
            base_model,
            lora_path,
            revision=revision,
            tokenizer=tokenizer and str(tokenizer),
            language=language,
            precision=precision,
            quantization=quantization,
            padding=padding,
            hotword_bonus=hotword_bonus,
            attn_implementation=attn_implementation,
            vad=vad,
        )
        self._draft_runner = self._load_draft_runner(source, draft_model, device)
        super().__init__(source, self._load_model(source, device))

    @classmethod
    def from_source(cls, source: ModelSource, device: str = "auto", draft_model: str | Path | None = None) -> Self:
        draft_runner = cls._load_draft_runner(source, draft_model, device)
        transcriber = super().from_source(source, device)
        transcriber._draft_runner = draft_runner
        return transcriber

    def get_runners(self) -> Runners:
        """Return the runners of the active model. They keep their KV caches and CUDA graphs between calls."""
        for model in self._runners.keys() - {self.model, *self.list_models()}:
            del self._runners[model]
        if self.model not in self._runners:
            self._runners[self.model] = self.model.create_runner()
        return Runners(self._runners[self.model], self._draft_runner)

    def transcribe(
        self,
        audio_file: str | Path,
        context: str | Sequence[str] = (),
        *,
        start_s: float | None = None,
        end_s: float | None = None,
        decoding: Decoding = DEFAULT_DECODING,
        on_segment: Callable[[Segment], None] | None = None,
    ) -> Recording:
        """Transcribe `audio_file` from `start_s` to `end_s`. The result's timestamps are relative to `start_s`.

        `context` holds hotwords or background text, as one string or a list. `on_segment` receives each segment as
        soon as it is final.
        """
        recording = Recording(Path(audio_file).expanduser(), context=parse_context(context))
        request = slice_recording(recording, start_s, end_s)
        segment_callback = None if on_segment is None else lambda _, segment: on_segment(segment)
        return dict(self.transcribe_each([request], decoding=decoding, on_segment=segment_callback))[0]

    def transcribe_many(
        self,
        recordings: Sequence[Recording],
        batch_size: int = DEFAULT_INFERENCE_BATCH_SIZE,
        decoding: Decoding = DEFAULT_DECODING,
    ) -> list[Recording]:
        """Return `recordings` in their order, with the predicted segments in place of their labels."""
        results = dict(self.transcribe_each(recordings, batch_size, decoding))
        return [results[index] for index in range(len(recordings))]

    def transcribe_each(
        self,
        recordings: Sequence[Recording],
        batch_size: int = DEFAULT_INFERENCE_BATCH_SIZE,
        decoding: Decoding = DEFAULT_DECODING,
        on_segment: SegmentCallback | None = None,
        on_error: ErrorCallback | None = None,
    ) -> Iterator[tuple[int, Recording]]:
        """Yield the index and the result of each of `recordings` as soon as it is finished.

        An unreadable recording raises UserError, or is passed to `on_error` and skipped.
        """
        if batch_size < 1:
            raise UserError(f"`batch_size` is {batch_size}. Set it to 1 or more.")
        unlabeled_recordings = [replace(recording, segments=(), flaws=()) for recording in recordings]
        probe_results = dict(enumerate(try_resolve_durations(unlabeled_recordings)))
        errors = {index: error for index, error in probe_results.items() if isinstance(error, UserError)}
        requests = {index: request for index, request in probe_results.items() if isinstance(request, Recording)}
        if on_error is None:
            raise_if_errors([str(error) for error in errors.values()])
            on_error = _raise_error
        for index, error in errors.items():
            on_error(index, error)
        is_interactive = on_segment is not None and len(requests) == 1
        job = Job(Engine(batch_size), self.get_runners(), requests, decoding, is_interactive)
        with closing(job), report_progress("Transcribing", sum_durations_s(requests.values()), "s") as progress:
            while not job.is_done:
                job.feed_engine()
                for index, value in job.collect(job.engine.step()):
                    if isinstance(value, Recording):
                        yield index, value
                    elif isinstance(value, UserError):
                        on_error(index, value)
                    elif on_segment:
                        on_segment(index, value)
                progress.advance(job.transcribed_s - progress.completed)

    @cached_property
    def _runners(self) -> dict[AnyASRModel, ASRRunner]:
        return {}

    @classmethod
    def _load_draft_runner(cls, source: ModelSource, name: str | Path | None, device: str) -> ASRRunner | None:
        if name is None:
            return None
        if isinstance(source.spec, ASRSpec) and not source.spec.supports_drafts:
            raise UserError(
                f"draft_model={name}: {source.spec.model_config.path} cannot use drafts. "
                "Remove `draft_model`, which is for speech LLMs such as VibeVoice."
            )
        draft_source = resolve_model_source(name, None, language=source.spec.model_config.language)
        return cls._load_model(draft_source, device).create_runner()


def _raise_error(_: int, error: UserError) -> None:
    raise error
