"""Open label files as text, with one chardet call for each file and size limits that bound the memory use."""

import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase

import chardet

from asr_ft.errors import UserError

# The size limits for a file that is read line by line, and for a document, whose parsing needs ten times its size.
MAX_FILE_BYTES = 2_000_000_000
MAX_DOCUMENT_BYTES = 200_000_000

# chardet's confidence is not a probability. On samples of 13 code pages, it was mostly below 0.1 for incorrect
# detections on fewer than MIN_DISTINCT_BYTES distinct non-ASCII bytes, and above 0.01 for correct ones on sentences.
MIN_DISTINCT_BYTES = 8
MIN_SHORT_CONFIDENCE = 0.1
MIN_CONFIDENCE = 0.01

_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_ASCII_BYTES = bytes(range(128))
# A line of another encoding can be valid UTF-8 by chance, but not for eight characters or inside a Latin word.
_UTF8_EVIDENCE = re.compile(r"[a-z]{2}[\xc0-\u017f\u2019]|(?:[^\0-\x7f\ufffd][ -~]?){8}")
# Up to three GBK characters are often valid UTF-8 too: 谢谢 has the bytes of лл.
_SHORT_UTF8 = re.compile(r"(?:[\0-@]*[\xa0-\u07ff]){1,3}[\0-@]*")


@dataclass(frozen=True, slots=True)
class TextFile:
    """A file with its detected encoding, which can be read any number of times."""

    path: Path
    encoding: str
    is_ambiguous: bool = False
    """Whether the file has too little non-ASCII text to establish the encoding."""
    is_short: bool = False
    """Whether the file has so little non-ASCII text that longer files of its corpus can contradict the encoding."""

    def iter_lines(self) -> Iterator[str]:
        """Yield the lines with `\\n` for any line ending."""
        open_file = gzip.open if is_gzip(self.path) else open
        try:
            with open_file(self.path, "rt", encoding=self.encoding) as lines:
                # Concatenated files keep their byte order marks.
                yield from (line.removeprefix("\ufeff") for line in lines)
        except UnicodeError as error:
            raise UserError(
                f"mixes encodings, or is too short to determine its encoding ({error}). Save it as UTF-8."
            ) from error

    def read(self) -> str:
        return "".join(self.iter_lines())

    def read_visible_lines(self) -> list[str]:
        """Return the lines as they are displayed: without terminal colors, and with ASCII spaces."""
        return normalize_invisible(self.read()).split("\n")

    def decodes_identically(self, encoding: str) -> bool:
        try:
            return encoding == self.encoding or TextFile(self.path, encoding).read() == self.read()
        except UserError:
            return False

    def describe_ambiguity(self) -> str:
        return f"has too little non-ASCII text to determine its encoding (possibly {self.encoding}), or mixes encodings"


def normalize_invisible(text: str) -> str:
    """Remove NUL padding and whisper.cpp's ANSI colors from `text`, and replace non-breaking spaces.

    A model would otherwise learn to output these characters.
    """
    text = text.replace("\xa0", " ").replace("\0", "")
    return _ANSI_COLOR.sub("", text) if "\x1b" in text else text


def is_gzip(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def open_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> TextFile:
    """Detect the encoding of `path`. Raise `UserError` if it is binary, mixes encodings or exceeds `max_bytes`."""
    content = _read_bytes(path, max_bytes)
    detection = chardet.detect(content, max_bytes=len(content) + 1)
    if detection["encoding"] is None:
        raise UserError("not a text file. Save it as CSV or text, in UTF-8.")
    encoding = detection["encoding"].lower()
    if encoding == "utf-8":
        is_short = len(content) < 200 and bool(_SHORT_UTF8.fullmatch(content.decode(errors="replace")))
        return TextFile(path, encoding, is_ambiguous=is_short, is_short=is_short)
    if encoding.startswith("utf") or content.isascii():
        return TextFile(path, encoding)
    _reject_mixed_encodings(content)
    non_ascii_bytes = content.translate(None, _ASCII_BYTES)
    if _is_western_text(content, non_ascii_bytes, encoding):
        return TextFile(path, encoding)
    distinct_byte_count = len(set(non_ascii_bytes))
    is_short = distinct_byte_count < MIN_DISTINCT_BYTES
    min_confidence = MIN_SHORT_CONFIDENCE if is_short else MIN_CONFIDENCE
    is_ambiguous = distinct_byte_count < 3 or detection["confidence"] < min_confidence
    return TextFile(path, encoding, is_ambiguous, is_short)


def validate_document_size(path: Path) -> None:
    """Raise `UserError` if `path`, which a library parses in memory, exceeds MAX_DOCUMENT_BYTES."""
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UserError(f"is larger than the limit of {MAX_DOCUMENT_BYTES / 1e6:,.0f} MB. Split it.")


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    limit_message = f"the limit is {max_bytes / 1e6:,.0f} MB. Split it."
    if (size_bytes := path.stat().st_size) > max_bytes:
        raise UserError(f"is {size_bytes / 1e6:,.0f} MB, and {limit_message}")
    if not is_gzip(path):
        return path.read_bytes()
    try:
        with gzip.open(path) as stream:
            content = stream.read(max_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"not a complete gzip file ({error}). Copy or compress it again.") from error
    if len(content) > max_bytes:
        raise UserError(f"is too large when decompressed: {limit_message}")
    return content


def _reject_mixed_encodings(content: bytes) -> None:
    """Raise `UserError` if non-UTF-8 `content` has UTF-8 lines, which chardet would decode as mojibake."""
    text = content.decode(errors="replace")
    lines = text.split("\n") if "\ufffd" in text else []
    for line_number, line in enumerate(lines, 1):
        # A UTF-8 line is still recognized with an invalid byte, if it has many more valid characters.
        invalid_count = line.count("\ufffd")
        if line.isascii() or invalid_count > 2 or not _UTF8_EVIDENCE.search(line):
            continue
        if sum(not character.isascii() for character in line) >= 4 * invalid_count:
            invalid_line_number = text.count("\n", 0, text.index("\ufffd")) + 1
            raise UserError(
                f"mixes encodings: line {line_number} has UTF-8 text, and line {invalid_line_number} has bytes "
                "that are not UTF-8. Correct that line, and save the file as UTF-8."
            )


def _is_western_text(content: bytes, non_ascii_bytes: bytes, encoding: str) -> bool:
    """Return whether `content` is mostly ASCII letters and `encoding` decodes it as Windows-1252 does.

    chardet detects text with few accented letters correctly, but with low confidence.
    """
    lowercase_count = len(content) - len(content.translate(None, ascii_lowercase.encode()))
    if len(non_ascii_bytes) >= lowercase_count:
        return False
    return non_ascii_bytes.decode(encoding, "replace") == non_ascii_bytes.decode("cp1252", "ignore")


def read_lines(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Iterator[str]:
    """Yield the lines of `path`. An ambiguous legacy encoding is rejected, since no other file can confirm it."""
    text_file = open_text(path, max_bytes)
    if text_file.is_ambiguous and text_file.encoding != "utf-8":
        raise UserError(f"{text_file.describe_ambiguity()}. Save it as UTF-8.")
    yield from text_file.iter_lines()


def read_text(path: Path) -> str:
    return "".join(read_lines(path, MAX_DOCUMENT_BYTES))
