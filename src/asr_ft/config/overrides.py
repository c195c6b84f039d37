"""Escape command-line overrides for Hydra's override grammar."""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

from asr_ft.config.schema import FREE_TEXT, FREE_TEXT_LIST, DataSourceConfig, RunConfig
from asr_ft.config.schema_keys import list_schema_fields

_SCHEMA_FIELDS = list_schema_fields(RunConfig) | list_schema_fields(DataSourceConfig, "data.sources.*.")
# The values of these keys are quoted. Otherwise Hydra rejects `数据` and `a (1)`, and parses `2024_01` as 202401.
LIST_KEYS = {key for key, field in _SCHEMA_FIELDS.items() if field.metadata == FREE_TEXT_LIST}
TEXT_KEYS = {
    *LIST_KEYS,
    *(key for key, field in _SCHEMA_FIELDS.items() if field.metadata == FREE_TEXT),
    "trainer.metric_for_best_model",
    "trainer.resume_from_checkpoint",
    "trainer.run_name",
}
_QUOTED_PATTERN = re.compile(r"""(['"]).*\1""", re.DOTALL)


def escape_override(override: str) -> str:
    """Add the prefixes and quotes that Hydra needs to parse `override` as the user typed it.

    >>> escape_override("data.dir=[a (1), 2024_01]")
    "data.dir=['a (1)','2024_01']"
    >>> escape_override("trainer.run_name=1.10")
    "++trainer.run_name='1.10'"
    >>> escape_override("recipes=demo")
    'recipes@_global_=demo'
    """
    key, separator, value = override.partition("=")
    name = key.lstrip("+")
    # A recipe always sets top-level keys, with or without its `# @package _global_` line.
    if key.lstrip("+~") == "recipes":
        return f"{key}@_global_{separator}{value}"
    if not separator or key.startswith("~"):
        return override
    # The schema lists neither the user's data sources nor the fields of TrainingArguments, which would import torch.
    if name.startswith(("trainer.", "data.sources.")):
        key = f"++{name}"
    key_pattern = re.sub(r"^data\.sources\.[^.]+", "data.sources.*", name)
    if key_pattern in LIST_KEYS and value.startswith("[") and value.endswith("]") and not _path_exists(value):
        value = _quote_list_items(value)
    elif key_pattern in TEXT_KEYS:
        value = _quote_value(value)
    return f"{key}={value}"


def _quote_list_items(value: str) -> str:
    """Quote each item of the bracketed list `value`, unless the user has quoted the items."""
    content = value[1:-1].strip()
    if _QUOTED_PATTERN.fullmatch(content):
        return value
    items = [item.strip() for item in content.split(",")]
    return f"[{','.join(_quote_value(item) for item in items if item)}]"


def _quote_value(value: str) -> str:
    """Put `value` in single quotes, unless it is a YAML constant or is already quoted."""
    if value in ("null", "true", "false") or _QUOTED_PATTERN.fullmatch(value):
        return value
    if "${" in value and _path_exists(value):
        # `${` is part of a file name here, so it must not start an interpolation.
        value = value.replace("${", "\\${")
    return QuotedString(value, Quote.single).with_quotes()


def _path_exists(path: str) -> bool:
    # pathlib raises an error if `path` exceeds the file name limit, which a list of paths can.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
