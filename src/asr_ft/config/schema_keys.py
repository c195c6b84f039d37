"""Enumerate the keys of the config schema."""

import dataclasses
from typing import Any


def list_schema_fields(schema: Any, prefix: str = "") -> dict[str, dataclasses.Field[Any]]:
    """Return every leaf field of the dataclass `schema` by its dotted key, which starts with `prefix`."""
    fields_by_key: dict[str, dataclasses.Field[Any]] = {}
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.type):
            fields_by_key |= list_schema_fields(field.type, f"{prefix}{field.name}.")
        else:
            fields_by_key[prefix + field.name] = field
    return fields_by_key
