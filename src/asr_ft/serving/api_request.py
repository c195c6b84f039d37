"""Parse and validate the form of `POST /v1/audio/transcriptions`. Every parameter is either honored or rejected."""

import reprlib
from typing import Any, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.datastructures import FormData, UploadFile

from asr_ft.config.schema import Decoding
from asr_ft.errors import format_suggestion
from asr_ft.serving.api_errors import ApiError, attribute_errors_to
from asr_ft.text.context import parse_context

type ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"]

STREAMABLE_FORMATS = ("json", "text", "diarized_json")
FORMATS_WITHOUT_TIMESTAMPS = ("json", "text")
UNSUPPORTED_PARAMETERS = {
    "include": "Remove it. With response_format=verbose_json, each segment has its mean log probability.",
    "known_speaker_names": "Remove it. Speakers are labeled A, B and so on.",
    "known_speaker_references": "Remove it. Speakers are labeled A, B and so on.",
}


class TranscriptionRequest(BaseModel):
    """The supported parameters, with OpenAI's names."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    file: UploadFile
    model: str
    prompt: str = ""
    keywords: list[str] = []
    language: str | None = None
    languages: list[str] = []
    response_format: ResponseFormat = "json"
    temperature: float = 0.0
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    timestamp_granularities: list[Literal["segment"]] = []

    @classmethod
    def from_form(cls, form: FormData) -> Self:
        """Validate `form`, and raise an `ApiError` for its first invalid parameter."""
        try:
            request = cls.model_validate(_collect_parameters(form))
        except ValidationError as error:
            raise _convert_validation_error(error) from error
        request._validate_languages()
        request._validate_response_format()
        return request

    @property
    def language_param(self) -> str:
        """The name of the parameter that specifies the language."""
        return "languages" if self.languages else "language"

    def get_language(self) -> str | None:
        return self.languages[0] if self.languages else self.language

    def to_context(self) -> tuple[str, ...]:
        """Return one entry per keyword, then the prompt's entries. A model truncates a context from its end."""
        keywords = [" ".join(keyword.split()) for keyword in self.keywords]
        with attribute_errors_to("prompt"):
            return parse_context(keywords) + parse_context(self.prompt)

    def to_decoding(self) -> Decoding:
        with attribute_errors_to("temperature"):
            return Decoding(temperature=self.temperature)

    def _validate_languages(self) -> None:
        if self.language and self.languages:
            raise ApiError(400, "`language` and `languages` cannot be combined. Send one of them.", "languages")
        if len(set(self.languages)) > 1:
            message = (
                f"languages={reprlib.repr(self.languages)}: several languages are not supported. "
                "Send one, or omit `languages` to detect the language."
            )
            raise ApiError(400, message, "languages", "unsupported_value")

    def _validate_response_format(self) -> None:
        if self.stream and self.response_format not in STREAMABLE_FORMATS:
            message = (
                f"response_format={self.response_format} cannot be streamed. "
                f"Remove `stream`, or use one of {', '.join(STREAMABLE_FORMATS)}."
            )
            raise ApiError(400, message, "stream", "unsupported_value")
        if self.timestamp_granularities and self.response_format in FORMATS_WITHOUT_TIMESTAMPS:
            message = (
                f"response_format={self.response_format} has no timestamps. "
                "Remove `timestamp_granularities`, or use verbose_json."
            )
            raise ApiError(400, message, "timestamp_granularities", "unsupported_value")


def _collect_parameters(form: FormData) -> dict[str, Any]:
    """Group the non-empty fields of `form` by parameter. Clients send a list as `name[]`, an object as `name[key]`."""
    parameters: dict[str, Any] = {}
    for field_name, value in form.multi_items():
        name, bracket, subscript = field_name.partition("[")
        _require_supported_parameter(name)
        is_list = get_origin(TranscriptionRequest.model_fields[name].annotation) is list
        if bracket and not (is_list and subscript == "]"):
            remedy = "Send chunking_strategy=auto." if name == "chunking_strategy" else f"Name the field `{name}`."
            raise ApiError(400, f"`{field_name}` is not supported. {remedy}", name, "unsupported_value")
        if value == "":
            continue
        if is_list:
            parameters.setdefault(name, []).append(value)
        elif name in parameters:
            raise ApiError(400, f"`{name}` occurs more than once. Send one value.", name)
        else:
            parameters[name] = value
    return parameters


def _require_supported_parameter(name: str) -> None:
    if remedy := UNSUPPORTED_PARAMETERS.get(name):
        raise ApiError(400, f"`{name}` is not supported. {remedy}", name, "unsupported_parameter")
    if name not in TranscriptionRequest.model_fields:
        suggestion = format_suggestion(name, TranscriptionRequest.model_fields)
        raise ApiError(400, f"The parameter `{name}` is unknown. {suggestion}", name, "unknown_parameter")


def _convert_validation_error(error: ValidationError) -> ApiError:
    detail = error.errors()[0]
    name = str(detail["loc"][0])
    if detail["type"] == "missing":
        message = f"`{name}` is required. Send it as a field of a multipart/form-data body."
        return ApiError(400, message, name, "missing_required_parameter")
    if name == "file":
        return ApiError(400, "`file` is a text field. Upload the audio itself, as in `curl -F file=@call.mp3`.", name)
    code = "unsupported_value" if detail["type"] == "literal_error" else "invalid_value"
    return ApiError(400, f"{name}={reprlib.repr(detail['input'])}: {detail['msg']}.", name, code)
