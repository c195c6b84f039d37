"""Validate the API's responses against the types of the installed `openai` client."""

import json

from openai.types.audio import Transcription, TranscriptionDiarized, TranscriptionStreamEvent, TranscriptionVerbose
from pydantic import TypeAdapter

RESPONSE_TYPES = {"json": Transcription, "verbose_json": TranscriptionVerbose, "diarized_json": TranscriptionDiarized}
# `flaws` is an extension. OpenAI's types declare each of the other two for only one of the formats with segments.
UNDECLARED_FIELDS = {"flaws", "task", "language"}


def validate_strictly(response_type, json_text):
    """Parse `json_text` as `response_type`, without type coercion. The client itself validates nothing."""
    value = TypeAdapter(response_type).validate_json(json_text, strict=True)
    assert value.model_extra.keys() <= UNDECLARED_FIELDS
    return value


def fetch_validated_result(client, response_format, **parameters):
    response = client.audio.transcriptions.with_raw_response.create(response_format=response_format, **parameters)
    return validate_strictly(RESPONSE_TYPES[response_format], response.text)


def fetch_validated_events(client, **parameters):
    with client.audio.transcriptions.with_streaming_response.create(stream=True, **parameters) as response:
        payloads = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert not any("error" in json.loads(payload) for payload in payloads), payloads
    return [validate_strictly(TranscriptionStreamEvent, payload) for payload in payloads]
