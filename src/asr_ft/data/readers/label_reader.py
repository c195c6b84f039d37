"""Convert label files into recordings, and collect every validation issue."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from asr_ft.audio.duration import probe_duration
from asr_ft.data.issues import SourceLocation, ValidationIssue, create_warning, filter_errors
from asr_ft.data.readers import (
    arrow,
    kaldi,
    manifests,
    nist,
    subtitles,
    suffixes,
    tiers,
    transcripts,
    workbooks,
)
from asr_ft.data.readers.audio_resolver import AudioPathResolver
from asr_ft.data.readers.columns import FIELD_ALIASES
from asr_ft.data.readers.label_schema import Entries, Label, convert_validation_errors
from asr_ft.data.readers.text_io import MAX_DOCUMENT_BYTES, MAX_FILE_BYTES, TextFile, is_gzip, open_text
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.progress import Progress
from asr_ft.text.context import parse_context

# The reader of each text format, and its size limit.
TEXT_READERS: dict[str, tuple[Callable[[TextFile], Entries], int]] = {
    suffixes.JSON_SUFFIX: (manifests.read_json, MAX_DOCUMENT_BYTES),
    suffixes.JSONL_SUFFIX: (manifests.read_json, MAX_FILE_BYTES),
    **dict.fromkeys(suffixes.TABLE_SUFFIXES, (manifests.read_table, MAX_FILE_BYTES)),
    **dict.fromkeys(suffixes.SUBTITLE_SUFFIXES, (subtitles.read_subtitles, MAX_DOCUMENT_BYTES)),
    suffixes.TEXTGRID_SUFFIX: (tiers.read_textgrid, MAX_DOCUMENT_BYTES),
}
# The formats whose reader opens the file itself.
PATH_READERS: dict[str, Callable[[Path], Entries]] = {
    suffixes.STM_SUFFIX: nist.read_stm,
    suffixes.RTTM_SUFFIX: nist.read_rttm,
    suffixes.ELAN_SUFFIX: tiers.read_elan,
    **dict.fromkeys(suffixes.WORKBOOK_SUFFIXES, workbooks.read_workbook),
}
LABEL_SUFFIXES = (*TEXT_READERS, *suffixes.PLAIN_TEXT_SUFFIXES, *PATH_READERS, *suffixes.ARROW_SUFFIXES)
# A file that is not a manifest would otherwise produce an issue for each of its lines.
MAX_ISSUES_PER_FILE = 100_000
PROGRESS_STEP = 1000


@dataclass
class ReadResult:
    """The recordings of the valid labels, and the issues of all labels."""

    recordings: list[Recording] = field(default_factory=list)
    issues: list[ValidationIssue] = field(default_factory=list)

    def extend(self, result: ReadResult) -> None:
        self.recordings += result.recordings
        self.issues += result.issues


class LabelReader:
    """Reads the label files of one corpus into `result`. Missing audio is not an issue, because scoring needs none."""

    def __init__(
        self, source: str, extract_directory: Path, audio_resolver: AudioPathResolver, progress: Progress
    ) -> None:
        self.source = source
        self.extract_directory = extract_directory
        self.audio_resolver = audio_resolver
        self.progress = progress
        self.result = ReadResult()
        self._path_readers = PATH_READERS | dict.fromkeys(
            suffixes.ARROW_SUFFIXES, partial(arrow.read_arrow, extract_directory=extract_directory)
        )
        self._short_files: list[TextFile] = []
        self._established_encodings: set[str] = set()

    def add_file(self, path: Path) -> None:
        self.result.extend(self.read_file(path))

    def read_file(self, path: Path, require_header: bool = True) -> ReadResult:
        """Read `path`. Without `require_header`, a table that has no label columns yields no recordings or issues."""
        result = ReadResult()
        try:
            self.add_entries(self._open_entries(path), path, result)
        except (UserError, OSError) as error:
            if require_header or not isinstance(error, manifests.MissingHeaderError):
                result.issues.append(ValidationIssue("format", SourceLocation(str(path)), str(error)))
        return result

    def add_entries(self, entries: Entries, path: Path, result: ReadResult) -> None:
        """Validate `entries`, which were read from `path`, and append their recordings and issues to `result`."""
        label_directory = path.parent
        entry_count = 0
        for entry_count, entry in enumerate(entries, 1):
            if entry_count % PROGRESS_STEP == 0:
                self.progress.advance(PROGRESS_STEP)
            if len(result.issues) > MAX_ISSUES_PER_FILE:
                raise UserError(f"has more than {MAX_ISSUES_PER_FILE:,} issues. Its remaining rows are not read.")
            if isinstance(entry, ValidationIssue):
                result.issues.append(entry)
                continue
            location, fields = entry
            try:
                label = Label.model_validate(fields)
                result.recordings.append(self._build_recording(label, location, path, label_directory))
            except ValidationError as error:
                result.issues += convert_validation_errors(error, location)
            except UserError as error:
                result.issues.append(ValidationIssue("label", location, str(error)))
        self.progress.advance(entry_count % PROGRESS_STEP)

    def check_ambiguous_encodings(self) -> None:
        """Report the files that are too short to establish their encoding, unless the other files confirm it."""
        if not self._short_files:
            return
        established_encodings = self._established_encodings - {"ascii"}
        if all(encoding.startswith("utf") for encoding in established_encodings):
            established_encodings |= {
                text_file.encoding for text_file in self._short_files if not text_file.is_ambiguous
            }
        # The encoding does not matter if only a title or a header has non-ASCII text.
        non_ascii_paths = {
            _get_label_path(recording)
            for recording in self.result.recordings
            if not repr((recording.segments, recording.context)).isascii()
        }
        issues = [
            issue
            for text_file in self._short_files
            if str(text_file.path) in non_ascii_paths and (issue := _check_encoding(text_file, established_encodings))
        ]
        self.result.issues += issues
        rejected_paths = {issue.location.file for issue in filter_errors(issues) if issue.location}
        recordings = self.result.recordings
        recordings[:] = (recording for recording in recordings if _get_label_path(recording) not in rejected_paths)

    def _open_entries(self, path: Path) -> Entries:
        suffix = Path(path.stem if is_gzip(path) else path.name).suffix.lower()
        if suffix in TEXT_READERS:
            read_entries, max_bytes = TEXT_READERS[suffix]
            return read_entries(self._open_text(path, max_bytes))
        if suffix in self._path_readers:
            return self._path_readers[suffix](path)
        if kaldi.is_kaldi_file(path):
            return kaldi.read_kaldi(path)
        has_librispeech_name = path.name.lower().endswith(suffixes.LIBRISPEECH_SUFFIX)
        if has_librispeech_name and not self.audio_resolver.find_for_label_file(path):
            return kaldi.read_librispeech(path)
        if suffix in suffixes.PLAIN_TEXT_SUFFIXES or self.audio_resolver.has_label_suffix(path):
            text_file = self._open_text(path, MAX_DOCUMENT_BYTES)
            return transcripts.read_plain_text(text_file, partial(self._probe_audio_duration_s, path))
        raise UserError(f"not a label file. Specify a directory, or a file ending in {', '.join(LABEL_SUFFIXES)}.")

    def _open_text(self, path: Path, max_bytes: int) -> TextFile:
        text_file = open_text(path, max_bytes)
        if text_file.is_ambiguous or text_file.is_short:
            self._short_files.append(text_file)
        else:
            self._established_encodings.add(text_file.encoding)
        return text_file

    def _probe_audio_duration_s(self, label_path: Path) -> float | None:
        try:
            audio_path = self.audio_resolver.find_for_label_file(label_path)
            return probe_duration(audio_path).duration_s if audio_path else None
        except UserError:
            # Audio validation reports the cause.
            return None

    def _build_recording(self, label: Label, location: SourceLocation, path: Path, label_directory: Path) -> Recording:
        audio_path = self._resolve_audio_path(label, location, path, label_directory)
        voice_prompt = None
        if voice_prompt_path := (label.ref_audio or "").strip():
            voice_prompt = Recording(self.audio_resolver.resolve_path(voice_prompt_path, label_directory))
        return Recording(
            audio_path,
            label.to_segments(),
            parse_context(label.customized_context) if label.customized_context else (),
            duration_s=label.duration,
            offset_s=label.start,
            language=(label.asr_language or "").strip() or None,
            id=label.id or None,
            voice_prompt=voice_prompt,
            flaws=label.flaws,
            source=self.source,
            split=label.split,
            label_location=location,
        )

    def _resolve_audio_path(self, label: Label, location: SourceLocation, path: Path, label_directory: Path) -> Path:
        """Find the audio of `label` by its audio path, or else by the stem of its file `path`, or else by its ID."""
        resolver = self.audio_resolver
        if label.audio_path and label.audio_path.strip():
            return resolver.resolve_path(label.audio_path, label_directory)
        is_single_label_file = location.line is None and location.item is None
        if is_single_label_file:
            return (
                resolver.find_for_label_file(path)
                or resolver.find_by_stem(label.id or "", label_directory)
                or resolver.get_placeholder(path)
            )
        if label.id:
            audio_path = resolver.find_by_stem(label.id, label_directory)
            return audio_path or (resolver.audio_root or label_directory) / f"{label.id}.*"
        raise UserError(f"has no audio path. Add one of {', '.join(FIELD_ALIASES['audio_path'][:5])}, or an id.")


def _get_label_path(recording: Recording) -> str | None:
    return recording.label_location.file if recording.label_location else None


def _check_encoding(text_file: TextFile, established_encodings: set[str]) -> ValidationIssue | None:
    """Compare the encoding of a short file with those of the corpus's other label files."""
    location = SourceLocation(str(text_file.path))
    if any(map(text_file.decodes_identically, established_encodings)):
        return None
    if text_file.encoding == "utf-8" and all(encoding.startswith("utf") for encoding in established_encodings):
        message = (
            f"is too short to determine its encoding, and is read as UTF-8: {text_file.read().strip()!r}. "
            "If the decoded text is incorrect, save the file as UTF-8."
        )
        return None if established_encodings else create_warning("encoding", location, message)
    encoding_names = ", ".join(sorted(established_encodings))
    detail = f" The other label files are in {encoding_names}." if encoding_names else ""
    message = f"{text_file.describe_ambiguity()}.{detail} Save it as UTF-8 with a byte order mark."
    return ValidationIssue("format", location, message)
