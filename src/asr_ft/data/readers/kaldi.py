"""Read tables of `ID VALUE` lines: Kaldi and FunASR data directories, and LibriSpeech transcripts."""

import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from asr_ft.data.issues import SourceLocation, ValidationIssue, create_warning
from asr_ft.data.readers.label_schema import Entries
from asr_ft.data.readers.text_io import read_lines
from asr_ft.errors import UserError

TABLE_NAMES = ("text", "wav.scp", "segments", "utt2spk")
# FunASR adds a prefix and an extension, as in train_wav.scp and train_text.txt.
_FILE_NAME_PATTERN = re.compile(r"(?P<prefix>.+[_.-])?(?:wav\.scp|text\.txt)")


class _Row(NamedTuple):
    location: SourceLocation
    value: str


type _Table = dict[str, _Row]


def _get_prefix(path: Path) -> str:
    match = _FILE_NAME_PATTERN.fullmatch(path.name)
    return (match and match["prefix"]) or ""


def is_kaldi_file(path: Path) -> bool:
    if path.name in TABLE_NAMES:
        return True
    return bool(_FILE_NAME_PATTERN.fullmatch(path.name)) and path.with_name(f"{_get_prefix(path)}wav.scp").is_file()


def read_librispeech(path: Path) -> Entries:
    """Yield the utterances of a .trans.txt file. The first part of an ID, as in 19-198-0000, is the speaker."""
    for location, utterance_id, text in _iter_lines(path):
        id_match = re.fullmatch(r"(\w+)-\d+-\d+", utterance_id)
        yield location, {"id": utterance_id, "text": text, "speaker": id_match and id_match[1]}


def read_kaldi(path: Path) -> Entries:
    """Yield a label for each utterance of the data directory that contains `path`.

    The `text` file is required. `wav.scp`, `segments` and `utt2spk` are optional.
    """
    table_paths = {name: path.with_name(_get_prefix(path) + name) for name in TABLE_NAMES}
    text_name = table_paths["text"].name
    if not table_paths["text"].is_file():
        table_paths["text"] = path.with_name(f"{text_name}.txt")
    if not table_paths["text"].is_file():
        raise UserError(f"its directory has no file named {text_name!r}. Add one with the transcripts.")
    texts = yield from _read_table(table_paths["text"])
    audio_paths = yield from _read_table(table_paths["wav.scp"])
    segments = yield from _read_table(table_paths["segments"])
    speakers = yield from _read_table(table_paths["utt2spk"])
    for utterance_id, (location, text) in texts.items():
        speaker = speakers[utterance_id].value if utterance_id in speakers else None
        label = {"id": utterance_id, "text": text, "speaker": speaker}
        recording_id = utterance_id
        if segments:
            fields = segments[utterance_id].value.split() if utterance_id in segments else []
            if len(fields) < 3:
                message = f"the segments file has no line `{utterance_id} RECORDING START END`. Add it."
                yield ValidationIssue("label", location, message)
                continue
            recording_id, start, end = fields[:3]
            # An end of -1 means the end of the audio file.
            label |= {"start": start, "end": None if end == "-1" else end}
        if not audio_paths:
            yield location, label
        elif recording_id not in audio_paths:
            yield ValidationIssue("label", location, f"wav.scp has no line for {recording_id}. Add it.")
        elif audio_paths[recording_id].value.endswith("|"):
            message = f"{recording_id} is a command, and commands are never run. Use the path of an audio file."
            yield ValidationIssue("label", audio_paths[recording_id].location, message)
        else:
            yield location, label | {"audio_path": audio_paths[recording_id].value}
    for utterance_id, (location, _) in (segments or audio_paths).items():
        if utterance_id not in texts:
            message = f"{utterance_id} has no line in the text file, and is skipped. Add one."
            yield create_warning("unlabelled", location, message)


def _read_table(path: Path) -> Generator[ValidationIssue, None, _Table]:
    """Return the rows of `path` by ID, and yield an issue for each ID that recurs with another value."""
    table: _Table = {}
    for location, key, value in _iter_lines(path):
        first_row = table.setdefault(key, _Row(location, value))
        if first_row.value != value:
            message = f"{key} is already defined on line {first_row.location.line}. Remove one of the lines."
            yield ValidationIssue("label", location, message)
    return table


def _iter_lines(path: Path) -> Iterator[tuple[SourceLocation, str, str]]:
    """Yield the location, the ID and the value of each line of `path`. A missing file has no lines."""
    if not path.is_file():
        return
    file_name = str(path)
    try:
        for line_number, line in enumerate(read_lines(path), 1):
            if fields := line.split(maxsplit=1):
                yield SourceLocation(file_name, line_number), fields[0], "".join(fields[1:]).strip()
    except UserError as error:
        # The caller reports the path that it was given, which may be another file of the data directory.
        raise UserError(f"{path.name}: {error}") from error
