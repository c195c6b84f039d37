"""The state of a run in the web UI, with one panel per model, and its HTML."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import jinja2

from asr_ft.config.schema import Decoding
from asr_ft.data.recording import Recording, Segment
from asr_ft.data.writers import FORMATS, format_json, format_timestamp, get_absolute_times
from asr_ft.errors import UserError
from asr_ft.serving.form import Upload
from asr_ft.serving.request_queue import RequestQueue, TranscriptionJob
from asr_ft.serving.word_diff import TextSpan, diff_words

FORMAT_LABELS = {"text": "Text", "json": "JSON", "srt": "SRT", "vtt": "WebVTT", "rttm": "RTTM", "seglst": "SegLST"}
QUALITY_FLAG_MESSAGES = {
    "incomplete": "This transcript is incomplete: the model produced no text for part of the speech.",
    "truncated": "The file is truncated. The transcript covers the part that can be decoded.",
    "loop": "The model repeated itself, and the repetition was removed.",
    "unparsed": "Part of the model's output was malformed.",
}

# StrictUndefined makes a misspelled name in a template an error instead of an empty string.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("asr_ft.serving"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["format_timestamp"] = format_timestamp
_TEMPLATES.globals |= {
    "format_timestamp": format_timestamp,
    "get_absolute_times": get_absolute_times,
    "QUALITY_FLAG_MESSAGES": QUALITY_FLAG_MESSAGES,
}


@dataclass(frozen=True)
class DownloadLink:
    label: str
    filename: str
    url: str


@dataclass
class TranscriptPanel:
    """The job of one model, and its partial or final transcript."""

    model_name: str
    upload: Upload
    result: Recording
    state: Literal["queued", "running", "done", "failed"] = "queued"
    """The page adds the states `stopped` and `disconnected`, in which it no longer receives HTML."""
    progress_percent: int = 0
    elapsed_s: float = 0.0
    """The duration of a finished transcription, without its time in the queue."""
    error_message: str = ""
    _job: TranscriptionJob | None = None
    _start_time: float = field(default_factory=time.monotonic, compare=False)

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    def submit_job(self, request_queue: RequestQueue, decoding: Decoding) -> None:
        try:
            self._job = request_queue.submit(self.model_name, self.result, decoding)
        except UserError as error:
            self._record_error(error)

    def cancel_job(self) -> None:
        if self._job and self.is_active:
            self._job.cancel()

    def poll_job(self) -> bool:
        """Apply the job's progress and its pending events without blocking, and return whether the panel changed."""
        if not self._job or not self.is_active:
            return False
        previous_panel = replace(self)
        if self._job.is_started:
            self.state = "running"
            self.progress_percent = min(int(100 * self._job.transcribed_s / self.result.known_duration_s), 100)
        else:
            self._start_time = time.monotonic()
        while self.is_active and not self._job.events.empty():
            self._apply_event(self._job.events.get())
        return self != previous_panel

    def list_speakers(self) -> list[int | str | None]:
        """Return the distinct speakers in the order of their first segments."""
        return list(dict.fromkeys(segment.speaker for segment in self.result.segments))

    def build_download_links(self) -> list[DownloadLink]:
        """Return a link for each output format. Its URL is a data URL, so that the server stores no transcript."""
        result = replace(self.result, audio_path=Path(self.upload.orig_name))
        texts = {name: output_format.serialize([result]) for name, output_format in FORMATS.items()}
        texts["json"] = format_json([result], relative_audio_path=True)
        stem = f"{result.audio_path.stem}.{re.sub(r'[^\w.=-]', '_', self.model_name)}"
        links = []
        for name, text in texts.items():
            url = f"data:text/plain;charset=utf-8,{quote(text, errors='replace')}"
            links.append(DownloadLink(FORMAT_LABELS[name], stem + FORMATS[name].suffix, url))
        return links

    def _apply_event(self, event: Segment | Recording | Exception) -> None:
        if isinstance(event, Segment):
            self.result = replace(self.result, segments=(*self.result.segments, event))
        elif isinstance(event, Recording):
            self.result = event
            self.state = "done"
            self.elapsed_s = time.monotonic() - self._start_time
        else:
            self._record_error(event)

    def _record_error(self, error: Exception) -> None:
        self.state = "failed"
        self.error_message = self.upload.format_error(error)


def render_panels(panels: Sequence[TranscriptPanel]) -> str:
    """Render `panels` side by side. If there are two finished ones, mark the words in which they differ."""
    texts = [[segment.text for segment in panel.result.segments] for panel in panels]
    is_comparison = [panel.state for panel in panels] == ["done", "done"]
    if is_comparison:
        spans = list(diff_words(*texts))
    else:
        spans = [[[TextSpan(text)] for text in panel_texts] for panel_texts in texts]
    has_differences = any(span.is_different for panel in spans for segment in panel for span in segment)
    return _TEMPLATES.get_template("panels.html").render(
        panels=panels, spans=spans, is_comparison=is_comparison, has_differences=has_differences
    )
