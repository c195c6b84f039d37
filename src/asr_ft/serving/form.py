"""The values of the web UI's form, and their conversion to a transcription request."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, FiniteFloat

from asr_ft.config.schema import Decoding
from asr_ft.data.audio_metadata import clamp_to_file_duration, resolve_durations
from asr_ft.data.readers.label_schema import parse_time
from asr_ft.data.recording import Recording, slice_recording
from asr_ft.errors import UserError
from asr_ft.serving.middleware import is_upload_path
from asr_ft.serving.request_queue import BASE_MODEL_NAME
from asr_ft.text.context import parse_context

DECODING_LABELS = {
    "max_new_tokens": "Max new tokens",
    "temperature": "Temperature",
    "top_p": "Top p",
    "num_beams": "Beams",
    "repetition_penalty": "Repetition penalty",
}


@dataclass(frozen=True)
class Upload:
    """An uploaded file, with the field names of Gradio's `FileData`."""

    path: Path
    orig_name: str
    """The user's file name. Gradio removes some of its characters from `path`."""

    def format_error(self, error: Exception) -> str:
        """Return the message of `error` with the user's file name instead of the server-side path."""
        return str(error).replace(str(self.path), self.orig_name)


class FormValues(BaseModel):
    """The form as the page submits it. An empty field has its default."""

    upload: Upload
    model_name: str
    compare_with_base: bool = False
    start_time: str = ""
    end_time: str = ""
    context: str = ""
    language: str = ""
    max_new_tokens: FiniteFloat = 0
    temperature: float = 0.0
    top_p: float = 1.0
    num_beams: FiniteFloat = 0
    repetition_penalty: float = 1.0

    def list_model_names(self) -> list[str]:
        """Return the models to run, in the order of their panels."""
        if self.compare_with_base and self.model_name != BASE_MODEL_NAME:
            return [BASE_MODEL_NAME, self.model_name]
        return [self.model_name]

    def to_decoding(self) -> Decoding:
        """Return the decoding options. The form uses 0 for an option that is not set."""
        try:
            return Decoding(
                max_new_tokens=round(self.max_new_tokens) or None,
                temperature=self.temperature,
                top_p=self.top_p,
                num_beams=round(self.num_beams) or None,
                repetition_penalty=self.repetition_penalty,
            )
        except UserError as error:
            message = str(error)
            for name, label in DECODING_LABELS.items():
                message = message.replace(f"{name}=", f"{label} ").replace(f"`{name}`", label)
            raise UserError(message) from error

    def to_recording(self, upload_directory: Path) -> Recording:
        """Return the selected time range of the upload, with its context, language and duration."""
        if not is_stored_upload(self.upload.path, upload_directory):
            raise UserError(f"{self.upload.orig_name} is no longer on the server. Upload it again.")
        start_s = parse_time("From", self.start_time)
        end_s = parse_time("To", self.end_time)
        language = self.language.strip() or None
        recording = Recording(self.upload.path, context=parse_context(self.context), language=language)
        try:
            (recording,) = resolve_durations([recording], allow_truncated=True)
        except UserError as error:
            raise UserError(self.upload.format_error(error)) from error
        try:
            return clamp_to_file_duration(slice_recording(recording, start_s, end_s), recording.known_duration_s)
        except UserError as error:
            raise UserError(f"{self._format_time_fields()}: {error}") from error

    def _format_time_fields(self) -> str:
        texts = {"From": self.start_time.strip(), "To": self.end_time.strip()}
        return ", ".join(f"{label} {text}" for label, text in texts.items() if text)


def is_stored_upload(path: Path, upload_directory: Path) -> bool:
    """Return whether `path`, which a client sent, is an upload that has not been deleted yet."""
    return is_upload_path(str(path), upload_directory) and path.is_file()
