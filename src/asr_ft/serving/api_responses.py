"""Format a transcript as one of OpenAI's response types, or as its stream events."""

import json
import string
import zlib
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse, PlainTextResponse, Response

from asr_ft.data.recording import Recording, Segment
from asr_ft.data.writers import format_srt, format_vtt
from asr_ft.serving.api_request import ResponseFormat
from asr_ft.text.scripts import join_texts

# Whisper's `seek` counts mel frames.
SEEK_FRAMES_PER_S = 100
PLAIN_TEXT_FORMATTERS = {
    "text": lambda result: result.text + "\n",
    "srt": lambda result: format_srt([result]),
    "vtt": lambda result: format_vtt([result]),
}


@dataclass
class SegmentFormatter:
    """Format the consecutive segments of `recording`."""

    recording: Recording
    _segment_count: int = 0
    _speaker_labels: dict[int | str, str] = field(default_factory=dict)
    _last_character: str = ""

    def format_diarized(self, segment: Segment) -> dict[str, Any]:
        """Return `segment` as an element of `diarized_json`, which is also its stream event."""
        segment_id = f"seg_{self._segment_count}"
        self._segment_count += 1
        start_s, end_s = self.recording.get_segment_bounds(segment)
        return {
            "type": "transcript.text.segment",
            "id": segment_id,
            "start": start_s,
            "end": end_s,
            "text": segment.text,
            "speaker": self._assign_speaker_label(segment.speaker),
        }

    def format_delta(self, segment: Segment) -> dict[str, Any] | None:
        """Return the stream event that appends the text of `segment`, or None if it has no text."""
        # The previous character determines whether the delta starts with a space, which Chinese does not need.
        delta = join_texts([self._last_character, segment.text])[len(self._last_character) :]
        if not delta:
            return None
        self._last_character = delta[-1]
        return {"type": "transcript.text.delta", "delta": delta}

    def _assign_speaker_label(self, speaker: int | str | None) -> str:
        """Return A, B and so on for the speakers in order of appearance, or an empty string for None."""
        if speaker is None:
            return ""
        return self._speaker_labels.setdefault(speaker, _format_speaker_label(len(self._speaker_labels)))


def build_response(result: Recording, response_format: ResponseFormat) -> Response:
    if response_format in PLAIN_TEXT_FORMATTERS:
        text = PLAIN_TEXT_FORMATTERS[response_format](result)
        return PlainTextResponse(text, headers={"X-Transcript-Flaws": ",".join(result.flaws)})
    if response_format == "json":
        return JSONResponse(_build_json_body(result))
    if response_format == "diarized_json":
        formatter = SegmentFormatter(result)
        segments = [formatter.format_diarized(segment) for segment in result.segments]
        usage = _build_token_usage(result)
    else:
        segments = [_format_verbose_segment(result, index) for index in range(len(result.segments))]
        usage = {"type": "duration", "seconds": result.known_duration_s}
    body = {
        "task": "transcribe",
        "duration": result.known_duration_s,
        "language": result.language or "",
        "text": result.text,
        "segments": segments,
        "usage": usage,
        "flaws": result.flaws,
    }
    return JSONResponse(body)


def build_done_event(result: Recording) -> dict[str, Any]:
    return {"type": "transcript.text.done"} | _build_json_body(result)


def format_sse_event(payload: dict[str, Any]) -> str:
    return f"data: {json.dumps(payload)}\n\n"


def _build_json_body(result: Recording) -> dict[str, Any]:
    return {
        "text": result.text,
        "languages": [{"code": result.language}] if result.language else [],
        "usage": _build_token_usage(result),
        "flaws": result.flaws,
    }


def _build_token_usage(result: Recording) -> dict[str, Any]:
    return {
        "type": "tokens",
        "input_tokens": result.usage.prompt_tokens,
        "output_tokens": result.usage.output_tokens,
        "total_tokens": result.usage.prompt_tokens + result.usage.output_tokens,
    }


def _format_verbose_segment(result: Recording, index: int) -> dict[str, Any]:
    segment = result.segments[index]
    generation = segment.generation
    assert generation is not None
    start_s, end_s = result.get_segment_bounds(segment)
    return {
        "id": index,
        "seek": round(start_s * SEEK_FRAMES_PER_S),
        "start": start_s,
        "end": end_s,
        "text": segment.text,
        "tokens": generation.token_ids,
        "temperature": generation.temperature,
        "avg_logprob": generation.mean_log_prob,
        "compression_ratio": _compute_compression_ratio(segment.text),
        "no_speech_prob": generation.no_speech_prob,
    }


def _compute_compression_ratio(text: str) -> float:
    """Return Whisper's measure of repetition: the UTF-8 size of `text` divided by its size after zlib compression."""
    text_bytes = text.encode()
    return len(text_bytes) / len(zlib.compress(text_bytes))


def _format_speaker_label(index: int) -> str:
    """Return A to Z for an `index` from 0 to 25, and then AA, AB and so on."""
    prefix_number, letter_index = divmod(index, len(string.ascii_uppercase))
    prefix = _format_speaker_label(prefix_number - 1) if prefix_number else ""
    return prefix + string.ascii_uppercase[letter_index]
