"""Validate and normalize single config values. Each error message starts with the key and the invalid value."""

import math
from pathlib import Path
from typing import Any

from asr_ft.errors import UserError, format_suggestion


def require_choice(key: str, value: str | None, choices: tuple[str, ...]) -> None:
    """Raise a `UserError` unless `value` is None or one of `choices`."""
    if value is not None and value not in choices:
        raise UserError(f"{key}={value} is unknown. {format_suggestion(value, choices)}")


def require_positive(group: str, config: object, *field_names: str) -> None:
    """Raise a `UserError` unless each field of `config` in `field_names` is None or a finite number above 0.

    `group` is the config key of `config`, or empty if its fields are Python parameters.
    """
    for name in field_names:
        value = getattr(config, name)
        if value is not None and not 0 < value < math.inf:
            key = f"{group}.{name}" if group else name
            raise UserError(f"{key}={value}: must be a number above 0.")


def require_non_negative(key: str, value: int | None) -> None:
    if value is not None and value < 0:
        raise UserError(f"{key}={value}: must be non-negative.")


def require_fraction(key: str, value: float) -> None:
    if not 0 <= value < 1:
        raise UserError(f"{key}={value}: must be at least 0 and below 1, such as 0.1.")


def parse_range(key: str, value: Any, minimum: float, maximum: float) -> list[float] | None:
    """Convert `value`, a number or a pair, to `[low, high]` between `minimum` and `maximum`. None stays None."""
    if value is None:
        return None
    bounds = value if isinstance(value, list) else [value, value]
    is_numeric_pair = len(bounds) == 2 and all(type(bound) in (int, float) for bound in bounds)
    if not is_numeric_pair or not minimum <= bounds[0] <= bounds[1] <= maximum:
        raise UserError(f"{key}={value}: must be a number or a range [low,high] between {minimum} and {maximum}.")
    return [float(bound) for bound in bounds]


def parse_string_list(key: str, value: Any) -> list[str]:
    """Convert `value`, a non-empty string or a list of them, to a list."""
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and item for item in items):
        raise UserError(f"{key}={value}: must be a string, or a list such as [a,b]. In YAML, put numbers in quotes.")
    return items


def resolve_path(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def resolve_model_path(name_or_path: str) -> str:
    """Make `name_or_path` absolute if it exists locally. A Hub ID is returned unchanged."""
    is_local = name_or_path and Path(name_or_path).expanduser().exists()
    return resolve_path(name_or_path) if is_local else name_or_path
