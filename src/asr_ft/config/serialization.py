"""Serialize and load the resolved config of a run directory. It is read as YAML, without interpolation."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from asr_ft.config.schema import RunConfig
from asr_ft.errors import UserError

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.json"
HELD_OUT_FILE = "held_out.jsonl"
FORMAT_VERSION = 2
LANGUAGE_FALLBACKS_KEY = "borrowed_languages"
"""The key under which a run records the fallback for each language that has no token in the model."""
PREPARATION_VERSION_KEY = "preparation_version"
PREPARATION_VERSION = 2
"""Identifies how examples are computed. A run keeps the version that it started with, so that it resumes exactly.

Version 1, which stores no key, synthesizes 30 s of noise for every window and aligns words with full padding.
"""
SECRET_TRAINER_KEYS = ("hub_token",)


def serialize_config(config: RunConfig) -> dict[str, Any]:
    """Convert `config` to the mapping that config.yaml stores, without the sweep and without secrets."""
    config_dict = {"format_version": FORMAT_VERSION, **dataclasses.asdict(config)}
    del config_dict["sweep"]
    config_dict["trainer"] = {key: value for key, value in config.trainer.items() if key not in SECRET_TRAINER_KEYS}
    return config_dict


def format_config_yaml(config: RunConfig, **extra_fields: Any) -> str:
    """Format `config` as YAML, with `extra_fields` as additional top-level keys."""
    return dump_yaml(serialize_config(config) | extra_fields)


def dump_yaml(config_dict: dict[str, Any]) -> str:
    return yaml.safe_dump(config_dict, allow_unicode=True, sort_keys=False)


def load_run_config(run_directory: Path) -> dict[str, Any]:
    """Load the config.yaml of `run_directory`. Return an empty dict if it is missing or asr_ft did not write it."""
    path = run_directory / CONFIG_FILE
    try:
        config_dict = yaml.safe_load(path.read_bytes()) if path.is_file() else None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML. {' '.join(str(error).split())}") from error
    if not isinstance(config_dict, dict) or "format_version" not in config_dict:
        return {}
    format_version = config_dict["format_version"]
    if format_version > FORMAT_VERSION:
        raise UserError(f"{path}: format_version {format_version} needs a newer asr_ft. Upgrade to open it.")
    return _fill_defaults(config_dict, serialize_config(RunConfig()))


def _fill_defaults(config_dict: Any, defaults: Any) -> Any:
    """Add the keys of `defaults` that `config_dict` lacks. A run that predates a key behaved as its default does."""
    if not (isinstance(config_dict, dict) and isinstance(defaults, dict)):
        return config_dict
    return defaults | {key: _fill_defaults(value, defaults.get(key)) for key, value in config_dict.items()}
