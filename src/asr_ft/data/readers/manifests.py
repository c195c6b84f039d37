"""Read JSON, JSONL, CSV and TSV manifests."""

import csv
import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

from asr_ft.audio.decode import AUDIO_SUFFIXES
from asr_ft.data.issues import SourceLocation, ValidationIssue
from asr_ft.data.readers.columns import FIELD_ALIASES, normalize_column_name, resolve_columns, resolve_field_alias
from asr_ft.data.readers.label_schema import Entries
from asr_ft.data.readers.lhotse import convert_lhotse
from asr_ft.data.readers.nist import group_turns_by_recording, is_seglst_entry
from asr_ft.data.readers.suffixes import JSONL_SUFFIX
from asr_ft.data.readers.text_io import MAX_DOCUMENT_BYTES, TextFile, open_text
from asr_ft.errors import UserError

DELIMITERS = ",;\t|"
MAX_HEADER_LINE_NUMBER = 50


class MissingHeaderError(UserError):
    """A table has no audio and text columns, so it may not contain labels."""

    def __init__(self) -> None:
        super().__init__(
            f"no header row. It needs a column for the audio ({', '.join(FIELD_ALIASES['audio_path'][:5])}) "
            f"and one for the text ({', '.join(FIELD_ALIASES['text'][:4])})."
        )


def read_json(text_file: TextFile) -> Entries:
    """Read one label, a list of labels, SegLST, one label per line, or a lhotse manifest from `text_file`."""
    entries = _iter_json_entries(text_file)
    if (first_entry := next(entries, None)) is None:
        return iter(())
    entries = itertools.chain([first_entry], entries)
    if isinstance(first_entry, ValidationIssue):
        return entries
    location, first_row = first_entry
    if location.item and is_seglst_entry(first_row):
        return group_turns_by_recording(entry for entry in entries if not isinstance(entry, ValidationIssue))
    return convert_lhotse(text_file.path, first_row, entries, _read_companion_manifest)


def _read_companion_manifest(path: Path) -> Entries:
    try:
        yield from _iter_json_entries(open_text(path))
    except UserError as error:
        raise UserError(f"{path.name}: {error}") from error


def _iter_json_entries(text_file: TextFile) -> Entries:
    file_name = str(text_file.path)
    if not file_name.lower().endswith((JSONL_SUFFIX, f"{JSONL_SUFFIX}.gz")):
        text = text_file.read()
        document = _parse_json(text, SourceLocation(file_name))
        if not isinstance(document, ValidationIssue) and isinstance(items := document[1], list):
            yield from (
                (SourceLocation(file_name, item=item_number), item) for item_number, item in enumerate(items, 1)
            )
            return
        # NeMo names its JSONL manifests `.json`.
        if not isinstance(document, ValidationIssue) or not re.match(r"\s*\{.*\}\s*\n\s*\{", text):
            yield document
            return
    for line_number, line in enumerate(text_file.iter_lines(), 1):
        if line.strip():
            yield _parse_json(line.strip(), SourceLocation(file_name, line_number))


def _parse_json(text: str, location: SourceLocation) -> tuple[SourceLocation, Any] | ValidationIssue:
    if len(text) > MAX_DOCUMENT_BYTES:
        return ValidationIssue(
            "format", location, f"longer than the limit of {MAX_DOCUMENT_BYTES:,} characters. Split it."
        )
    try:
        return location, from_json(text)
    except ValueError as error:
        reason = str(error).replace("line 1 ", "") if location.line else str(error)
        reason = reason.replace("recursion limit exceeded", "nested deeper than the limit of 200 levels")
        return ValidationIssue("format", location, f"not valid JSON ({reason}). Correct it.")


def read_table(text_file: TextFile) -> Entries:
    """Read a delimited table with a header row, or LJSpeech's headerless format, from `text_file`."""
    with _use_csv_field_size_limit(MAX_DOCUMENT_BYTES):
        first_lines = list(itertools.islice(text_file.iter_lines(), MAX_HEADER_LINE_NUMBER))
        if header := _find_header(first_lines):
            yield from _read_rows(text_file, *header)
        elif _is_ljspeech(first_lines):
            yield from _read_ljspeech(text_file)
        else:
            raise MissingHeaderError


@contextmanager
def _use_csv_field_size_limit(limit: int) -> Iterator[None]:
    """Set the process-wide field size `limit` temporarily. A long transcript exceeds the default of 128 KiB."""
    previous_limit = csv.field_size_limit(limit)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _read_rows(text_file: TextFile, header: list[str], delimiter: str, header_line_number: int) -> Entries:
    quoting = _detect_quoting(text_file, header_line_number, delimiter)
    rows = _create_csv_reader(text_file, header_line_number, delimiter, quoting)
    file_name = str(text_file.path)
    while True:
        location = SourceLocation(file_name, header_line_number + rows.line_num + 1)
        try:
            row = next(rows, None)
        except csv.Error as error:
            yield ValidationIssue("format", location, f"{error}. Close the quotes, or escape them by doubling.")
            continue
        if row is None:
            return
        row_text = "".join(row)
        if "".join(row[len(header) :]).strip():
            message = f"{len(row)} cells for {len(header)} columns. Quote text that contains {delimiter!r}."
            yield ValidationIssue("format", location, message)
        elif "\n" in row_text and any(_contains_row_start(cell, delimiter) for cell in row):
            message = "an unclosed quote extends into the next row. Close it, or escape it by doubling."
            yield ValidationIssue("format", location, message)
        # Concatenated files repeat their header.
        elif row_text.strip() and row != header:
            yield location, dict(zip(header, row, strict=False))


def _contains_row_start(cell: str, delimiter: str) -> bool:
    """Return whether a continuation line of `cell` starts with an audio file name and `delimiter`."""
    first_cells = (line.partition(delimiter)[0] for line in cell.split("\n")[1:] if delimiter in line)
    return any(first_cell.strip().lower().endswith(tuple(AUDIO_SUFFIXES)) for first_cell in first_cells)


def _create_csv_reader(text_file: TextFile, skip_line_count: int, delimiter: str, quoting: Literal[0, 3]) -> Any:
    lines = itertools.islice(text_file.iter_lines(), skip_line_count, None)
    # Without `strict`, an unclosed quote would silently merge the following rows into one cell.
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)


def _detect_quoting(text_file: TextFile, skip_line_count: int, delimiter: str) -> Literal[0, 3]:
    """Return the csv quoting mode of `text_file`.

    Spreadsheets quote the cells of a TSV file. Speech corpora write quotes as literal text, even unbalanced ones.
    """
    if delimiter != "\t":
        return csv.QUOTE_MINIMAL
    try:
        rows = _create_csv_reader(text_file, skip_line_count, delimiter, csv.QUOTE_MINIMAL)
        has_unclosed_quote = any("\t" in "".join(row) for row in rows)
    except csv.Error:
        has_unclosed_quote = True
    return csv.QUOTE_NONE if has_unclosed_quote else csv.QUOTE_MINIMAL


def _find_header(lines: list[str]) -> tuple[list[str], str, int] | None:
    """Return the column names, delimiter and line number of the first header in `lines`, skipping any title."""
    for line_number, line in enumerate(lines, 1):
        for names, delimiter in _iter_header_candidates(line):
            if is_header(names):
                return names, delimiter, line_number
    return None


def is_header(names: list[str]) -> bool:
    """Return whether `names` include an audio and a text column. Raise `UserError` if such a header repeats one."""
    fields = {field for _, field in resolve_columns(tuple(names)).fields}
    if "text" not in fields or fields.isdisjoint({"audio_path", "id"}):
        return False
    _reject_duplicate_columns(names)
    return True


def _iter_header_candidates(line: str) -> Iterator[tuple[list[str], str]]:
    for delimiter in DELIMITERS:
        yield [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))], delimiter


def _reject_duplicate_columns(names: list[str]) -> None:
    for name, count in Counter(map(normalize_column_name, names)).items():
        if count > 1 and resolve_field_alias(name)[0] in FIELD_ALIASES:
            raise UserError(f"has {count} columns named {name}. Rename or remove all but one.")


def _is_ljspeech(lines: list[str]) -> bool:
    """Return whether `lines` are `id|text` or `id|text|normalized text`. A dissimilar third column is a speaker."""
    rows = [_split_ljspeech_line(line) for line in lines if line.strip()]
    if not rows or any(len(row) == 1 for row in rows):
        return False
    row_match_flags = (
        len(row) == 2
        or not row[1]
        or not row[2]
        or difflib.SequenceMatcher(None, row[1][:200], row[2][:200]).ratio() > 0.5
        for row in rows
        if len(row) <= 3
    )
    return sum(row_match_flags) >= len(rows) / 2


def _split_ljspeech_line(line: str) -> list[str]:
    """Split `line` at `|`. Quotes are literal text, unless they enclose the ID or a cell with doubled quotes."""
    is_quoted = line.startswith('"') or re.search(r'\|"[^"|]*(""[^"|]*)+"\s*(\||$)', line)
    cells = next(csv.reader([line], delimiter="|")) if is_quoted else line.split("|")
    return [cell.strip() for cell in cells]


def _read_ljspeech(text_file: TextFile) -> Entries:
    """Yield a label for each line, with the unnormalized text, which is what an ASR model should output."""
    file_name = str(text_file.path)
    for line_number, line in enumerate(text_file.iter_lines(), 1):
        location = SourceLocation(file_name, line_number)
        name, *texts = _split_ljspeech_line(line)
        if not any((name, *texts)) or name == "sep=":
            continue
        if 1 <= len(texts) <= 2:
            is_path = "/" in name.replace("\\", "/") or Path(name).suffix.lower() in AUDIO_SUFFIXES
            yield location, {"audio_path" if is_path else "id": name, "text": texts[0] or texts[-1]}
        else:
            yield ValidationIssue(
                "format", location, "expected `id|text` or `id|text|normalized text`. Correct the line."
            )
