"""Resolve the values of data keys, each of which is a local path or a Hub dataset ID."""

import re
from pathlib import Path
from typing import Any

from asr_ft.config.validation import parse_string_list, resolve_path

_HUB_DATASET_PATTERN = re.compile(
    r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[^:]*)(?::(?P<split>\w+))?)?", re.ASCII
)
_LABEL_FILE_PATTERN = re.compile(r"\.([ct]sv|jsonl?|parquet|srt|vtt|txt|stm|rttm|scp)$", re.IGNORECASE)


def parse_hub_dataset_id(location: str) -> tuple[str, str | None, str | None] | None:
    """Return the name, config and split of a `location` of the form `owner/name[:config[:split]]`, or else None.

    If `owner` exists locally or `location` has the suffix of a label file, it is a path, possibly a mistyped one.
    """
    match = _HUB_DATASET_PATTERN.fullmatch(location)
    if not match or Path(match["owner"]).exists() or _LABEL_FILE_PATTERN.search(location):
        return None
    return match["name"], match["config"] or None, match["split"]


def resolve_data_locations(key: str, value: Any) -> list[str]:
    """Convert `value` to a list of absolute paths and Hub dataset IDs."""
    locations = parse_string_list(key, value or [])
    return [location if parse_hub_dataset_id(location) else resolve_path(location) for location in locations]
