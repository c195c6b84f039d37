"""The config.yaml of a run directory."""

import pytest

from asr_ft.config.compose import compose_config
from asr_ft.config.serialization import CONFIG_FILE, FORMAT_VERSION, format_config_yaml, load_run_config
from asr_ft.errors import UserError


def test_load_run_config_keeps_a_string_that_resembles_a_boolean(tmp_path):
    (tmp_path / CONFIG_FILE).write_text(format_config_yaml(compose_config(["model.language=no"])))
    assert load_run_config(tmp_path)["model"]["language"] == "no"


def test_load_run_config_rejects_a_newer_format(tmp_path):
    (tmp_path / CONFIG_FILE).write_text(format_config_yaml(compose_config([]), format_version=FORMAT_VERSION + 1))
    with pytest.raises(UserError, match="Upgrade"):
        load_run_config(tmp_path)
