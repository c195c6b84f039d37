"""Compose the configs of a run or a sweep.

This module uses Hydra's Compose API instead of its launcher. The launcher gives each torchrun process a separate
directory and log, and continues a sweep after a job has failed on one rank. Composing all jobs first also rejects an
invalid job before any training starts.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from asr_ft.config.overrides import escape_override
from asr_ft.config.schema import DataSourceConfig, RunConfig
from asr_ft.config.schema_keys import list_schema_fields
from asr_ft.errors import UserError, format_suggestion

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has conf/ and recipes/ inside the package, and a checkout has them in the repository root.
ROOT = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parents[1]

ConfigStore.instance().store("schema", RunConfig)


@dataclass(frozen=True)
class SweepJob:
    config: RunConfig
    sweep_overrides: tuple[str, ...]
    """The overrides that distinguish this job from the other jobs of its sweep."""


def compose_config(overrides: Sequence[str], config_dir: Path | None = None) -> RunConfig:
    """Return the config that `asr-ft train` would use with `overrides`."""
    return compose_jobs(overrides, config_dir)[0].config


def compose_jobs(overrides: Sequence[str], config_dir: Path | None = None, multirun: bool = False) -> list[SweepJob]:
    """Return one job for each combination of the swept values, or a single job if nothing is swept.

    `config_dir` adds the user's config groups to the search path. `multirun` allows sweeps such as `lora.r=4,8`.
    """
    roots = [ROOT]
    if config_dir is not None:
        _reject_shadowed_files(config_dir)
        roots.append(config_dir.resolve())
    search_path = OmegaConf.create([f"file://{root}" for root in roots])

    @cache
    def compose_combination(combination: tuple[str, ...]) -> RunConfig:
        return _compose_and_validate([f"hydra.searchpath={search_path}", *combination])

    # Each axis lists the alternative overrides of one key.
    axes = [_expand_override(override, multirun) for override in overrides]
    explicit_keys = {override.lstrip("+").partition("=")[0] for override in overrides}
    jobs = []
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        first_config = compose_combination(tuple(axis[0] for axis in axes))
        axes += _expand_config_sweep(first_config.sweep, explicit_keys)
        for combination in itertools.product(*axes):
            config = dataclasses.replace(compose_combination(combination), sweep={})
            sweep_overrides = [override for override, axis in zip(combination, axes, strict=True) if len(axis) > 1]
            jobs.append(SweepJob(config, tuple(map(_format_override, sweep_overrides))))
    return jobs


def _format_override(override: str) -> str:
    """Remove the syntax that `escape_override` adds to a key, so that `++trainer.seed=0` reads `trainer.seed=0`."""
    return override.lstrip("+").replace("@_global_=", "=")


def _expand_config_sweep(sweep: dict[str, Any], explicit_keys: set[str]) -> list[list[str]]:
    """Return the overrides for each key of `sweep`, except `explicit_keys`, which the command line has set."""
    axes = []
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"sweep: {key} needs a list of values, as in `lora.r: [4, 8]`.")
        if key not in explicit_keys:
            axes.append([escape_override(f"{key}={value}") for value in values])
    return axes


def _expand_override(override: str, multirun: bool) -> list[str]:
    """Return one escaped override for each value that `override` sweeps over."""
    escaped_override = escape_override(override)
    try:
        (parsed_override,) = OverridesParser.create().parse_overrides([escaped_override])
    except OverrideParseException as error:
        raise UserError(f"{override}: invalid override syntax. Write key=value, and a list as key=[a,b].") from error
    if not parsed_override.is_sweep_override():
        return [escaped_override]
    if not multirun:
        raise UserError(f"{override}: comma-separated values define a sweep. Add -m to run it, or use a list: [a,b].")
    if not parsed_override.is_discrete_sweep():
        raise UserError(f"{override}: only discrete sweeps are supported, such as a,b,c or range(1,4).")
    return [f"{parsed_override.get_key_element()}={value}" for value in parsed_override.sweep_string_iterator()]


def _compose_and_validate(overrides: list[str]) -> RunConfig:
    # OmegaConf applies the schema to a new data source only if the source is merged in, not if one of its keys is set.
    matches = (re.match(r"\++data\.sources\.([^.=]+)\.", override) for override in overrides)
    source_names = {match[1] for match in matches if match}
    source_overrides = [f"++data.sources={{{name}:{{}}}}" for name in sorted(source_names)]
    try:
        hydra_config = hydra.compose("config", [*source_overrides, *overrides])
        config_dict = OmegaConf.to_container(hydra_config, resolve=True)
        # Hydra accepts an unknown key such as `+lora.rank=4` and would drop it. Merging into the schema rejects it.
        return cast(RunConfig, OmegaConf.to_object(OmegaConf.merge(RunConfig, _escape_interpolations(config_dict))))
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_format_config_error(error)) from error


def _escape_interpolations(node: Any) -> Any:
    r"""Escape every `${` in the strings of `node`, so that OmegaConf does not interpolate them a second time.

    For example, `a${b}` becomes `a\${b}`. Backslashes directly before `${` are doubled.
    """
    if isinstance(node, dict):
        return {key: _escape_interpolations(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_escape_interpolations, node))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node


def _format_config_error(error: Exception) -> str:
    """Convert an `error` of Hydra, OmegaConf or PyYAML to a one-line message."""
    cause = error.__context__ if isinstance(error.__context__, OmegaConfBaseException) else error
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
        return _format_unknown_key_error(cause.full_key)
    first_line = str(cause).strip().splitlines()[0]
    if isinstance(cause, OmegaConfBaseException):
        return f"{cause.full_key}: {first_line}"
    if isinstance(cause, MissingConfigException) and cause.options:
        missing_option = str(cause.missing_cfg_file).rpartition("/")[2]
        return f"{first_line}. {format_suggestion(missing_option, cause.options)}"
    # Hydra's message recommends a `+` prefix, which would only cause another error.
    if match := re.match(r"Could not override '([^']+)'", first_line):
        return f"{match[1]}: no such key. {format_suggestion(match[1], list_schema_fields(RunConfig))}"
    return " ".join(str(cause).split()) if isinstance(cause, YAMLError) else first_line


def _format_unknown_key_error(key: str) -> str:
    if key.startswith("lora.parts.") and key.count(".") == 2:
        return f"{key}: this model has no such component. docs/configuration.md lists the components."
    if key.partition(".")[2] in {field.name for field in dataclasses.fields(RunConfig)}:
        return f"{key}: no such key. A YAML file that sets top-level keys must start with `# @package _global_`."
    if key.startswith("data.sources."):
        suggestion = format_suggestion(key.rpartition(".")[2], list_schema_fields(DataSourceConfig))
    else:
        suggestion = format_suggestion(key, list_schema_fields(RunConfig))
    return f"{key}: no such key. {suggestion}"


def _reject_shadowed_files(config_dir: Path) -> None:
    """Reject a file in `config_dir` with the name of a built-in config, which Hydra would silently prefer."""
    if not config_dir.is_dir():
        raise UserError(f"`config_dir` {config_dir}: no such directory.")
    for path in sorted(config_dir.glob("*/*.yaml")):
        for root in (ROOT, ROOT / "conf"):
            builtin_path = root / path.relative_to(config_dir)
            if builtin_path.exists() and not builtin_path.samefile(path):
                raise UserError(f"{path}: asr_ft has a built-in config with this name. Rename the file.")
