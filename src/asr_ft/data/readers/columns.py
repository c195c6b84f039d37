"""Map the column names or JSON keys of a label to its fields, including time columns with units."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

# The aliases of each field. If a label has several, the earliest is used.
FIELD_ALIASES = {
    "audio_path": (
        "audio_path", "file_name", "audio", "audio_filepath", "path",
        "audio_file", "filename", "file_path", "wav_filename", "file", "wav", "音频", "文件名",
    ),
    "text": (
        "text", "raw_transcription", "transcription", "sentence",
        "transcript", "words", "content", "normalized_text", "文本",
    ),
    "speaker": ("speaker", "speaker_id", "client_id", "说话人"),
    "id": ("id", "utt_id", "key"),
    "start": ("offset", "start", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time"),
    "customized_context": ("customized_context", "hotwords"),
}  # fmt: skip
TIME_FIELDS = ("start", "end", "duration")

_FIELD_AND_RANK_BY_ALIAS = {
    alias: (field, rank) for field, aliases in FIELD_ALIASES.items() for rank, alias in enumerate(aliases)
}
# The rank of a time column that is recognized by its words. Every alias in FIELD_ALIASES takes precedence.
_DERIVED_RANK = 100
_FUNASR_FIELDS = {"source": "audio_path", "target": "text"}

_TIME_WORDS = (
    dict.fromkeys(("start", "begin", "onset", "offset", "tmin", "xmin", "开始", "起始", "開始"), "start")
    | dict.fromkeys(("end", "stop", "finish", "tmax", "xmax", "结束", "結束", "終了"), "end")
    | dict.fromkeys(("duration", "dur", "length", "时长", "時長"), "duration")
)
_UNITS_PER_SECOND = (
    dict.fromkeys(("s", "sec", "secs", "second", "seconds", "秒"), 1.0)
    | dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds", "毫秒"), 1000.0)
    | dict.fromkeys(("min", "mins", "minutes"), 1 / 60)
)
_CLOCK_WORDS = {"time", "times", "timestamp", "timestamps", "timecode", "时间", "時間"}
_FILLER_WORDS = _CLOCK_WORDS | {"t", "ts", "at", "in", "audio", "segment", "seg", "utt", "hh", "mm", "ss", "hms"}
# These name a time only without other words: `from` does, `translated_from` does not.
_BOUNDARY_WORDS = {"from", "to", "in", "out", "until", "t0", "t1", "st", "et", "beg", "debut", "fin", "ende", "inicio"}
_RANGE_WORDS = _CLOCK_WORDS | {"range", "span", "interval", "offsets", "segment"}
_WORD_PATTERN = re.compile(r"[a-z]+\d?|开始|起始|開始|结束|結束|終了|时间|時間|时长|時長|毫秒|[^\W_]")
_WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=start)(?=time)|(?<=begin)(?=time)|(?<=end)(?=time)")
_TIME_REGEX = r"\d{1,9}(?::\d\d){0,3}(?:[.,;]\d+)?\s*(?:m?s)?"
_SINGLE_TIME_PATTERN = re.compile(_TIME_REGEX)
_CLOCK_OR_RANGE_PATTERN = re.compile(rf"\d+:\d\d[\d:.,]*|[\[(]?{_TIME_REGEX}\s*(?:[-–~>]+|, |to)\s*{_TIME_REGEX}[\])]?")


@dataclass(frozen=True, slots=True)
class Columns:
    """The mapping from keys to label fields, which all labels with the same keys share."""

    fields: tuple[tuple[str, str], ...]
    """Each key with its field, in ascending precedence."""
    units_per_second: dict[str, float]
    """The unit of each time key that is not in seconds."""
    containers: tuple[str, ...]
    """The keys whose value may be an object with times."""
    unknown_times: tuple[str, ...]
    """The keys that may contain a time, but map to no field. It is empty if other keys define the time range."""


@lru_cache(maxsize=1024)
def _split_words(name: str) -> tuple[str, ...]:
    return tuple(_WORD_PATTERN.findall(_WORD_BOUNDARY_PATTERN.sub(" ", name).lower()))


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, with an underscore for each run of spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@lru_cache(maxsize=1024)
def resolve_field_alias(name: str) -> tuple[str, int]:
    """Return the field for the key or column `name`, and the alias's rank. A lower rank takes precedence."""
    normalized_name = normalize_column_name(name)
    if normalized_name in _FIELD_AND_RANK_BY_ALIAS or normalized_name == "duration":
        return _FIELD_AND_RANK_BY_ALIAS.get(normalized_name, (normalized_name, 0))
    words = [word for word in _split_words(name) if word not in _FILLER_WORDS and word not in _UNITS_PER_SECOND]
    if len(words) == 1 and words[0] in _TIME_WORDS:
        return _TIME_WORDS[words[0]], _DERIVED_RANK
    return normalized_name, 0


@lru_cache(maxsize=1024)
def resolve_columns(names: tuple[str, ...]) -> Columns:
    """Map the keys or columns `names` to label fields."""
    fields = {name: resolve_field_alias(name)[0] for name in sorted(names, key=resolve_field_alias, reverse=True)}
    # Outside FunASR's manifests, `source` is the origin of a recording.
    if "text" not in fields.values() and _FUNASR_FIELDS.keys() <= set(fields.values()):
        funasr_fields = {name: _FUNASR_FIELDS[field] for name, field in fields.items() if field in _FUNASR_FIELDS}
        fields = funasr_fields | fields | funasr_fields
    # Audio tools and diarizers pair `onset` with `offset`, which is then the end.
    names_by_word = {word: name for name in names for word in _split_words(name) if fields[name] == "start"}
    if "onset" in names_by_word and "offset" in names_by_word:
        fields[names_by_word["offset"]] = "end"
    units_per_second = {
        name: _UNITS_PER_SECOND[word]
        for name in names
        for word in _split_words(name)
        if fields[name] in TIME_FIELDS and _UNITS_PER_SECOND.get(word, 1) != 1
    }
    containers = tuple(name for name in names if fields[name] == "audio_path" or _is_range_name(name))
    unknown_times = tuple(
        name for name in names if fields[name] not in TIME_FIELDS and (_is_boundary_name(name) or _is_range_name(name))
    )
    has_range = "start" in fields.values() and not {"end", "duration"}.isdisjoint(fields.values())
    return Columns(tuple(fields.items()), units_per_second, containers, () if has_range else unknown_times)


@lru_cache(maxsize=1024)
def _is_boundary_name(name: str) -> bool:
    words = _split_words(name)
    if any(_TIME_WORDS.get(word) in ("start", "end") for word in words):
        return True
    remaining_words = set(words) - _CLOCK_WORDS - _UNITS_PER_SECOND.keys() - {"tc"}
    return len(remaining_words) == 1 and remaining_words <= _BOUNDARY_WORDS


def _is_range_name(name: str) -> bool:
    words = set(_split_words(name)) - _UNITS_PER_SECOND.keys()
    return bool(words) and words <= _RANGE_WORDS


@lru_cache(maxsize=1024)
def is_time_column(name: str) -> bool:
    return _is_boundary_name(name) or _is_range_name(name)


def is_time_value(name: str, value: Any) -> bool:
    """Return whether `value`, at the key `name` of `Columns.unknown_times`, could be a position in the audio."""
    if isinstance(value, list):
        return len(value) == 2 and all(type(element) in (int, float) for element in value)
    if type(value) not in (int, float, str):
        return False
    text = str(value).strip()
    if _CLOCK_OR_RANGE_PATTERN.fullmatch(text):
        return True
    # A plain number under `time` or `segment` is usually a duration or an index.
    is_position = _is_boundary_name(name) or "timestamp" in _split_words(name)
    return is_position and bool(_SINGLE_TIME_PATTERN.fullmatch(text))
