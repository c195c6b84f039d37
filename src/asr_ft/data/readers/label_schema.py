"""The validated schema of one label, which is the same for all file formats."""

import ast
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    model_validator,
)

from asr_ft.data.issues import SourceLocation, ValidationIssue
from asr_ft.data.readers.columns import (
    FIELD_ALIASES,
    TIME_FIELDS,
    Columns,
    is_time_column,
    is_time_value,
    resolve_columns,
)
from asr_ft.data.readers.text_io import normalize_invisible
from asr_ft.data.recording import Segment
from asr_ft.errors import UserError

Entries = Iterator[tuple[SourceLocation, Any] | ValidationIssue]
"""The output of a format's reader: the location and raw fields of each label, or an issue for an unreadable one."""

_TIMESTAMP_PATTERN = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
# A comma is accepted as the decimal separator, unless it could also be a thousands separator.
_NUMBER_PATTERN = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d*[.,]?\d+(?:[eE][-+]?\d+)?")
# As in 1,203.5 and 1.203,5, where the second separator disambiguates the first.
_GROUPED_NUMBER_PATTERN = re.compile(r"(?P<integer>\d{1,3}(?P<mark>[,. '])\d{3})(?!(?P=mark))[.,](?P<fraction>\d+)")
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"(?P<number>[\d.,]+) ?(?P<milli>m)?s(?:ec)?")


def parse_seconds(value: Any) -> int | float:
    """Convert `value` to seconds. An int stays an int, because VibeVoice's target distinguishes 0 from 0.0."""
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip()
        if timestamp_match := _TIMESTAMP_PATTERN.fullmatch(value):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in timestamp_match.groups("0"))
            return round(3600 * hours + 60 * minutes + seconds, 6)
        if _NUMBER_PATTERN.fullmatch(value):
            value = float(value.replace(",", "."))
        elif grouped_match := _GROUPED_NUMBER_PATTERN.fullmatch(value):
            value = float(f"{re.sub(r'\D', '', grouped_match['integer'])}.{grouped_match['fraction']}")
        elif unit_match := _NUMBER_WITH_UNIT_PATTERN.fullmatch(value):
            return round(parse_seconds(unit_match["number"]) / (1000 if unit_match["milli"] else 1), 6)
        elif re.fullmatch(r"\d+,\d{3}", value):
            raise ValueError("the comma could be a thousands or a decimal separator; write seconds as 1234 or 1.234")
    if type(value) not in (int, float) or not 0 <= value < 1e9:
        raise ValueError("specify seconds as a non-negative number or a timestamp, such as 83.5 or 00:01:23.5")
    return value


def _is_blank(value: Any) -> bool:
    """Return whether `value` is None or NaN, which pandas writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _parse_optional_seconds(value: Any) -> int | float | None:
    return None if isinstance(value, str) and not value.strip() else parse_seconds(value)


def parse_time(name: str, text: str | None) -> float | None:
    """Parse `text`, the user's value for the option `name`, as seconds. Return None if it is empty."""
    try:
        return _parse_optional_seconds(text or "")
    except ValueError as error:
        raise UserError(f"{name} {text}: {error}.") from error


def _parse_speaker(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    return value


def _parse_audio_path(value: Any) -> Any:
    """Extract the path from `value` if it is a {"path": ...} object, as `datasets` writes for an audio file."""
    return value.get("path") if isinstance(value, dict) else value


def _parse_list_literal(value: Any) -> Any:
    """Parse `value` if it is a Python or JSON list of strings, as pandas writes into a table cell."""
    if isinstance(value, str) and re.fullmatch(r"""\s*\[(\s*(['"]).*\2)?\s*\]\s*""", value, re.DOTALL):
        try:
            return ast.literal_eval(value.strip())
        except SyntaxError as error:
            raise ValueError("not a valid list literal; separate the terms with commas instead") from error
    return value


NormalizedText = Annotated[str, AfterValidator(normalize_invisible)]
Seconds = Annotated[int | float, PlainValidator(parse_seconds)]
OptionalSeconds = Annotated[int | float | None, PlainValidator(_parse_optional_seconds)]
SpeakerId = Annotated[int | str | None, BeforeValidator(_parse_speaker)]


def _apply_aliases(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the non-blank values of `entry` by field name, with the times converted to seconds."""
    columns = resolve_columns(tuple(entry))
    for name in columns.containers:
        if isinstance(entry[name], dict):
            entry = _flatten_times(entry, name)
            columns = resolve_columns(tuple(entry))
    if columns.units_per_second:
        entry = entry | {name: _convert_unit(entry[name], unit) for name, unit in columns.units_per_second.items()}
    fields = {
        field: value for name, field in columns.fields if type(value := entry[name]) is str or not _is_blank(value)
    }
    if columns.unknown_times and "segments" not in fields:
        _reject_unknown_times(entry, columns)
    return fields


def _flatten_times(entry: dict[str, Any], name: str) -> dict[str, Any]:
    """Copy the times of the object at `name`, as in `{"audio": {"path": ..., "start_time": ...}}`, into `entry`."""
    nested_fields = dict(resolve_columns(tuple(entry[name])).fields)
    times = {
        key: value
        for key, value in entry[name].items()
        if (nested_fields[key] in TIME_FIELDS or is_time_column(key)) and _is_blank(entry.get(key))
    }
    return entry | times


def _convert_unit(value: Any, units_per_second: float) -> Any:
    """Convert a unitless `value` to seconds. A timestamp or a value with an explicit unit is returned unchanged."""
    if isinstance(value, str):
        # With milliseconds, a comma before three digits separates thousands.
        number_text = re.sub(r",(?=\d{3}\b)", "", value.strip()) if units_per_second > 1 else value.strip()
        value = float(number_text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(number_text) else value
    return round(value / units_per_second, 6) if type(value) in (int, float) else value


def _reject_unknown_times(entry: dict[str, Any], columns: Columns) -> None:
    for name in columns.unknown_times:
        if entry[name] != "" and is_time_value(name, entry[name]):
            raise ValueError(
                f"{name} {entry[name]!r} looks like a time, but its column is not recognized. Use the columns 'start' "
                "and 'end' in seconds, or remove the column if the text covers the entire audio file"
            )


class _AliasedModel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _apply_aliases(cls, entry: Any) -> Any:
        if isinstance(entry, cls):
            return entry
        if not isinstance(entry, dict):
            raise ValueError("expected an object with keys such as audio_path and text")
        return _apply_aliases(entry)


def _validate_time_order(start: float, end: float) -> None:
    if end < start:
        raise ValueError(f"ends at {end} s, before its start at {start} s. Swap or correct the times")


class SegmentLabel(_AliasedModel):
    text: NormalizedText
    start: Seconds
    end: Seconds
    speaker: SpeakerId = None

    @model_validator(mode="after")
    def _validate_time_range(self) -> Self:
        _validate_time_order(self.start, self.end)
        return self

    def to_segment(self) -> Segment:
        return Segment(self.text, self.start, self.end, self.speaker)


class Label(_AliasedModel):
    audio_path: Annotated[str | None, BeforeValidator(_parse_audio_path)] = None
    id: str | None = None
    text: NormalizedText | None = None
    speaker: SpeakerId = None
    segments: list[SegmentLabel] | None = None
    customized_context: Annotated[
        NormalizedText | list[NormalizedText] | None, BeforeValidator(_parse_list_literal)
    ] = None
    ref_audio: Annotated[str | None, BeforeValidator(_parse_audio_path)] = None
    asr_language: str | None = None
    """The language code. In many corpora, a `language` column contains names or locales that no model accepts."""
    split: str = ""
    flaws: tuple[str, ...] = ()
    start: OptionalSeconds = None
    end: OptionalSeconds = None
    duration: Any = None
    """The duration, which is used only with `start`. A standalone duration has no consistent unit."""

    @model_validator(mode="after")
    def _validate_time_range(self) -> Self:
        if self.text is None and self.segments is None:
            raise ValueError(f"no transcript. Add segments, or one of {', '.join(FIELD_ALIASES['text'][:4])}")
        if self.end is not None:
            if self.start is None:
                raise ValueError(f"has an end but no start. Add one of {', '.join(FIELD_ALIASES['start'][:3])}")
            _validate_time_order(self.start, self.end)
            self.duration = self.end - self.start
        elif self.start is None or self.duration is None:
            self.duration = None
        else:
            self.duration = _parse_optional_seconds(self.duration)
        return self

    def to_segments(self) -> tuple[Segment, ...]:
        if self.segments is not None:
            return tuple(segment.to_segment() for segment in self.segments)
        text = (self.text or "").strip()
        return (Segment(text, speaker=self.speaker),) if text else ()


class Turn(NamedTuple):
    """The raw fields of a segment, before validation."""

    location: SourceLocation
    start: Any
    end: Any
    text: str
    speaker: str | None


def build_timed_label(file_name: str, turns: Iterable[Turn]) -> Entries:
    """Yield one label with all `turns`. If any is invalid, yield only the issues: the label would be incomplete."""
    segments = []
    issues = []
    for turn in turns:
        try:
            segments.append(SegmentLabel(text=turn.text, start=turn.start, end=turn.end, speaker=turn.speaker))
        except ValidationError as error:
            issues += convert_validation_errors(error, turn.location)
    yield from issues
    if not issues:
        yield SourceLocation(file_name), {"segments": segments}


def convert_validation_errors(error: ValidationError, location: SourceLocation) -> list[ValidationIssue]:
    """Return one issue for each invalid field in `error`. pydantic reports a union field once for each of its types."""
    issues_by_field = {}
    for details in error.errors():
        match details["loc"]:
            case ("segments", int(index), *field_path):
                segment_index: int | None = index
            case _:
                segment_index = None
                field_path = list(details["loc"])
        field = field_path[0] if field_path else None
        reason = "missing. Add it" if details["type"] == "missing" else details["msg"].removeprefix("Value error, ")
        value_text = "" if isinstance(details["input"], dict | list) else f" {reprlib.repr(details['input'])}"
        message = f"{field}{value_text}: {reason}." if field else f"{reason}."
        issues_by_field[segment_index, field] = ValidationIssue("label", location, message, segment_index)
    return list(issues_by_field.values())
